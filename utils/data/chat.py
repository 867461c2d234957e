"""Conversations to token ids, through any chat template."""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import numpy as np

from tercet.utils.batch import Sample, common_prefix
from tercet.utils.data.conversation import Conversation, TooLongError, UnusableError
from tercet.utils.tokens.contract import DEFAULT_EOT, Contract
from tercet.utils.tokens.control import ControlTokens
from tercet.utils.tokens.repairs import Call, Line, Script, in_tags
from tercet.utils.tokens.templates import END_THINK, THINK, Message, RefusedError
from tercet.utils.tokens.turns import Turn, TurnWriter

CUT = "oldest context removed to fit the length limit"
THINKING_ON = "the template's thinking switched on, as the row has reasoning (to sample so, set --chat_template_kwargs)"
LAST_TURN_ONLY = "only the last turn of an answer trained, as the template rewrites the earlier ones"

Trains = Literal["answers", "turns", "everything", "nothing"]
"""The given answers; every assistant turn; the prompts too; or nothing, with the text as the template has it."""

_THOUGHT = re.compile(rf"\s*(?P<opened>{THINK})?(?P<reasoning>.*?){END_THINK}\s*", re.DOTALL)


@dataclass(frozen=True)
class Encoded:
    sides: list[list[Sample]]  # for each answer: one sample, or more where the template rewrites earlier turns
    prompt: list[Message]  # what is left of it within the limit
    notes: list[str]  # on what had to change

    @property
    def longest(self) -> int:
        return max(len(sample) for side in self.sides for sample in side)

    @property
    def samples(self) -> list[Sample]:
        """One for each answer."""
        return [side[-1] for side in self.sides]


class ChatEncoder:
    def __init__(self, contract: Contract, limit: int, trains: Trains = "answers") -> None:
        self.contract, self.limit, self.trains = contract, limit, trains
        self.control = ControlTokens(contract.tokenizer, contract.end_token, contract.control_ids)
        self._writer = TurnWriter(contract, as_prompt=trains != "nothing", with_history=trains == "everything")
        self._end_markers = tuple({contract.end_token, *contract.former_ends, DEFAULT_EOT})

    def encode(self, conversation: Conversation, answers: Sequence[Sequence[Message]] = ()) -> Encoded:
        """The answers, all after the same context. Without any, the one sample is the prompt, ready for generation.

        The oldest exchanges go until the rest fits. The system prompt stays.
        """
        prompt = conversation.messages
        system = prompt[:1] if prompt[0]["role"] == "system" else []
        starts = [len(system), *[index for index, message in enumerate(prompt) if message["role"] == "user"][1:]]

        @cache
        def attempt(start: int, every_turn: bool) -> Encoded:
            encoded = self._whole(conversation, system + prompt[start:], answers, every_turn)
            return encoded if start == starts[0] else replace(encoded, notes=[*encoded.notes, CUT])

        def last_turn_fits(start: int) -> bool:
            return attempt(start, False).longest <= self.limit

        if len(starts) > 1 and not last_turn_fits(starts[0]):
            remaining = starts[bisect_left(starts, True, 1, len(starts) - 1, key=last_turn_fits) :]
        else:
            remaining = starts
        for start in remaining:
            if (encoded := attempt(start, self.trains in ("turns", "everything"))).longest <= self.limit:
                return encoded
        if self.contract.objective == "chat":
            raise TooLongError(encoded.longest)
        cut = [[self._cut(sample, encoded.longest - self.limit)] for sample in encoded.samples]
        return Encoded(cut, encoded.prompt, [*encoded.notes, CUT])

    def without_end_marker(self, text: str) -> str:
        """Some files end each answer with a marker of their own. It stands for the one end token."""
        while (stripped := text.rstrip()).endswith(self._end_markers):
            text = stripped.removesuffix(next(marker for marker in self._end_markers if stripped.endswith(marker)))
        return text

    def _whole(
        self, conversation: Conversation, prompt: list[Message], answers: Sequence[Sequence[Message]], every_turn: bool
    ) -> Encoded:
        context = [self._line(message, every_turn and index > 0) for index, message in enumerate(prompt)]
        endings = [[self._line(message, self.trains != "nothing") for message in answer] for answer in answers or [()]]
        settings, notes = conversation.template_kwargs, []
        reasons = any(line.reasoning for lines in endings for line in lines) or any(
            line.reasoning and line.written for line in context
        )
        if reasons and not settings.keys() & self.contract.template.thinking_on.keys():
            settings = self.contract.template.thinking_on | settings
            notes += [THINKING_ON] * bool(self.contract.template.thinking_on)
        tools = tuple(json.dumps(self.control.escape(tool), ensure_ascii=False) for tool in conversation.tools)
        settings_text = json.dumps(self.control.escape(settings)) if settings else "{}"
        try:
            sides, repairs = self._writer([Script((*context, *ending), tools, settings_text) for ending in endings])
        except RefusedError as error:
            raise UnusableError(f"refused by the chat template ({error})") from error
        samples = list(map(self._samples, sides))
        if self.trains == "answers" and any(len(side) > 1 for side in samples):
            notes.append(LAST_TURN_ONLY)
        return Encoded(samples, prompt, notes + repairs)

    def _line(self, message: Message, written: bool) -> Line:
        escape, hide = self.control.escape, self.control.hide_think_tags
        name, call_id = escape(str(message.get("name", ""))), escape(str(message.get("tool_call_id", "")))
        if message["role"] != "assistant":
            return Line(
                message["role"], hide(escape(message["content"], message["role"] == "tool")), name=name, call_id=call_id
            )
        text, reasoning, thought = self._reasoned(message)
        calls = tuple(
            Call(
                escape(str(call["function"]["name"])),
                json.dumps(escape(call["function"]["arguments"]), ensure_ascii=False),
                escape(str(call.get("id", ""))),
            )
            for call in message.get("tool_calls", ())
        )
        text, reasoning = hide(escape(text)), hide(escape(reasoning))
        trained = written and message.get("weight", 1) != 0
        return Line("assistant", text, reasoning, escape(thought), calls, name, "", written, trained)

    def _reasoned(self, message: Message) -> tuple[str, str, str]:
        """An answer's text and its reasoning, wherever the row has that. Also the reasoning in its tags."""
        text, reasoning = self.without_end_marker(message["content"]), message.get("reasoning_content", "")
        inline = _THOUGHT.match(text) if END_THINK in text and self.contract.objective == "chat" else None
        if inline and (inline["opened"] or self.contract.template.opens_thinking):
            text, own = text[inline.end() :], inline["reasoning"].strip()
            if inline["opened"] and reasoning.strip() in own:
                return text, own, inline[0]
            reasoning = "\n\n".join(filter(None, dict.fromkeys([reasoning.strip(), own])))
        return text, reasoning, reasoning and in_tags(reasoning)

    def _samples(self, turns: list[Turn]) -> list[Sample]:
        """A turn joins the sample of the one before it if that is how its context starts."""
        texts = [text for it in turns for text in (it.history, it.context, it.context + it.target)]
        encoded = self.control.encode(texts)
        samples: list[Sample] = []
        for turn, history, context, whole in zip(turns, encoded[::3], encoded[1::3], encoded[2::3], strict=True):
            start = len(context) if whole[: len(context)] == context else common_prefix(context, whole)
            if start < len(context) and turn.context.endswith("\n") and self.contract.objective == "chat":
                # A token would span the prompt's end, where a model that generates cannot go back.
                whole, start = context + self.control.encode_continuation(turn.target), len(context)
            sample = Sample(np.array(whole, dtype=np.int64), np.zeros(len(whole), dtype=bool))
            sample.mask[start:] = turn.trained
            joins = bool(samples) and np.array_equal(sample.ids[: len(samples[-1])], samples[-1].ids)
            if self.trains == "everything":
                sample.mask[len(samples[-1]) if joins else common_prefix(history, whole) : start] = True
            if joins:
                earlier = samples.pop()
                sample.mask[: len(earlier)] = earlier.mask
            sample.mask[:1] = False
            samples.append(sample)
        return samples

    def _cut(self, sample: Sample, excess: int) -> Sample:
        """Plain text loses its oldest tokens, after BOS. At least one token of the prompt stays before an answer."""
        kept = int(sample.ids[0] == self.contract.tokenizer.bos_token_id and self.limit > 1)
        last_of_prompt = int(np.flatnonzero(~sample.mask)[-1])
        if sample.mask.any() and kept + excess > last_of_prompt:
            raise TooLongError(self.limit + kept + excess - last_of_prompt)
        staying = np.r_[:kept, kept + excess : len(sample)]
        return Sample(sample.ids[staying], sample.mask[staying] & (np.arange(len(staying)) > 0))
