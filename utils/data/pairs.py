"""What the chosen and the rejected cell of a row hold, if it is more than one answer each."""

from itertools import cycle
from typing import Any

from tercet.utils.data.conversation import FieldError
from tercet.utils.data.messages import holds_messages
from tercet.utils.data.rankings import MAX_RANKED_ANSWERS, text_of
from tercet.utils.tokens.templates import turn


def alternatives(chosen: Any, rejected: Any, name: str) -> tuple[list[Any], list[Any]]:
    """The chosen answers and the rejected ones. Each is a text, or messages, or None where a cell is blank."""
    if _is_dialogue(chosen) and _is_dialogue(rejected) and chosen[0] == rejected[0]:
        return [_alternating(chosen)], [_alternating(rejected)]
    better, worse = _each(chosen), _each(rejected)
    if (count := len(better) + len(worse)) > MAX_RANKED_ANSWERS:
        raise FieldError(name, f"{count} answers are more than the limit of {MAX_RANKED_ANSWERS}.")
    return better, worse


def _each(value: Any) -> list[Any]:
    if isinstance(value, list) and not holds_messages(value):
        return list(map(text_of, value))
    return [value]


def _is_dialogue(value: Any) -> bool:
    """Whether a value can be the texts of a user and an assistant in turn."""
    return isinstance(value, list) and len(value) % 2 == 0 and all(isinstance(text, str) for text in value)


def _alternating(texts: list[str]) -> list[Any]:
    return [turn(role, text) for role, text in zip(cycle(("user", "assistant")), texts, strict=False)]
