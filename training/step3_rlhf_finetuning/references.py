"""A row's right answer, for reward functions. Step 1 trains on a worked solution, but a check needs the result."""

import re
from typing import Any

from tercet.utils.data.cells import as_number, as_text, is_blank, tidy_name
from tercet.utils.data.columns import FINAL_ANSWERS, NAMES
from tercet.utils.data.layouts import as_dialogue
from tercet.utils.data.records import Record
from tercet.utils.options.flags import DataFlags

_CHOICE_LABEL = re.compile(r"\(?([A-Z]|\d+(?=[.)] ))[.):]")
_FIRST_CHOICE_COLUMN = re.compile(r"(?:option|choice|answer|op)?_?a")


def reference(record: Record, flags: DataFlags | None = None) -> Any:
    """The first that the row has: verl's ground truth, the column that --columns names as the answer, the final answer
    beside a worked one, or the answer that step 1 would train on. A choice is given by its letter."""
    for place in (record.columns.get("reward_model"), record.columns):
        if isinstance(place, dict) and place.get("ground_truth") is not None:
            return place["ground_truth"]
    trained = next((answer[-1]["content"] for answer in as_dialogue(record.conversation).answers if answer), None)
    if trained and (letter := _choice_letter(trained, record)):
        return letter
    cell = _answer_cell(record, flags or DataFlags())
    if cell is None:
        return trained
    is_same_number = as_number(cell) is not None and as_number(cell) == as_number(trained)
    return trained if is_same_number else cell  # the trained answer keeps the file's spelling, as in 3.10


def _answer_cell(record: Record, flags: DataFlags) -> str | None:
    ignored = set(map(tidy_name, flags.ignore_columns))
    filled = {tidy_name(name): value for name, value in record.columns.items() if not is_blank(value)}
    # Beside choices, a number may be a position among them, which only the reader of the whole file can tell.
    has_choices = any(name in NAMES["choices"] or _FIRST_CHOICE_COLUMN.fullmatch(name) for name in filled)
    cells = {
        name: as_text(value, name)
        for name, value in filled.items()
        if name not in ignored and isinstance(value, str | int | float)
        if not (has_choices and as_number(value) is not None)
    }
    roles = {role: tidy_name(name) for role, name in flags.column_names.items()}
    if roles.get("answer") in filled:
        return cells.get(roles["answer"])
    cells = {name: text for name, text in cells.items() if name not in roles.values()}
    for name in FINAL_ANSWERS:
        if name in cells:
            return cells[name]
    # Files use these two names either way round, and the final answer is the shorter one.
    return min((cells[name] for name in ("answer", "solution") if name in cells), key=len, default=None)


def _choice_letter(answer: str, record: Record) -> str | None:
    """The "B" of the answer "B. 12", if the prompt lists that line among its choices."""
    if not (label := _CHOICE_LABEL.match(answer)):
        return None
    lines = [line for message in record.conversation.open_prompt[-1:] for line in message["content"].splitlines()]
    choices = [line for line in lines if _CHOICE_LABEL.match(line)]
    return label[1] if len(choices) > 1 and answer.splitlines()[0] in choices else None
