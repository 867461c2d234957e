"""Conversations to token ids, through any chat template."""

import json
import os
import secrets
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

import numpy as np

from tercet.utils.batch import Sample, common_prefix
from tercet.utils.contract import DEFAULT_EOT, Contract
from tercet.utils.data.control import ControlTokens
from tercet.utils.data.conversation import UnusableError
from tercet.utils.templates import Message, RefusedError, turn

CUT = "oldest context removed to fit the length limit"
TOOLS_AS_TEXT = "tool calls rendered as JSON text, as the template has no tool support"
SYSTEM_AS_TEXT = "system prompt joined to the first user turn, as the template has no system role"


class TooLongError(UnusableError):
    """The length limit is to blame, not the file."""

    def __init__(self) -> None:
        super().__init__("answer longer than the length limit")


class ChatEncoder:
    def __init__(self, contract: Contract, limit: int) -> None:
        self.contract, self.limit = contract, limit
        self.control = ControlTokens(contract.tokenizer, contract.end_token, contract.template.markers)
        self._end_markers = tuple({contract.end_token, contract.tokenizer.eos_token or DEFAULT_EOT, DEFAULT_EOT})
        self._bos = contract.tokenizer.bos_token_id
        self._placeholder = secrets.token_hex(12)

    def encode(
        self,
        prompt: Sequence[Message],
        answers: Sequence[Sequence[Message]] = (),
        tools: Sequence[Any] = (),
        every_turn: bool = False,
    ) -> tuple[list[Sample], list[str]]:
        """One sample for each answer, all with the same context, and notes on what had to change.

        Masks cover the answers and their end tokens; with `every_turn`, earlier assistant turns too.
        Without answers, the one sample is the prompt, ready for generation.
        """
        notes: list[str] = []
        sides = [self._adapt([*prompt, *answer], tools, notes) for answer in answers or [()]]
        tools = self.control.escape(list(tools)) if self.contract.template.shows_tools else []
        tails = [len(answer) for answer in answers or [()]]
        context, tails_of = sides[0][: len(sides[0]) - tails[0]], zip(sides, tails, strict=True)
        endings = [side[len(side) - tail :] for side, tail in tails_of]
        try:
            samples, cut = self._fit(context, endings, tools, every_turn)
        except RefusedError as error:
            raise UnusableError(f"refused by the chat template ({error})") from error
        return samples, list(dict.fromkeys(notes)) + [CUT] * cut

    def without_end_marker(self, text: str) -> str:
        """Some files end each answer with a marker of their own. It stands for the one end token."""
        while (stripped := text.rstrip()).endswith(self._end_markers):
            text = stripped.removesuffix(next(marker for marker in self._end_markers if stripped.endswith(marker)))
        return text

    def _adapt(self, messages: list[Message], tools: Sequence[Any], notes: list[str]) -> list[Message]:
        """Rewrite as text whatever the template would drop or refuse, and escape control spellings."""
        messages = [
            message | {"content": self.without_end_marker(message["content"])}
            if message["role"] == "assistant"
            else message
            for message in messages
        ]
        uses_tools = tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages)
        if uses_tools and not self.contract.template.shows_tools:
            messages = _tools_as_text(messages, tools)
            notes.append(TOOLS_AS_TEXT)
        if messages[0]["role"] == "system" and not self.contract.template.shows_system:
            messages = [
                messages[1] | {"content": f"{messages[0]['content']}\n\n{messages[1]['content']}"},
                *messages[2:],
            ]
            notes.append(SYSTEM_AS_TEXT)
        return self.control.escape(messages)

    def _fit(
        self, context: list[Message], endings: list[list[Message]], tools: list[Any], every_turn: bool
    ) -> tuple[list[Sample], bool]:
        """Drop whole exchanges from the start, keeping the system prompt. Only then cut inside a turn."""
        system = context[:1] if context[0]["role"] == "system" else []
        starts = [index for index, message in enumerate(context) if message["role"] == "user"][1:]
        starts.insert(0, len(system))
        encoded: dict[int, list[tuple[str, list[int]]]] = {}

        def fits(start: int) -> bool:
            if start not in encoded:
                encoded[start] = self._whole([system + context[start:] + ending for ending in endings], tools, endings)
            return all(len(ids) <= self.limit for _, ids in encoded[start])

        start = starts[0] if fits(starts[0]) else starts[min(bisect_left(starts, True, key=fits), len(starts) - 1)]
        fits(start)
        kept = system + context[start:]
        samples = [
            Sample(np.array(ids), self._mask(kept + ending, tools, text, ids, 0 if every_turn else len(kept)))
            for ending, (text, ids) in zip(endings, encoded[start], strict=True)
        ]
        excess = max(map(len, samples)) - self.limit
        if excess > 0:
            samples = [self._cut(sample, excess, len(ending)) for sample, ending in zip(samples, endings, strict=True)]
        return samples, excess > 0 or start != starts[0]

    def _whole(
        self, sides: list[list[Message]], tools: list[Any], endings: list[list[Message]]
    ) -> list[tuple[str, list[int]]]:
        """Each side's text and ids. What the template writes after the last end token is not part of a sample."""
        if not endings[0]:
            texts = [self.contract.template.render(sides[0], tools, prompt=True)]
        else:
            texts = [self._through_last_answer(side, tools) for side in sides]
        return list(zip(texts, self.control.encode(texts), strict=True))

    def _through_last_answer(self, messages: list[Message], tools: list[Any]) -> str:
        text, end = self.contract.template.render(messages, tools), self.contract.end_token
        head, found, _ = text.rpartition(end)
        if not found:
            raise RefusedError("it does not close the last answer with the end token")
        while head.rstrip().endswith(end):  # some templates add EOS after the turn's own
            head = head.rstrip().removesuffix(end)
        return head + end

    def _mask(self, messages: list[Message], tools: list[Any], text: str, ids: list[int], first: int) -> Any:
        """Mark each assistant turn from `first` on: from where generation would start, through its end token."""
        mask = np.zeros(len(ids), dtype=bool)
        turns = [
            index
            for index, message in enumerate(messages)
            if index >= max(first, 1) and message["role"] == "assistant" and message.get("weight", 1) != 0
        ]
        stops = np.flatnonzero((np.array(ids)[:, None] == self.contract.stop_ids).any(1))
        for before in self.control.encode([self._text_before(messages, index, tools, text) for index in turns]):
            start = max(common_prefix(before, ids), 1)
            later = stops[stops >= start]
            mask[start : later[0] + 1 if len(later) else len(ids)] = True
        return mask

    def _text_before(self, messages: list[Message], index: int, tools: list[Any], text: str) -> str:
        before = self.contract.template.render(messages[:index], tools, prompt=True)
        if text.startswith(before):
            return before
        # This template writes a turn differently once others follow it. Find the turn by replacing it.
        replaced = [*messages[:index], turn("assistant", self._placeholder), *messages[index + 1 :]]
        return os.path.commonprefix([text, self.contract.template.render(replaced, tools).split(self._placeholder)[0]])

    def _cut(self, sample: Sample, excess: int, answered: int) -> Sample:
        """Remove the oldest tokens, after BOS. At least one token of the prompt stays before the last answer."""
        kept = int(sample.ids[0] == self._bos and self.limit > 1)
        unmasked = np.flatnonzero(~sample.mask)
        if answered and kept + excess > unmasked[-1]:
            raise TooLongError
        staying = np.r_[:kept, kept + excess : len(sample)]
        ids, mask = sample.ids[staying], sample.mask[staying]
        mask[0] = False
        return Sample(ids, mask)


def _tools_as_text(messages: list[Message], tools: Sequence[Any]) -> list[Message]:
    plain: list[Message] = []
    for message in messages:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        content = "\n".join(filter(None, [message["content"], *calls]))
        if message["role"] != "tool":
            plain.append({key: value for key, value in message.items() if key != "tool_calls"} | {"content": content})
        elif plain and plain[-1]["role"] == "user":
            plain[-1]["content"] += f"\nTool result: {content}"
        else:
            plain.append(turn("user", f"Tool result: {content}"))
    if tools:
        offered = "Tools:\n" + "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        rules = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
        plain.insert(0, turn("system", rules + offered))
    return plain
