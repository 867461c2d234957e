"""The one record that every layout becomes, and the readers of its fields."""

import json
import math
import re
from dataclasses import dataclass, field
from typing import Any

from tercet.utils.templates import Message, turn

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai"),
    "tool": ("tool", "observation", "function", "function_response", "ipython"),
    "call": ("function_call", "tool_call"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}


class FieldError(Exception):
    """A field holds something that cannot be read without guessing."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"field {name!r}: {problem}")


class UnusableError(Exception):
    """A row is well formed, but gives a stage nothing to train on. The message is the reason."""


class Spelt(float):
    """A JSON number that remembers how it was written, in case it stands where text belongs."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


@dataclass
class Conversation:
    prompt: list[Message] = field(default_factory=list)
    answers: list[list[Message]] = field(default_factory=list)  # continuations of the prompt, best first
    ranks: list[float] = field(default_factory=list)  # one per answer if there are several; equal ranks are ties
    tools: list[Any] = field(default_factory=list)
    listed: bool = False  # the file gave the prompt as messages, not as a string
    plain: bool = False  # the row is only a text

    @property
    def topic(self) -> str:
        """The first thing that the user says. Rows that share it stay on one side of every split."""
        return " ".join(next((message["content"] for message in self.prompt if message["role"] == "user"), "").split())


def tidy_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().casefold())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or value == {} or (isinstance(value, float) and math.isnan(value))


def tidy(record: dict[Any, Any]) -> dict[str, Any]:
    """A record under tidy names. Blank fields stay, as None, since their names still show the layout."""
    fields: dict[str, Any] = {}
    for name, value in record.items():
        key = tidy_name(name)
        if is_blank(value):
            fields.setdefault(key, None)
        elif fields.get(key) is not None:
            raise FieldError(name, "two fields have this name, apart from case or spaces. Rename one.")
        else:
            fields[key] = value
    return fields


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if is_blank(value):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, dict | list | bytes):
        kind = {dict: "an object", list: "a list", bytes: "bytes"}[type(value)]
        raise FieldError(name, f"expected text, found {kind}. Save it as a string, or pick a column with --columns.")
    return getattr(value, "spelling", str(value))


def as_list(value: Any, name: str) -> list[Any]:
    """A list, also where a table holds it as JSON text."""
    value = _decoded(value, name) if isinstance(value, str) else value
    if not isinstance(value, list | None):
        raise FieldError(name, "expected a list.")
    return value or []


def holds_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool({"role", "from"} & set(map(tidy_name, first)))


def as_messages(value: Any, name: str) -> list[Message]:
    items = [value] if isinstance(value, dict) else as_list(value, name)
    return [_message(item, f"{name}[{index}]") for index, item in enumerate(items)]


def as_transcript(value: Any) -> list[Message] | None:
    """The turns of a "Human: ... Assistant: ..." transcript, or None for any other value."""
    if not isinstance(value, str) or not re.match(r"\s*Human:", value):
        return None
    value = value.replace("\r\n", "\n")
    gap = "\n\n" if "\n\nAssistant:" in value else r"\s"
    parts = re.split(f"{gap}(Human|Assistant):", "\n\n" + value.lstrip())[1:]
    turns = [turn(_ROLE_OF[who.lower()], text.strip()) for who, text in zip(parts[::2], parts[1::2], strict=True)]
    return turns if len(turns) > 1 else None


def as_tools(value: Any) -> list[Any]:
    tools = as_list(value, "tools")
    if not all(isinstance(tool, dict) for tool in tools):
        raise FieldError("tools", "expected a list of objects.")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _message(item: Any, name: str) -> Message:
    if not holds_messages(item) or not isinstance(item, dict):
        raise FieldError(name, 'expected a message, such as {"role": "user", "content": "..."}.')
    fields = tidy(item)
    speaker = fields.get("role") or fields.get("from")
    role = _ROLE_OF.get(tidy_name(speaker))
    if role is None:
        raise FieldError(name, f"unknown role {speaker!r}. Use system, user, assistant or tool.")
    key = next((key for key in ("content", "value", "text") if fields.get(key) is not None), "content")
    content = _content(fields.get(key), f"{name}.{key}")
    calls = as_list(fields.get("tool_calls"), f"{name}.tool_calls")
    if role == "call":
        called = _decoded(content, name)
        role, content, calls = "assistant", "", called if isinstance(called, list) else [called]
    elif fields.get("function_call"):
        calls = [fields["function_call"]]
    message = turn(role, content)
    if calls:
        message["tool_calls"] = [_call(call, f"{name}.tool_calls") for call in calls]
    extras = ("name", "tool_call_id", "reasoning_content", "weight")
    return message | {extra: fields[extra] for extra in extras if fields.get(extra) is not None}


def _content(value: Any, name: str) -> str:
    if not isinstance(value, list):
        return as_text(value, name)
    texts = []
    for part in value:
        fields = tidy(part) if isinstance(part, dict) else {"text": part}
        if tidy_name(fields.get("type") or "text") not in ("text", "input_text", "output_text"):
            raise UnusableError("content that is not text")
        texts.append(as_text(fields.get("value") if fields.get("text") is None else fields["text"], name))
    return "".join(texts)


def _call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise FieldError(name, "a tool call needs a name and arguments.")
    arguments = function.get("arguments") or {}
    arguments = _decoded(arguments, name) if isinstance(arguments, str) else arguments
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _decoded(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise FieldError(name, f"expected JSON, found {text[:40]!r}.") from error
