"""Files that cannot be read without a guess, which could change what is trained without anyone noticing."""

import re
from shlex import quote

from tercet.utils.data.cells import as_number, tidy_name
from tercet.utils.data.columns import FINAL_ANSWERS, NAMES, Layout, Use
from tercet.utils.data.messages import role_of
from tercet.utils.data.survey import Column
from tercet.utils.errors import UserError

RATINGS = ("reward", "rating", "score")  # of a single answer
_SPEAKERS = ("role", "from", "speaker", "sender", "author", "author_role")
_WORKED = re.compile(r"solution|response|completion|generation|output|answer")


def require_whole_conversations(layout: Layout, file: str) -> None:
    """Refuse a file with one message in each row. Read row by row, it would make prompts of the assistant's words."""
    if layout.named("answer", "answers", "chosen", "candidates", "messages"):
        return
    for column in (layout.columns[name] for name in _SPEAKERS if name in layout.unclaimed):
        if {"user", "assistant"} <= set(map(role_of, column.values or ())):
            raise UserError(
                f"{file}: each row is a single message, as the column {column.name!r} says who wrote it. Join each "
                'thread into one row, such as {"messages": [{"role": "user", "content": "..."}, {"role": "assistant", '
                '"content": "..."}]}. '
                f"To take each row by itself instead, pass --ignore_columns {quote(column.name)}."
            )


def require_clear(layout: Layout, use: Use, file: str) -> None:
    """Refuse a file in which a column lies unread that may change what its answers mean."""
    if use == "prompts":
        return
    if "candidates" in layout.roles and not layout.named("winner", "scores", "ranks"):
        first, second = (layout.columns[name].name for name in layout.roles["candidates"][:2])
        raise UserError(
            f"{file}: nothing says which of {first!r} and {second!r} is better. Name the column that does, with "
            f"--columns winner=NAME. If the first always is, pass --columns chosen={quote(first)} "
            f"rejected={quote(second)}."
        )
    for column in (layout.columns[name] for name in layout.unclaimed):
        if doubt := _doubt(column, layout, use):
            raise UserError(
                f"{file}: the column {column.name!r} {doubt} Else pass --ignore_columns {quote(column.name)}."
            )


def _doubt(column: Column, layout: Layout, use: Use) -> str | None:
    name, first, typed = tidy_name(column.name), column.first, quote(column.name)
    if "answers" in layout.roles and not layout.named("winner", "scores", "ranks"):
        items = re.findall(r"[^\[\],\s]+", str(first)) if str(first).startswith("[") else []  # a list, or its text
        if len(items) > 1 and all(as_number(item) is not None for item in items):
            return (
                f"may rank the answers. If so, pass --columns scores={typed} where high is good, or "
                f"ranks={typed} where low is."
            )
    if use != "answers" or layout.named("chosen", "answers", "candidates") or not layout.named("answer", "messages"):
        return None
    varies = column.values is None or len(column.values) > 1
    if name in (*RATINGS, *NAMES["weight"]) and varies and as_number(first) is not None:
        return "rates the answers, but step 1 trains on all alike. If some are bad, remove those rows."
    binary = column.numbers in ({0, 1}, {-1, 1})
    if name in NAMES["label"] and binary and "answer" not in layout.mapped:
        return f"may mark answers as wrong. To drop the rows where it is not 1, pass --columns label={typed}."
    if name == "explanation" and "answer" in layout.roles and "reasoning" not in layout.roles:
        return f"may hold worked solutions. To train it before each answer, pass --columns reasoning={typed}."
    answer = layout.column("answer")
    is_final = answer and "answer" not in layout.mapped and tidy_name(answer.name) in FINAL_ANSWERS
    if answer and is_final and _WORKED.search(name) and column.is_worked_beside(answer):
        return f"may hold worked solutions. To train it in place of {answer.name!r}, pass --columns answer={typed}."
    return None
