"""Rewards that come with Tercet, as in `--reward_function tercet.rewards:math_answer`."""

import math
import re
from importlib.util import find_spec
from itertools import repeat
from typing import Any

from tercet.math_results import as_words, gives, is_result, stated_result
from tercet.utils.errors import UserError

Turns = list[dict[str, Any]]

_THINK, _END_THINK = "<think>", "</think>"
_LISTED_CHOICE = re.compile(r"^\(?([A-Z])[.):] ?(.+)$", re.MULTILINE)
_NAMED_CHOICE = re.compile(r"\(?([A-Z])(?:[.):]|$)")
_LABELLED_CHOICE = re.compile(r"\(([A-E])\) ?(.+)")
_FURTHER_CHOICE = re.compile(r"\b(?:or|and) \(?[A-Z]\b| \(?[A-Z][.)] ")


def math_answer(
    completions: list[Turns],
    solution: list[object],
    in_opened_reasoning: list[bool] | None = None,
    ground_truth: list[object] | None = None,
    prompts: list[Turns] | None = None,
) -> list[float | None]:
    """1 if what follows any reasoning gives the same result as the row's reference, and None if that has no result.

    The reference is `ground_truth`, or without it `solution`. The prompts tell which letter stands for which choice.
    """
    if find_spec("math_verify") is None:
        raise UserError("math_answer needs math-verify: pip install 'tercet[math]'")

    def marked(turns: Turns, worked: object, final: object, unfinished: bool, prompt: Turns) -> float | None:
        reference = worked if final is None else final
        is_missing = reference is None or (isinstance(reference, float) and math.isnan(reference))
        expected = "" if is_missing else stated_result(str(reference))
        if not is_result(expected):
            return None
        answer = _last(turns)["content"].rpartition(_END_THINK)[2]
        if unfinished or _THINK in answer:
            return 0.0
        return float(_is_right(answer, expected, _last(prompt)["content"] if prompt else ""))

    finals, unfinished = ground_truth or repeat(None), in_opened_reasoning or repeat(False)
    return list(map(marked, completions, solution, finals, unfinished, prompts or repeat([])))


def think_format(completions: list[Turns]) -> list[float]:
    """1 for one passage of reasoning and then an answer. The passage is in <think> tags or the template's channel."""
    return [float(_reasons_and_then_answers(_last(turns))) for turns in completions]


def _last(turns: Turns | str) -> dict[str, Any]:
    """The last message. A function of the user's that calls one of these rewards may hand strings on."""
    return {"content": turns} if isinstance(turns, str) else turns[-1]


def _reasons_and_then_answers(message: dict[str, Any]) -> bool:
    if message.get("reasoning_content"):
        reasoning, answer = message["reasoning_content"], message["content"]
    else:  # the template may have opened the tag
        reasoning, _, answer = message["content"].lstrip().removeprefix(_THINK).partition(_END_THINK)
    return all(part.strip() and _THINK not in part and _END_THINK not in part for part in (reasoning, answer))


def _is_right(answer: str, expected: str, question: str) -> bool:
    """Where the question lists choices, an answer may give the right one by its letter or by its text."""
    choices = dict(_LISTED_CHOICE.findall(question))
    said, wanted = as_words(stated_result(answer)), as_words(expected)
    named = _NAMED_CHOICE.match(said)
    letter = named[1] if named and not _FURTHER_CHOICE.search(said) else None
    if labelled := _LABELLED_CHOICE.fullmatch(wanted):  # a competition's solutions end in "(B) 12"
        choices, wanted = choices | {labelled[1]: labelled[2]}, labelled[1]
        expected = wanted
    if re.fullmatch(r"\(?[A-Z]\)?", wanted):
        wanted = wanted.strip("()")
        if letter:
            return letter == wanted
        return gives(answer, expected) or (wanted in choices and gives(answer, choices[wanted]))
    if letter in choices and len(choices) > 1:
        return gives(rf"\boxed{{{choices[letter]}}}", expected)
    return gives(answer, expected)
