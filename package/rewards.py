"""Rewards that come with Tercet, as in `--reward_function tercet.rewards:math_answer`."""

import re
from decimal import Decimal
from itertools import repeat
from typing import Any

from tercet.utils.errors import UserError

Turns = list[dict[str, Any]]

_THOUGHT_THEN_ANSWER = re.compile(
    r"\s*(<think>)?(?!\s*</think>)((?!</?think>).)*</think>\s*(?=\S)((?!</?think>).)*", re.DOTALL
)
_MARKED = re.compile(r"(?s:.*)####(?=[^a-zA-Z\n]*\d[^\n]*\s*\Z)")  # all up to a result on the last line, as in GSM8K
_EXPONENT = r"[eE]([-+]\d\d|\d)\d?"  # 2e-1 is left to be Euler's number, twice, less 1
_NUMBER = re.compile(rf"[€£¥]? ?(-?(\d{{1,3}}( \d{{3}})+|\d*)(\.\d+)?(?<=\d)({_EXPONENT})?) ?[€£¥]?")


def math_answer(
    completions: list[Turns], solution: list[object], in_opened_reasoning: list[bool] | None = None
) -> list[float | None]:
    """1 if what follows any reasoning gives the same result as the row's solution, and None if that has no result."""
    try:
        import math_verify
    except ImportError as error:
        raise UserError("math_answer needs math-verify: pip install 'tercet[math]'") from error

    def marked(turns: Turns, worked: object, unfinished: bool) -> float | None:
        stated = _in_plain_digits(_result("" if worked is None else str(worked)))
        is_bare = "$" not in stated and "\\boxed" not in stated and not re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{3}", stated)
        if not stated or not (expected := math_verify.parse(f"${stated}$" if is_bare else stated)):
            return None
        text = _result(turns[-1]["content"].rpartition("</think>")[2])
        return float(not unfinished and "<think>" not in text and math_verify.verify(expected, math_verify.parse(text)))

    return list(map(marked, completions, solution, in_opened_reasoning or repeat(False)))


def think_format(completions: list[Turns]) -> list[float]:
    """1 for one passage of reasoning in <think> tags, and then an answer. The template may have opened the tag."""
    return [float(bool(_THOUGHT_THEN_ANSWER.fullmatch(turns[-1]["content"]))) for turns in completions]


def _result(text: str) -> str:
    return text[marked.end() if (marked := _MARKED.match(text)) else 0 :].strip()


def _in_plain_digits(text: str) -> str:
    """A number as Python or a spreadsheet writes it. As LaTeX, 1e-07 would be e less 7, and 1 200 a sum."""
    number = _NUMBER.fullmatch(re.sub(r"\s", " ", text))
    return format(Decimal(number[1].replace(" ", "")), "f") if number else text
