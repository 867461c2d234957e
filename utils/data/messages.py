"""Messages and tools as OpenAI's two APIs, ShareGPT, Anthropic, Gemini and Bedrock write them, read into one form."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from tercet.utils.data.cells import as_list, as_number, as_text, decoded, tidy, tidy_name
from tercet.utils.data.conversation import FieldError, UnusableError
from tercet.utils.data.tool_turns import joined_turns, with_results_in_order
from tercet.utils.tokens.templates import REASONING_KEYS, Message, turn

NOT_TEXT = "content that is not text"

_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
    "call": ("function_call", "tool_call"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_CONTENT_KEYS = ("content", "value", "text", "parts")
_TEXT_PARTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "loss_mask", "train", "training", "trainable", "label")
_ITEM_TYPE = re.compile(r"reasoning|\w+_call(_output)?")  # of the Responses API's items that have no role


def role_of(speaker: Any) -> str | None:
    return _ROLE_OF.get(tidy_name(str(speaker)))


def holds_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and (_has_speaker(first) or bool(_ITEM_TYPE.fullmatch(str(first.get("type")))))


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])


def ends_in_answer(value: Any) -> bool:
    try:
        messages = as_transcript(value) or as_messages(value, "")
    except (FieldError, UnusableError):  # which are reported when the row is read
        return False
    return bool(messages) and messages[-1]["role"] == "assistant"


def holds_tools(value: Any) -> bool:
    """Whether a value describes one or more functions, each with a name and parameters."""
    try:
        value = decoded(value, "") if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    except FieldError:
        return False
    first = value[0] if isinstance(value, list) and value else value
    function = first.get("function", first) if isinstance(first, dict) else None
    return isinstance(function, dict) and "name" in function and not {"parameters", "input_schema"}.isdisjoint(function)


def is_message(value: Any) -> bool:
    """Stricter than `holds_messages`, for where a row or a text may stand as well."""
    fields = {tidy_name(name): it for name, it in value.items()} if isinstance(value, dict) else {}
    speaker = fields.get("role") or fields.get("from")
    has_content = not fields.keys().isdisjoint((*_CONTENT_KEYS, "tool_calls"))
    return isinstance(speaker, str) and tidy_name(speaker) in _ROLE_OF and has_content


def as_messages(value: Any, name: str) -> list[Message]:
    items = [value] if isinstance(value, dict) else as_list(value, name)
    messages = [message for index, item in enumerate(items) for message in _messages(item, f"{name}[{index}]")]
    return with_results_in_order(joined_turns(messages))


def as_content(value: Any, name: str) -> str:
    """A text, its parts, or a message that holds them."""
    if isinstance(value, dict) and not tidy(value).keys().isdisjoint(_CONTENT_KEYS):
        value = _first(tidy(value), _CONTENT_KEYS)
    return "".join(_Parts.of(value, name).texts)


def as_transcript(value: Any) -> list[Message] | None:
    """The turns of a "Human: ... Assistant: ..." transcript, or None for any other value."""
    if not isinstance(value, str) or not re.match(r"\s*Human:", value):
        return None
    value = value.replace("\r\n", "\n")
    gap = "\n\n" if "\n\nAssistant:" in value else r"\s"
    parts = re.split(f"{gap}(Human|Assistant):", "\n\n" + value.lstrip())[1:]
    turns = [turn(_ROLE_OF[who.lower()], text.strip()) for who, text in zip(parts[::2], parts[1::2], strict=True)]
    return turns if len(turns) > 1 else None


def as_tools(value: Any, name: str) -> list[Any]:
    tools, value = [], decoded(value, name)
    for tool in [value] if isinstance(value, dict) and holds_tools(value) else as_list(value, name):
        tool = decoded(tool, name)
        if not isinstance(tool, dict):
            raise FieldError(name, "expected a list of objects.")
        for each in tool.get("functionDeclarations") or tool.get("function_declarations") or [tool]:
            if not isinstance(each.get("function"), dict):
                renamed = {"parameters" if key == "input_schema" else key: it for key, it in each.items()}
                if tidy_name(str(renamed.get("type"))) == "function":  # the Responses API writes it beside the name
                    del renamed["type"]
                each = {"type": "function", "function": renamed}
            tools.append(each)
    return tools


@dataclass
class _Parts:
    """What a message's content holds."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)

    @classmethod
    def of(cls, content: Any, name: str) -> "_Parts":
        if not isinstance(content, list):
            return cls([as_text(content, name)])
        parts = cls()
        for part in content:
            parts._add(tidy(part) | {"text": part.get("text")} if isinstance(part, dict) else {"text": part}, name)
        return parts

    def _add(self, part: dict[str, Any], name: str) -> None:
        kind = tidy_name(part.get("type", ""))
        called = _first(part, ("functioncall", "function_call", "tooluse"))
        result = _first(part, ("functionresponse", "function_response", "toolresult"))
        if called or kind in ("tool_use", "tool_call", "function_call"):
            self.calls.append(called or decoded(part.get("value", part), name))
        elif result or kind == "tool_result":
            self.results.append(_result(tidy(result) if isinstance(result, dict) else part, name))
        elif kind in ("reasoning", "thinking") or part.get("thought") is True:
            self.thoughts += _Parts.of(_first(part, (*REASONING_KEYS, *_CONTENT_KEYS)), name).texts
        elif kind in _TEXT_PARTS or not (kind or part.keys() - {"text", "value"}):
            self.texts.append(as_text(_first(part, ("text", "value", "content", "refusal")), name))
        elif not kind and isinstance(part["text"], str):  # beside a signature or a cache mark
            self.texts.append(part["text"])
        else:
            raise UnusableError(NOT_TEXT)


def _messages(item: Any, name: str) -> list[Message]:
    """One, unless it carries tool results, which are messages of their own."""
    if not holds_messages(item) or not isinstance(item, dict):
        raise FieldError(name, 'expected a message, such as {"role": "user", "content": "..."}.')
    fields = tidy(item)
    if not _has_speaker(fields) and _ITEM_TYPE.fullmatch(str(fields.get("type"))):
        return _from_item(fields, name)
    speaker = fields.get("role") or fields.get("from")
    role = role_of(speaker)
    if role is None:
        raise FieldError(name, f"unknown role {speaker!r}. Use system, user, assistant or tool.")
    key = next((key for key in _CONTENT_KEYS if key in fields), "content")
    content = fields.get(key)
    if role in ("tool", "call") and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    parts = _Parts.of(content, f"{name}.{key}")
    text, calls = "".join(parts.texts), parts.calls + as_list(fields.get("tool_calls"), f"{name}.tool_calls")
    if "call_id" in fields:
        fields.setdefault("tool_call_id", fields["call_id"])
    if role == "call":
        called = decoded(text, name)
        if isinstance(called, dict) and "tool_call_id" in fields:
            called = {"id": fields.pop("tool_call_id")} | called
        role, text, calls = "assistant", "", called if isinstance(called, list) else [called]
    elif "function_call" in fields:
        calls = [decoded(fields["function_call"], name)]
    message = turn(role, text)
    if calls:
        message["tool_calls"] = [_call(call, f"{name}.tool_calls") for call in calls]
    message |= {extra: fields[extra] for extra in ("name", "tool_call_id") if extra in fields}
    if reasoning := "".join(parts.thoughts) or as_content(_first(fields, REASONING_KEYS), f"{name}.reasoning"):
        message["reasoning_content"] = reasoning
    if weights := [weight for key in _WEIGHT_KEYS if (weight := as_number(fields.get(key))) is not None]:
        message["weight"] = min(weights, key=abs)
    return parts.results + [message] * bool(text or calls or not parts.results)


def _has_speaker(item: dict[Any, Any]) -> bool:
    return not {"role", "from"}.isdisjoint(map(tidy_name, item))


def _from_item(fields: dict[str, Any], name: str) -> list[Message]:
    """In the Responses API, a call, a result and a piece of reasoning are each an item that has a type and no role."""
    kind = fields["type"]
    if kind in ("function_call", "tool_call"):
        return [turn("assistant", "") | {"tool_calls": [_call(fields, name)]}]
    if kind in ("function_call_output", "tool_call_output"):
        return [_result({"content": fields.get("output"), "id": fields.get("call_id")}, name)]
    if kind != "reasoning":
        raise UnusableError(f"a {kind}, which is no call of a function")
    reasoning = "\n\n".join(_Parts.of(_first(fields, ("content", "summary", "text")), name).texts)
    return [turn("assistant", "") | {"reasoning_content": reasoning}] if reasoning else []


def _call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise FieldError(name, "a tool call needs a name and arguments.")
    arguments = decoded(_first(function, ("arguments", "args", "input", "parameters")) or {}, name)
    identity = {"id": id_} if (id_ := _first(call, ("call_id", "id", "toolUseId"))) else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _result(fields: dict[str, Any], name: str) -> Message:
    content = _first(fields, ("response", "content"))
    text = json.dumps(content, ensure_ascii=False) if isinstance(content, dict) else as_content(content, name)
    extras = {"name": fields.get("name"), "tool_call_id": _first(fields, ("tool_use_id", "tooluseid", "id"))}
    return turn("tool", text) | {key: value for key, value in extras.items() if value}


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) is not None), None)
