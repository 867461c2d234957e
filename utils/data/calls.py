"""Tool calls in a model's own form: reading them from its ids, and writing their results as ids."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tercet.utils.data.chat import ChatEncoder
from tercet.utils.data.conversation import Conversation, UnusableError
from tercet.utils.errors import UserError
from tercet.utils.tokens.templates import END_THINK, REASONING_KEYS, Message, turn

Reader = Callable[[list[int], list[int]], tuple[Message, list[Any]]]
"""From a turn's ids and those before it, to what it says and its calls. A call that cannot be read is None."""

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_LINE = re.compile(r'^[ \t]*(\{\s*"name".*"arguments".*)$', re.MULTILINE)  # Tercet's own form
UNREADABLE = "unreadable"  # stands for the name in such a call


class CallForm:
    def __init__(self, encoder: ChatEncoder, schemas: Sequence[dict[str, Any]]) -> None:
        """Takes the first reader that gets back a call as the template writes it."""
        self.encoder, self.schemas = encoder, list(schemas)
        self.contract = contract = encoder.contract
        readers: list[Reader] = [self._by_pattern(_TAGGED), self._by_pattern(_LINE)]
        if getattr(contract.tokenizer, "response_template", None):
            readers.insert(0, self._by_response_template)
        example = {"name": schemas[0]["function"]["name"], "arguments": {"some_text": "a b"}}
        try:
            (sample,) = self.encoder.encode(self._asking(Conversation()), [[_calling([example])]]).samples
        except UnusableError as error:
            raise UserError(f"Tools cannot be used: a call is {error}.") from error
        written = sample.answer.tolist(), sample.prompt.tolist()
        if not (fitting := [reader for reader in readers if reader(*written)[1] == [example]]):
            raise UserError(
                f"This chat template writes a call as {contract.tokenizer.decode(written[0])!r}, which Tercet cannot "
                "read. Give the tokenizer a response_template, or pass a --chat_template with JSON in <tool_call> tags."
            )
        self._reader = fitting[0]

    def read(self, ids: list[int], before: list[int]) -> tuple[Message, list[dict[str, Any] | None]]:
        """A turn as a message, and its calls, each with a name and arguments."""
        said, calls = self._reader(ids, before)
        if not calls:
            return turn("assistant", self.contract.decode(ids)), []
        return _calling([call or {"name": UNREADABLE, "arguments": {}} for call in calls]) | said, calls

    def results(self, asked: Conversation, calling: Message, results: Sequence[Message]) -> list[int]:
        """From the token that closes a turn of calls to the start of the next turn.

        Templates rewrite earlier turns, so this is cut from a short conversation that has the same calls.
        """
        opening = self._asking(asked)
        silent = _calling([call["function"] for call in calling["tool_calls"]])
        whole = replace(opening, prompt=[*opening.prompt, silent, *results])
        before, after = (self.encoder.encode(it).samples[0].ids for it in (opening, whole))
        earlier, stops = (np.flatnonzero(np.isin(ids, self.contract.stop_ids)) for ids in (before, after))
        if len(stops) <= len(earlier):
            raise UnusableError("refused by the chat template (it does not close a call)")
        return after[stops[len(earlier)] :].tolist()

    def _asking(self, like: Conversation) -> Conversation:
        return Conversation([turn("user", "a")], tools=self.schemas, template_kwargs=like.template_kwargs)

    def _by_response_template(self, ids: list[int], before: list[int]) -> tuple[Message, list[Any]]:
        try:
            message = self.contract.tokenizer.parse_response(ids, prefix=before, tools=self.schemas)
        except (ValueError, TypeError, RecursionError):
            return turn("assistant", self.contract.decode(ids)), [None]
        said = turn("assistant", message.get("content") or "")
        if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
            said["reasoning_content"] = reasoning
        return said, [_valid(it.get("function")) for it in message.get("tool_calls") or ()]

    def _by_pattern(self, pattern: re.Pattern[str]) -> Reader:
        def read(ids: list[int], _before: list[int]) -> tuple[Message, list[Any]]:
            whole = self.contract.tokenizer.decode(ids[:-1] if ids[-1] in self.contract.stop_ids else ids)
            thought, closer, text = whole.rpartition(END_THINK)  # a call that is only considered is none
            said = turn("assistant", (thought + closer + pattern.sub("", text)).strip())
            return said, list(map(_from_json, pattern.findall(text)))

        return read


def _calling(calls: Sequence[dict[str, Any]]) -> Message:
    return turn("assistant", "") | {"tool_calls": [{"type": "function", "function": call} for call in calls]}


def _from_json(text: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        return _valid(json.loads(text))
    return None


def _valid(call: Any) -> dict[str, Any] | None:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        return None
    call = {"name": call["name"], "arguments": call.get("arguments", {})}
    with suppress(ValueError):  # which half of a surrogate pair raises, or NaN
        json.dumps(call, ensure_ascii=False, allow_nan=False).encode()
        return call if isinstance(call["arguments"], dict) else None
    return None
