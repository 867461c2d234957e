"""The one parser of a sampled turn. It splits the turn's ids into reasoning, answer text and tool calls.

Reasoning is found first, so a call that the model only drafts there is never read as a call.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from tercet.utils.data.reasoning import Channel, find_channel
from tercet.utils.tokens.contract import Contract
from tercet.utils.tokens.templates import END_THINK, THINK, Message, turn

ToolCall = dict[str, Any]
"""A "name", and an object of "arguments"."""

UNREADABLE = "unreadable"  # stands for the name of a call that cannot be read
PROMPT_END_TOKENS = 32  # enough for the marker that opens reasoning and the space after it, also byte by byte

# While a turn is parsed, each control token stands between two lone surrogates, which decoding never gives. So text
# that only spells a marker is not taken for that marker.
_TOKEN_START, _TOKEN_END = "\ud800", "\ud801"
_CONTROL_TOKEN = re.compile(f"{_TOKEN_START}([^{_TOKEN_END}]*){_TOKEN_END}")


@dataclass(frozen=True)
class ParsedTurn:
    reasoning: str
    answer: str  # empty if the turn ends inside its reasoning
    calls: list[ToolCall | None]  # None stands for a call that cannot be read
    # The turn as rewards and files get it. Reasoning in <think> tags stays in "content", where reward functions look
    # for the tags. Reasoning in a channel is in "reasoning_content".
    message: Message
    in_opened_reasoning: bool  # whether it ends inside reasoning that the prompt opened


class SplitTurn(NamedTuple):
    """A turn whose reasoning has been found. Control tokens are spelt out in its texts."""

    ids: list[int]
    context: list[int]
    tagged_reasoning: str  # all up to the </think> that closes the reasoning
    rest: str


class CallSyntax(NamedTuple):
    """One way of writing tool calls."""

    span: str  # a regular expression for the text of a call, inside which a <think> tag is only text
    read: Callable[[SplitTurn], tuple[Message, list[ToolCall | None]]]  # gives the message's texts, and the calls


class TurnParser:
    def __init__(self, contract: Contract, syntax: CallSyntax | None = None) -> None:
        """Without a `syntax`, the text of a call is a part of the answer."""
        self.contract, self._syntax = contract, syntax
        self._tag_or_call = re.compile(f"(?P<tag>{THINK}|{END_THINK})" + (f"|{syntax.span}" if syntax else ""))
        hidden = list(contract.hidden_ids)
        self._spellings = dict(zip(hidden, contract.tokenizer.convert_ids_to_tokens(hidden), strict=True))
        channel = find_channel(contract.template) if contract.objective == "chat" else None
        self._channel = Channel(*map(self._mark_spellings, astuple(channel))) if channel else None
        self._opener_of = lru_cache(4096)(self._find_opener)  # the answers to a prompt share one look at its end

    def parse(self, ids: list[int], context: list[int], with_calls: bool = True) -> ParsedTurn:
        """`context` is what precedes the turn. Pass `with_calls=False` for a turn that a length limit cut.

        Without calls, the last `PROMPT_END_TOKENS` ids of the context are enough.
        """
        opener = self._opener_of(tuple(context[-PROMPT_END_TOKENS:]))
        syntax = self._syntax if with_calls else None
        if self._channel is None and syntax is None:
            text = self.contract.decode(ids)
        else:
            text = self._decode_marked(ids[:-1] if ids and ids[-1] in self.contract.stop_ids else ids)

        in_opened_reasoning = opener == THINK and END_THINK not in text
        channel_reasoning, ends_in_channel = "", False
        if self._channel:
            if opener == self._channel.opener:
                text, in_opened_reasoning = opener + text, self._channel.closer not in text
            channel_reasoning, text, ends_in_channel = _split_channel(text, self._channel)

        message = turn("assistant", _without_tokens(text))
        if channel_reasoning:
            message["reasoning_content"] = channel_reasoning
        calls: list[ToolCall | None] = []
        if syntax and not ends_in_channel:
            spelt = _CONTROL_TOKEN.sub(r"\1", text)
            if (start := self._answer_start(spelt, opener == THINK)) is not None:
                texts, calls = syntax.read(SplitTurn(ids, context, spelt[:start], spelt[start:]))
                if calls:
                    named = [call or {"name": UNREADABLE, "arguments": {}} for call in calls]
                    message = calling_message(named) | message | texts

        tags_are_open = opener == THINK and "reasoning_content" not in message
        tagged_reasoning, answer = self._split_tags(message["content"], tags_are_open)
        reasoning = message.get("reasoning_content") or tagged_reasoning
        return ParsedTurn(reasoning, answer, calls, message, in_opened_reasoning)

    def _split_tags(self, text: str, is_open: bool) -> tuple[str, str]:
        """The reasoning in <think> tags, and the answer that follows it."""
        start = self._answer_start(text, is_open)
        reasoning = text[:start].strip().removeprefix(THINK).removesuffix(END_THINK).strip()
        return reasoning, "" if start is None else text[start:].strip()

    def _answer_start(self, text: str, is_open: bool) -> int | None:
        """Where the last passage in <think> tags ends, or None if the text ends inside one."""
        start = 0
        while True:
            if not is_open:
                tag = next((found for found in self._tag_or_call.finditer(text[start:]) if found["tag"]), None)
                if tag is None:
                    return start
                start += tag.start()
            closer = text.find(END_THINK, start)
            if closer < 0:
                return None
            start, is_open = closer + len(END_THINK), False

    def _find_opener(self, prompt_end: tuple[int, ...]) -> str | None:
        """The marker with which a prompt opens the reasoning, if it does."""
        text = self._decode_marked(list(prompt_end)).rstrip()
        openers = [THINK, self._channel.opener] if self._channel else [THINK]
        return next(filter(text.endswith, openers), None)

    def _decode_marked(self, ids: list[int]) -> str:
        """The text of some ids, with each control token between `_TOKEN_START` and `_TOKEN_END`."""
        decode = self.contract.tokenizer.decode
        places = [place for place, id_ in enumerate(ids) if id_ in self._spellings]
        ends = [*places, len(ids)]
        pieces = [decode(ids[: ends[0]])]
        for start, end in zip(places, ends[1:], strict=True):
            # The token is decoded with the text after it, since some tokenizers drop a space that starts a text.
            following = decode(ids[start:end]).removeprefix(decode(ids[start : start + 1]))
            pieces += [_TOKEN_START, self._spellings[ids[start]], _TOKEN_END, following]
        return "".join(pieces)

    def _mark_spellings(self, marker: str) -> str:
        for spelling in self._spellings.values():
            marker = marker.replace(spelling, _TOKEN_START + spelling + _TOKEN_END)
        return marker


def calling_message(calls: Sequence[ToolCall]) -> Message:
    """An assistant message that makes these calls and says nothing."""
    return turn("assistant", "") | {"tool_calls": [{"type": "function", "function": call} for call in calls]}


def _split_channel(text: str, channel: Channel) -> tuple[str, str, bool]:
    """The reasoning in the channel, the text outside it, and whether the turn ends inside it."""
    split_passage = _split_by_header if channel.header_end else _split_at_opener
    outside, inside = zip(*(split_passage(passage, channel) for passage in text.split(channel.closer)), strict=True)
    thoughts = (_without_tokens(thought).strip() for thought in inside if thought)
    return "\n\n".join(filter(None, thoughts)), "\n\n".join(filter(_without_tokens, outside)), inside[-1] is not None


def _split_at_opener(passage: str, channel: Channel) -> tuple[str, str | None]:
    """The text before a passage's reasoning, and that reasoning if there is any."""
    token = _CONTROL_TOKEN.match(channel.opener)
    opener = token[0] if token else channel.opener
    label = channel.opener.removeprefix(opener)  # a word such as "thought", inside which the turn may be cut
    before, found, reasoning = passage.partition(opener)
    if not found:
        return passage, None
    return before, "" if label.startswith(reasoning) else reasoning.removeprefix(label)


def _split_by_header(passage: str, channel: Channel) -> tuple[str, str | None]:
    """The same, where a header says what a whole passage is."""
    header, found, body = passage.partition(channel.header_end)
    if found:
        is_reasoning = channel.opener.removesuffix(channel.header_end) in header
        return ("", body) if is_reasoning else (body, None)
    start = passage.strip()
    known_headers = (channel.opener, channel.answer_header)
    is_cut_header = start.startswith(_TOKEN_START) or any(known.startswith(start) for known in known_headers)
    return "" if is_cut_header else passage, None


def _without_tokens(text: str) -> str:
    return _CONTROL_TOKEN.sub("", text)
