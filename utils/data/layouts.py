"""Layouts, recognised from a row's columns. Each is one function that returns None for rows of other layouts."""

import os
import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from tercet.utils.data.conversation import (
    Conversation,
    FieldError,
    as_list,
    as_messages,
    as_text,
    as_tools,
    as_transcript,
    holds_messages,
    tidy,
    tidy_name,
)
from tercet.utils.templates import Message, turn

Fields = dict[str, Any]

MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "query", "problem", "input", "source")
ANSWERS = ("answer", "completion", "output", "response", "solution", "target")
PAIRS = (("chosen", "rejected"), ("chosen_messages", "rejected_messages"), ("preferred_output", "non_preferred_output"))
RANKED = ("answers", "responses", "completions")
MAX_RANKED_ANSWERS = 64


def recognise(row: dict[Any, Any], columns: dict[str, str]) -> Conversation | None:
    """The conversation in a row, or None if no layout fits it."""
    fields = _renamed(tidy(row), columns)
    conversation = next(filter(None, (layout(fields) for layout in LAYOUTS)), None)
    if conversation is None:
        return None
    conversation.tools = as_tools(fields.get("tools"))
    system = _first(fields, ("system", "system_prompt"))
    if system and fields[system] and not any(message["role"] == "system" for message in conversation.prompt):
        conversation.prompt.insert(0, turn("system", as_text(fields[system], system)))
    return conversation


def preference_pair(fields: Fields) -> Conversation | None:
    """Chosen and rejected: answers to a prompt column, or whole conversations that start alike."""
    present = [pair for pair in PAIRS if pair[0] in fields or pair[1] in fields]
    names = next((pair for pair in present if any(map(fields.get, pair))), None)
    if names is None:
        return None
    conversation = _prompt(fields) or Conversation()
    values = [fields.get(name) for name in names]
    sides = [_turns(value, name, "assistant") for value, name in zip(values, names, strict=True)]
    if any(side and side[0]["role"] in ("system", "user") for side in sides):
        chosen, rejected = sides
        both = zip(chosen[:-1], (rejected or chosen)[:-1], strict=False)
        shared = len(list(takewhile(lambda turns: turns[0] == turns[1], both)))
        conversation = Conversation(chosen[:shared], listed=holds_messages(values[0]))
        sides = [side[shared:] for side in sides]
    elif _prompt(fields) is None and all(isinstance(value, str) for value in values):
        prefix = re.sub(r"\s*\S*\Z", "", os.path.commonprefix([str(value) for value in values]))
        conversation = Conversation([turn("user", prefix)])
        sides = [[turn("assistant", str(value)[len(prefix) :])] for value in values]
    conversation.answers, conversation.ranks = sides, [0, 1]
    return conversation


def ranked_answers(fields: Fields) -> Conversation | None:
    """A list of answers: best first, or ordered by `scores` (high is good) or `ranks` (low is good)."""
    name = _first(fields, RANKED)
    if name is None or fields[name] is None or (conversation := _prompt(fields)) is None:
        return None
    answers = [_turns(answer, name, "assistant") for answer in as_list(fields[name], name)]
    if len(answers) > MAX_RANKED_ANSWERS:
        raise FieldError(name, f"{len(answers)} answers are more than the limit of {MAX_RANKED_ANSWERS}.")
    ranks = list(map(float, range(len(answers))))
    if (order := _first(fields, ("scores", "ranks"))) and fields[order] is not None:
        try:
            ranks = [float(value) * (-1 if order == "scores" else 1) for value in as_list(fields[order], order)]
        except (TypeError, ValueError):
            ranks = []
        if len(ranks) != len(answers):
            raise FieldError(order, f"expected one number for each of the {len(answers)} answers.")
    best_first = sorted(range(len(answers)), key=ranks.__getitem__)
    conversation.answers, conversation.ranks = [answers[index] for index in best_first], sorted(ranks)
    return conversation


def dialogue(fields: Fields) -> Conversation | None:
    """OpenAI `messages` and ShareGPT `conversations`."""
    name = _first(fields, MESSAGES)
    if name is None or fields[name] is None:
        return None
    conversation = _ending_in_answer(as_transcript(fields[name]) or as_messages(fields[name], name), listed=True)
    conversation.answers = conversation.answers or _answers(fields)
    return conversation


def prompt_and_answer(fields: Fields) -> Conversation | None:
    """Alpaca, prompt/completion, question/answer, and a prompt alone."""
    conversation = _prompt(fields)
    if conversation is not None:
        conversation.answers = _answers(fields)
    return conversation


def plain_text(fields: Fields) -> Conversation | None:
    if "text" not in fields:
        return None
    return Conversation([turn("user", as_text(fields["text"], "text"))], plain=True)


LAYOUTS: Sequence[Callable[[Fields], Conversation | None]] = (
    preference_pair,
    ranked_answers,
    dialogue,
    prompt_and_answer,
    plain_text,
)


def as_dialogue(conversation: Conversation) -> Conversation:
    """For chat training, a plain text that is a transcript counts as its turns."""
    turns = as_transcript(conversation.prompt[-1]["content"]) if conversation.plain else None
    return _ending_in_answer(conversation.prompt[:-1] + turns, listed=False) if turns else conversation


def _renamed(fields: Fields, columns: dict[str, str]) -> Fields:
    """Apply --columns. A mapped column hides the ones that would otherwise play its role."""
    mapped = {role: fields[tidy_name(name)] for role, name in columns.items() if tidy_name(name) in fields}
    if not mapped:
        return fields
    if "text" in mapped:
        return {"text": mapped["text"]}
    pairs = [name for pair in PAIRS for name in pair]
    rivals = {
        "prompt": (
            *MESSAGES,
            *PROMPTS,
            *(() if tidy_name(columns.get("prompt")) == "instruction" else ["instruction"]),
        ),
        "answer": (*ANSWERS, *RANKED, *pairs),
        "messages": MESSAGES,
    }
    hidden = {name for role in mapped for name in rivals.get(role, ())} | set(map(tidy_name, columns.values()))
    return {name: value for name, value in fields.items() if name not in hidden} | mapped


def _first(fields: Fields, names: Sequence[str]) -> str | None:
    """The first of these columns that has a value, else the first that exists."""
    present = [name for name in names if name in fields]
    return next((name for name in present if fields[name] is not None), next(iter(present), None))


def _turns(value: Any, name: str, role: str) -> list[Message]:
    if holds_messages(value):
        return as_messages(value, name)
    return as_transcript(value) or ([] if value is None else [turn(role, as_text(value, name))])


def _prompt(fields: Fields) -> Conversation | None:
    if "instruction" in fields:
        return _alpaca_prompt(fields)
    name = _first(fields, (*PROMPTS[:1], *MESSAGES, *PROMPTS[1:]))
    if name is None:
        return None
    value = fields[name]
    if isinstance(value, dict) and "messages" in (inner := tidy(value)):  # OpenAI's preference layout
        value, fields["tools"] = inner["messages"], inner.get("tools")
    elif isinstance(value, list) and all(isinstance(sentence, str) for sentence in value):
        value = " ".join(sentence.strip() for sentence in value)
    elif name in MESSAGES and as_transcript(value) is None:
        value = as_list(value, name) or None
    prompt = _turns(value, name, "user")
    if prompt and prompt[-1] == turn("assistant", ""):  # a transcript that ends with "Assistant:"
        prompt.pop()
    if prompt and isinstance(value, str) and len(prompt) == 1 and fields.get("context") and name == "question":
        prompt[0]["content"] = f"{as_text(fields['context'], 'context')}\n\n{prompt[0]['content']}"
    return Conversation(prompt, listed=holds_messages(value))


def _alpaca_prompt(fields: Fields) -> Conversation:
    prompt = []
    for exchange in as_list(fields.get("history"), "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise FieldError("history", "expected a list of [question, answer] lists.")
        prompt += [turn("user", as_text(exchange[0], "history")), turn("assistant", as_text(exchange[1], "history"))]
    parts = [as_text(fields.get(name), name) for name in ("instruction", "input", "context")]
    return Conversation([*prompt, turn("user", "\n\n".join(filter(None, parts)))])


def _answers(fields: Fields) -> list[list[Message]]:
    name = _first(fields, ANSWERS)
    if name is None or fields[name] is None:
        return []
    value = fields[name]
    if name == "target" and isinstance(value, list) and not holds_messages(value):  # reference summaries
        value = value[0]
    return [as_messages(value, name) if holds_messages(value) else [turn("assistant", as_text(value, name))]]


def _ending_in_answer(messages: list[Message], listed: bool) -> Conversation:
    if messages and messages[-1]["role"] == "assistant":
        return Conversation(messages[:-1], [messages[-1:]], listed=listed)
    return Conversation(messages, listed=listed)
