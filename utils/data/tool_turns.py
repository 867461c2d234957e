"""Tool use as a chat template expects it: a turn's calls in one message, and their results in the same order."""

from itertools import groupby
from typing import Any

from tercet.utils.data.conversation import UnusableError
from tercet.utils.tokens.templates import Message

MISSING_RESULT = "a tool call that has no result, though a later call of its turn has one"


def joined_turns(messages: list[Message]) -> list[Message]:
    """Join the messages into which a file splits one assistant turn: its reasoning, its text and each of its calls."""
    turns: list[Message] = []
    for message in messages:
        if turns and _continues(turns[-1], message):
            turns[-1] = _joined(turns[-1], message)
        else:
            turns.append(message)
    return turns


def with_results_in_order(messages: list[Message]) -> list[Message]:
    """Put tool results in the order of their calls. Most templates write no ids, so a model has only that order."""
    ordered: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        calls = ordered[-1].get("tool_calls", []) if ordered else []
        if role == "tool" and len(calls) > 1:
            run = _in_order_of(calls, run)
        ordered += run
    return ordered


def _continues(first: Message, second: Message) -> bool:
    if not first["role"] == second["role"] == "assistant":
        return False
    if "weight" in first and "weight" in second and first["weight"] != second["weight"]:
        return False
    only_reasoning = "reasoning_content" in first and not first["content"] and "tool_calls" not in first
    return only_reasoning or "tool_calls" in second


def _joined(first: Message, second: Message) -> Message:
    joined = second | first
    for key in ("content", "reasoning_content"):
        if key in joined:
            joined[key] = "\n\n".join(message[key] for message in (first, second) if message.get(key))
    if "tool_calls" in joined:
        joined["tool_calls"] = first.get("tool_calls", []) + second.get("tool_calls", [])
    return joined


def _in_order_of(calls: list[dict[str, Any]], results: list[Message]) -> list[Message]:
    """A result belongs to the call with its id, or else with its function's name, or else to the first open call."""
    ids, names = [call.get("id") for call in calls], [call["function"]["name"] for call in calls]
    answers: dict[int, Message] = {}  # by the position of the call
    unmatched = results
    for key, labels in (("tool_call_id", ids), ("name", names)):
        remaining = []
        for result in unmatched:
            fitting = [
                at for at, label in enumerate(labels) if label and label == result.get(key) and at not in answers
            ]
            if fitting:
                answers[fitting[0]] = result
            else:
                remaining.append(result)
        unmatched = remaining
    open_calls = [at for at in range(len(calls)) if at not in answers]
    answers.update(zip(open_calls, unmatched, strict=False))
    if max(answers) >= len(answers):
        raise UnusableError(MISSING_RESULT)
    return [answers[at] for at in sorted(answers)] + unmatched[len(open_calls) :]
