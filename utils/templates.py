"""Chat templates: the built-in ones, and what can be learnt about any template by rendering examples."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from tercet.utils.errors import UserError, first_line

Message = dict[str, Any]

# Some templates print today's date, which would change the data from one day of a run to the next.
_PINNED_DATE = date(2025, 1, 1)

_CHAT = """
{%- for message in messages %}
    {%- set role, content = message['role'], message['content'] %}
    {{- '' if loop.first else '\\n\\n' }}
    {{- 'Assistant:' if role == 'assistant' else 'System:' if role == 'system' else 'Human:' }}
    {{- ('' if content[:1] in ' \\n' else ' ') + content + (end_token if role == 'assistant' else '') }}
{%- endfor %}
{{- '\\n\\nAssistant:' if add_generation_prompt else '' }}"""

_TEXT = """
{%- for message in messages %}
    {{- message['content'] + (end_token if message['role'] == 'assistant' else '') }}
{%- endfor %}"""

_APPEND_END = """
{%- set ended = namespace(messages=[]) %}
{%- for message in messages %}
    {%- set extra = {'content': message['content'] + end_token} if message['role'] == 'assistant' else {} %}
    {%- set ended.messages = ended.messages + [dict(message, **extra)] %}
{%- endfor %}
{%- set messages = ended.messages %}"""


def built_in(chat: bool, start: str, end_token: str) -> str:
    """The Human/Assistant template, or the one that only joins text."""
    return _set_end(end_token) + "\n{{- " + _literal(start) + " }}" + (_CHAT if chat else _TEXT)


def with_end_token(template: str, end_token: str) -> str:
    """A template that has no end-of-turn token of its own, made to write ours after each answer."""
    return _set_end(end_token) + _APPEND_END + "\n" + template


def _set_end(end_token: str) -> str:
    return "{%- set end_token = " + _literal(end_token) + " %}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


class RefusedError(Exception):
    """The template cannot render a conversation."""


@dataclass(frozen=True)
class Template:
    tokenizer: Any
    source: str

    def render(self, messages: Sequence[Message], tools: Sequence[Any] = (), prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tools=list(tools) or None,
                chat_template=self.source,
                add_generation_prompt=prompt,
                tokenize=False,
                strftime_now=_PINNED_DATE.strftime,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise RefusedError(first_line(error)) from error

    def end_of_turn(self) -> str | None:
        """The added token with which the template closes every answer, if there is one."""
        exchange = [turn("user", "QUESTION"), turn("assistant", "ANSWER")]
        try:
            text = self.render(exchange * 2)
        except RefusedError as error:
            raise UserError(f"The chat template fails on a plain conversation: {error}") from error
        if text.count("QUESTION") != 2 or text.count("ANSWER") != 2:
            raise UserError("The chat template leaves out messages. Pass one that prints them with --chat_template.")
        tokens = sorted(self._added_tokens, key=len, reverse=True)
        ends = [
            next((token for token in tokens if rest.lstrip().startswith(token)), None)
            for rest in text.split("ANSWER")[1:]
        ]
        return ends[0] if ends[0] == ends[1] else None

    @cached_property
    def markers(self) -> set[str]:
        """The added tokens that delimit turns, whether or not the tokenizer calls them special."""
        opening = [turn("system", "a")] if self.shows_system else []
        text = self.render([*opening, turn("user", "a"), turn("assistant", "a"), turn("user", "a")])
        return {token for token in self._added_tokens if token in text and not re.fullmatch(r"[\w\s]+", token)}

    @cached_property
    def shows_system(self) -> bool:
        return self._shows(["RULES"], [turn("system", "RULES"), turn("user", "a")])

    @cached_property
    def shows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}, "required": []}
        tool = {"type": "function", "function": {"name": "OFFERED", "description": "a", "parameters": parameters}}
        call = {"id": "a" * 9, "type": "function", "function": {"name": "CALLED", "arguments": {}}}
        messages = [
            turn("user", "a"),
            turn("assistant", "") | {"tool_calls": [call]},
            turn("tool", "RESULT") | {"tool_call_id": call["id"]},
        ]
        return self._shows(["OFFERED", "CALLED", "RESULT"], messages, [tool])

    @property
    def _added_tokens(self) -> list[str]:
        return [token for token in self.tokenizer.get_added_vocab() if token.strip()]

    def _shows(self, words: list[str], messages: list[Message], tools: Sequence[Any] = ()) -> bool:
        try:
            text = self.render(messages, tools)
        except RefusedError:
            return False
        return all(word in text for word in words)
