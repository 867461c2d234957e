"""The order of a row's answers: from their scores or ranks, from a winner, or else as they are listed."""

import re
from string import ascii_lowercase
from typing import Any

from tercet.utils.data.cells import as_list, as_number, decoded, is_truth, tidy, tidy_name
from tercet.utils.data.columns import Layout, listed, suffix
from tercet.utils.data.conversation import FieldError, UnusableError
from tercet.utils.data.messages import holds_messages
from tercet.utils.data.survey import Column

MAX_RANKED_ANSWERS = 64

_COMPARISON = re.compile(r"(>+|<+|[=~≈]+)")
_PRAISE = re.compile(r"_(is_)?(better|best|preferred|wins?)$")
_SENTENCE = re.compile(r"_(than|over|beats|vs\.?|and|or)_")  # whose last word is not the winner
_TIE = re.compile(r"tie|draw|both|neither|equal|same")
_TEXT_KEYS = ("text", "content", "answer", "response", "completion", "output")


def ranked(fields: dict[str, Any], layout: Layout) -> tuple[list[Any], list[float], bool]:
    """The answers, best first, and their ranks. Also whether every one is marked as false."""
    if "candidates" in layout.roles:
        names = layout.roles["candidates"]
        answers = [fields.get(name) for name in names]
    else:
        name = next(name for name in layout.roles["answers"] if name in fields)
        value, names = fields[name], []
        answers = as_list(value, name) if name not in layout.roles.get("answer", ()) and _is_list(value) else [value]
        if len(answers) > MAX_RANKED_ANSWERS:
            raise FieldError(name, f"{len(answers)} answers are more than the limit of {MAX_RANKED_ANSWERS}.")
        if not answers:
            raise UnusableError("no answer")
    role = next((role for role in ("scores", "ranks", "winner") if role in layout.roles), None)
    marks: list[Any] = []
    if role == "winner":
        ranks = _ranks_by_winner(fields, layout, names, len(answers))
    elif role is not None:
        marks = _marks(fields, layout.roles[role], len(answers))
        ranks = _ranks(marks, layout.roles[role][0], high_is_good=role == "scores")
    else:
        ranks = _own_ranks(answers, layout.roles.get("answers", names)[0])
    order = sorted(range(len(answers)), key=ranks.__getitem__)
    all_false = role == "scores" and all(map(is_truth, marks)) and not any(ranks)
    return [text_of(answers[index]) for index in order], sorted(ranks), all_false


def first_index(column: Column, count: int, index_base: int | None) -> int | None:
    """Whether a column's values count `count` things from 0 or from 1. None if they are not all such positions.

    `index_base` decides where the values fit both ways.
    """
    numbers = column.numbers
    has_words = any(str(value).strip().isalpha() for value in column.values or ())  # as true or yes, which count as 1
    if not numbers or has_words or any(number % 1 for number in numbers):
        return None
    fitting = [start for start in (0, 1) if start <= min(numbers) and max(numbers) < start + count]
    if len(fitting) < 2:
        return fitting[0] if fitting else None
    if index_base is None:
        raise FieldError(
            column.name,
            f"the positions may count from 0 or from 1, since no row of the file has 0 and none has {count}. "
            "Pass --index_base 0 if the first of a list is number 0, or --index_base 1 if it is number 1.",
        )
    return index_base


def _is_list(value: Any) -> bool:
    return not isinstance(value, str) or value.lstrip().startswith("[")


def _marks(fields: dict[str, Any], names: list[str], count: int) -> list[Any]:
    """From a column for each answer, or from one that holds a list."""
    if not any(name in fields for name in names):
        raise UnusableError(f"no value for {names[0]!r}")
    marks = [fields.get(name) for name in names] if len(names) > 1 else decoded(fields[names[0]], names[0])
    if not isinstance(marks, list) or len(marks) != count:
        advice = f"If it is not about them, pass --ignore_columns {names[0]}."
        raise FieldError(names[0], f"expected one number for each of the {count} answers. {advice}")
    return marks


def _ranks(marks: list[Any], name: str, high_is_good: bool) -> list[float]:
    if None in marks:
        raise UnusableError(f"no value for {name!r}")
    numbers = [number for number in map(as_number, marks) if number is not None]
    if len(numbers) < len(marks):
        raise FieldError(name, f"expected one number for each of the {len(marks)} answers.")
    return [-number if high_is_good else number for number in numbers]


def _own_ranks(answers: list[Any], name: str) -> list[float]:
    """Each answer may be an object with its score."""
    objects = [tidy(answer) for answer in answers if isinstance(answer, dict)]
    keys = [key for key in (objects[0] if objects else ()) if re.search("(^|_)(score|reward|rating|rank)$", key)]
    if not keys or len(objects) < len(answers):
        return list(map(float, range(len(answers))))
    key = min(keys, key=lambda key: ("_" in key, not key.startswith("overall")))
    return _ranks([it.get(key) for it in objects], f"{name}.{key}", high_is_good=not key.endswith("rank"))


def _ranks_by_winner(fields: dict[str, Any], layout: Layout, names: list[str], count: int) -> list[float]:
    column = layout.roles["winner"][0]
    if column not in fields:
        raise UnusableError(f"no value for {column!r}")
    if (ranks := _ranks_by_comparison(str(fields[column]), names, count)) is not None:
        return ranks
    said, suffixes, values = _spelling(fields[column]), list(map(suffix, names)), layout.columns[column].values or ()
    named = [False] * count if _COMPARISON.search(said) else _named_by(said, names, count)
    by_position = not names or ("winner" in layout.mapped and not set(map(_spelling, values)) <= set(suffixes))
    most = count if names else layout.columns[layout.roles["answers"][0]].longest_list
    start = first_index(layout.columns[column], max(count, most), layout.index_base) if by_position else None
    if start is not None and int(said) - start < count:
        named = [index == int(said) - start for index in range(count)]
    if not any(named) and not _TIE.match(said):
        problem = f"{fields[column]!r} names none of the answers" + (f" ({listed(names)})." if names else ".")
        if not by_position and first_index(layout.columns[column], count, index_base=0) is not None:
            problem += f" To read it as a position, pass --columns winner={column}."
        raise FieldError(column, f"{problem} If it is not about them, pass --ignore_columns {column}.")
    return [float(not wins) for wins in named]


def _ranks_by_comparison(verdict: str, names: list[str], count: int) -> list[float] | None:
    """The ranks that a verdict such as "A>B", "B<<A" or "A>B=C" gives. None unless it names each answer once."""
    first, *rest = _COMPARISON.split(verdict)
    signs, sides = rest[::2], [first, *rest[1::2]]
    if not signs or ("<" in verdict and ">" in verdict):
        return None
    ranks: dict[int, float] = {}
    rank = 0.0
    for sign, side in zip(["=", *signs], sides, strict=True):
        named = _named_by(_spelling(side), names, count)
        if sum(named) != 1:
            return None
        rank += {">": 1, "<": -1}.get(sign[0], 0)
        ranks[named.index(True)] = rank
    return [ranks[index] for index in range(count)] if len(sides) == len(ranks) == count else None


def _named_by(said: str, names: list[str], count: int) -> list[bool]:
    """For each answer, whether a word such as "response_b", "model_b" or "b" stands for it."""
    if said in names:
        return [said == name for name in names]
    said = _PRAISE.sub("", said.strip("_[]()."))
    if _TIE.match(said) or _SENTENCE.search(said):
        return [False] * count
    labels = [{name, suffix(name)} for name in names] or [set() for _ in range(count)]
    if all(suffix(name).isdigit() for name in names):  # numbered or listed answers also go by A, B and so on
        for own, letter in zip(labels, ascii_lowercase, strict=False):
            own.add(letter)
    return [any(said == label or said.endswith(f"_{label}") for label in own) for own in labels]


def _spelling(value: Any) -> str:
    number = None if is_truth(value) else as_number(value)
    return str(int(number)) if number is not None and not number % 1 else tidy_name(str(value))


def text_of(answer: Any) -> Any:
    if not isinstance(answer, dict) or holds_messages(answer):
        return answer
    fields = tidy(answer)
    return next((fields[key] for key in _TEXT_KEYS if key in fields), answer)
