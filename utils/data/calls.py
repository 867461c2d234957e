"""Tool calls in a model's own form: finding the syntax in which it writes them, and writing their results as ids."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tercet.utils.data.chat import ChatEncoder
from tercet.utils.data.conversation import Conversation, UnusableError
from tercet.utils.data.parsing import CallSyntax, SplitTurn, ToolCall, TurnParser, calling_message
from tercet.utils.errors import UserError
from tercet.utils.tokens.templates import REASONING_KEYS, Message, turn

_TAGGED = r"(?s:<tool_call>(.*?)(?:</tool_call>|\Z))"
_LINE = r'(?m:^[ \t]*(\{\s*"name".*"arguments".*)$)'  # Tercet's own form
_ALL_THE_REST = r"(?s:\S.*)"  # only a response template knows where its calls are, so any text may be one


class CallForm:
    def __init__(self, encoder: ChatEncoder, schemas: Sequence[dict[str, Any]]) -> None:
        """Its `parser` has the first syntax that gets back a call as the template writes it."""
        self.encoder, self.schemas = encoder, list(schemas)
        self.contract = contract = encoder.contract
        syntaxes = [_json_syntax(_TAGGED), _json_syntax(_LINE)]
        if getattr(contract.tokenizer, "response_template", None):
            syntaxes.insert(0, CallSyntax(_ALL_THE_REST, self._by_response_template))
        example = {"name": schemas[0]["function"]["name"], "arguments": {"some_text": "a b"}}
        try:
            (sample,) = self.encoder.encode(self._asking(Conversation()), [[calling_message([example])]]).samples
        except UnusableError as error:
            raise UserError(f"Tools cannot be used: a call is {error}.") from error
        written = sample.answer.tolist(), sample.prompt.tolist()
        parsers = (TurnParser(contract, syntax) for syntax in syntaxes)
        if not (fitting := [parser for parser in parsers if parser.parse(*written).calls == [example]]):
            raise UserError(
                f"This chat template writes a call as {contract.tokenizer.decode(written[0])!r}, which Tercet cannot "
                "read. Give the tokenizer a response_template, or pass a --chat_template with JSON in <tool_call> tags."
            )
        self.parser = fitting[0]

    def results(self, asked: Conversation, calling: Message, results: Sequence[Message]) -> list[int]:
        """From the token that closes a turn of calls to the start of the next turn.

        Templates rewrite earlier turns, so this is cut from a short conversation that has the same calls.
        """
        opening = self._asking(asked)
        silent = calling_message([call["function"] for call in calling["tool_calls"]])
        whole = replace(opening, prompt=[*opening.prompt, silent, *results])
        before, after = (self.encoder.encode(it).samples[0].ids for it in (opening, whole))
        earlier, stops = (np.flatnonzero(np.isin(ids, self.contract.stop_ids)) for ids in (before, after))
        if len(stops) <= len(earlier):
            raise UnusableError("refused by the chat template (it does not close a call)")
        return after[stops[len(earlier)] :].tolist()

    def _asking(self, like: Conversation) -> Conversation:
        return Conversation([turn("user", "a")], tools=self.schemas, template_kwargs=like.template_kwargs)

    def _by_response_template(self, split: SplitTurn) -> tuple[Message, list[ToolCall | None]]:
        try:
            message = self.contract.tokenizer.parse_response(split.ids, prefix=split.context, tools=self.schemas)
        except (ValueError, TypeError, RecursionError):
            return {}, [None]
        texts = {"content": message.get("content") or ""}
        if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
            texts["reasoning_content"] = reasoning
        return texts, [_valid(it.get("function")) for it in message.get("tool_calls") or ()]


def _json_syntax(span: str) -> CallSyntax:
    """For calls whose JSON is the one group of a regular expression."""
    pattern = re.compile(span)

    def read(split: SplitTurn) -> tuple[Message, list[ToolCall | None]]:
        content = (split.tagged_reasoning + pattern.sub("", split.rest)).strip()
        return {"content": content}, list(map(_from_json, pattern.findall(split.rest)))

    return CallSyntax(span, read)


def _from_json(text: str) -> ToolCall | None:
    with suppress(ValueError, RecursionError):
        return _valid(json.loads(text))
    return None


def _valid(call: Any) -> ToolCall | None:
    if not (isinstance(call, dict) and isinstance(call.get("name"), str)):
        return None
    call = {"name": call["name"], "arguments": call.get("arguments", {})}
    with suppress(ValueError):  # which half of a surrogate pair raises, or NaN
        json.dumps(call, ensure_ascii=False, allow_nan=False).encode()
        return call if isinstance(call["arguments"], dict) else None
    return None
