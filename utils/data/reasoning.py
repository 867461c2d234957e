"""How a chat template sets reasoning apart from the answer. All of it is learnt by rendering examples."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from tercet.utils.tokens.contract import Contract
from tercet.utils.tokens.templates import (
    END_THINK,
    REASONING_KEYS,
    THINK,
    THINKING_SWITCHES,
    Message,
    RefusedError,
    Template,
    turn,
)

# The template variables that turn reasoning off and on, each with those two values.
_SWITCHES: dict[str, tuple[Any, Any]] = {
    **dict.fromkeys(THINKING_SWITCHES, (False, True)),
    "reasoning_effort": ("none", "high"),
}
_QUESTION, _REASONING, _ANSWER = "Zqquestion", "Zqreasoning", "Zqanswer"
_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "Zqtool", "arguments": {"a": "a"}}}
_TAG = re.compile(r"<[^<>]+>|\[[^\[\]]+\]")


@dataclass(frozen=True)
class Channel:
    """The markers around a passage of reasoning, where a template has its own in place of <think> tags."""

    opener: str
    closer: str
    # Some templates give each passage of a turn a header, as in "<|channel|>final<|message|>". Then `opener` is the
    # header of reasoning, `answer_header` is the header of the answer, and both end with `header_end`.
    answer_header: str = ""
    header_end: str = ""


def shows_reasoning(contract: Contract, template_kwargs: Mapping[str, Any]) -> bool:
    """Whether the chat template, with these variables, expects the model to reason before it answers."""
    template = contract.template
    if contract.objective != "chat" or _prompt(template, template_kwargs) is None:
        return False
    channel = find_channel(template) or Channel(THINK, END_THINK)
    prompt_end = _after_question(template, [], template_kwargs).rstrip()
    if prompt_end.endswith(channel.opener):
        return True
    if prompt_end.endswith(channel.closer):  # the prompt holds an empty passage, so that the model skips reasoning
        return False
    if switches := _switch_states(template, template_kwargs):
        return all(switches)
    has_field = channel.opener != THINK or template.reasoning_key is not None
    return has_field or _drops_earlier_reasoning(template, template_kwargs)


def find_channel(template: Template) -> Channel | None:
    """Return None if the template writes reasoning in <think> tags, or does not write it at all."""
    # Some templates write reasoning only in a turn that calls a tool.
    endings = [turn("assistant", _ANSWER), turn("assistant", "") | {"tool_calls": [_CALL]}]
    for ending, key in product(endings, REASONING_KEYS):
        written = _after_question(template, [ending | {key: _REASONING}], template.thinking_on)
        before, reasoning, after = written.partition(_REASONING)
        if reasoning and _ANSWER not in before:
            return None if THINK in before else _channel_between(template, before, after)
    return None


def _channel_between(template: Template, before: str, after: str) -> Channel | None:
    """`before` is the text from the question to the reasoning, and `after` is all that follows the reasoning."""
    prompt_end = _after_question(template, [], template.thinking_on)
    opener = before.removeprefix(prompt_end).strip() if before.startswith(prompt_end) else ""
    if not opener and (tags := list(_TAG.finditer(before))):  # the prompt itself opens the reasoning
        opener = before[tags[-1].start() :].strip()
    closing_tag = _TAG.match(after.lstrip())
    closer = closing_tag[0] if closing_tag else after.rpartition(_ANSWER)[0].strip()

    plain = _after_question(template, [turn("assistant", _ANSWER)], template.thinking_on)
    before_answer = plain.partition(_ANSWER)[0]
    if not opener or not closer or before_answer.rstrip().endswith(opener):
        return None
    for tag in _TAG.findall(opener)[-1:]:
        if opener.endswith(tag) and before_answer.endswith(tag):
            return Channel(opener, closer, before_answer.removeprefix(prompt_end).strip(), header_end=tag)
    return Channel(opener, closer)


def _switch_states(template: Template, settings: Mapping[str, Any]) -> list[bool]:
    """For each reasoning switch that changes this template's prompt, whether it is on."""
    states = []
    for name, values in _SWITCHES.items():
        off, on = (_prompt(template, {**settings, name: value}) for value in values)
        if None not in (off, on) and off != on:
            states.append(_prompt(template, settings) != off)
    return states


def _drops_earlier_reasoning(template: Template, settings: Mapping[str, Any]) -> bool:
    """A template that cuts <think> passages out of earlier answers belongs to a model that writes them."""
    earlier = turn("assistant", f"{THINK}{_REASONING}{END_THINK}{_ANSWER}")
    written = _after_question(template, [earlier, turn("user", "a")], settings)
    return _ANSWER in written and _REASONING not in written


def _prompt(template: Template, settings: Mapping[str, Any]) -> str | None:
    """The generation prompt for a question, or None if the template refuses these variables."""
    try:
        return template.render([turn("user", _QUESTION)], prompt=True, settings=settings)
    except RefusedError:
        return None


def _after_question(template: Template, later: Sequence[Message], settings: Mapping[str, Any]) -> str:
    """What the template writes after a question: the later turns, or without any the generation prompt."""
    try:
        text = template.render([turn("user", _QUESTION), *later], prompt=not later, settings=settings)
    except RefusedError:
        return ""
    return text.partition(_QUESTION)[2]
