"""Other vendors' chat messages and tools, in OpenAI's form."""

import json
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

from hf_icv.data import shapes
from hf_icv.data.columns import has_unread_meaning
from hf_icv.data.grid import Number, normalize

Message: TypeAlias = dict[str, Any]


class NotTurns(ValueError):
    """What a cell is instead, to follow its name in a sentence."""


def turn(role: str, content: str | None) -> Message:
    return {"role": role, "content": content}


def role_of(item: Any) -> str | None:
    """`None` if the item is no message."""
    if not isinstance(item, Mapping) or item.keys().isdisjoint((*shapes.CONTENT_KEYS, *shapes.CALL_KEYS)):
        return None
    role = normalize(item.get("role") or item.get("from")).strip(" .:")
    return shapes.ROLE_NAMES.get(role, role) or None


def converted(record: Mapping[str, Any]) -> Message:
    """Its identifiers, scores and notes are left out. Any other field is converted or refused."""
    role = role_of(record) or ""
    if role not in (*shapes.ROLES, "function call"):
        raise NotTurns(f"has a turn of {role[:40]!r}, which chat templates skip. Call it one of {shapes.ROLES}")
    message = turn(role, None)
    for name, value in record.items():
        if name in shapes.ROLE_KEYS or not (value or (name in ("content", "value") and value is not None)):
            continue
        if name in shapes.CALL_KEYS or (name in shapes.CONTENT_KEYS and role == "function call"):
            _add_calls(message, value)
        elif name in shapes.CONTENT_KEYS and role == "tool" and not isinstance(value, str | list):
            message["content"] = json.dumps(_with_numbers(value), ensure_ascii=False)
        elif name in shapes.CONTENT_KEYS:
            for part in value if isinstance(value, list) else [value]:
                _add_part(message, part)
        elif name in (*shapes.THOUGHTS, "name", "tool_call_id"):
            _add_text(message, "reasoning_content" if name in shapes.THOUGHTS else name, value)
        elif name in shapes.TOOLS:
            message["tools"] = tools_in(value)
        elif has_unread_meaning(name, value):
            raise NotTurns(f"has a message with {name[:40]!r}, which cannot be read. Put it in the text, or remove it")
    if message["content"] is None and "tool_calls" not in message:
        raise NotTurns(f"has a turn of {role!r} with neither text nor a tool call. Fill it in, or remove it")
    return message


def tools_in(cell: Any) -> list[dict[str, Any]]:
    """Functions' schemas: wrapped as OpenAI's are, bare, or as Anthropic has them."""
    functions = [_with_numbers(_function(tool)) for tool in _listed(cell)]
    for function in functions:
        function.pop("type", None)
        if "input_schema" in function:
            function["parameters"] = function.pop("input_schema")
    return [{"type": "function", "function": function} for function in functions]


def _add_part(message: Message, part: Any) -> None:
    match part:
        case {"type": "thinking" | "reasoning"} | {"thought": True}:
            _add_text(message, "reasoning_content", part.get("thinking", part.get("text", part.get("value"))))
        case {"type": "tool_call"}:
            _add_calls(message, part.get("value", part))
        case {"text": str(text)} | {"type": "text", "value": text} | {"refusal": str(text)} | text:
            _add_text(message, "content", text)


def _add_text(message: Message, field: str, text: Any) -> None:
    if not isinstance(text, str):
        shown = reprlib.repr(text.get("type") or list(text) if isinstance(text, Mapping) else text)
        raise NotTurns(f"has a message with {shown} in place of text. Only text and OpenAI's tool calls can be read")
    message[field] = (message.get(field) or "") + str(text)


def _add_calls(message: Message, calls: Any) -> None:
    message["role"] = "assistant"
    for call in _listed(calls):
        function = _function(call)
        arguments = next(filter(None, map(function.get, ("arguments", "args", "input", "parameters"))), None) or {}
        named = {"type": "function", "function": {"name": function["name"], "arguments": _with_numbers(arguments)}}
        message.setdefault("tool_calls", []).append(({"id": str(call["id"])} if call.get("id") else {}) | named)


def _function(record: Mapping[str, Any]) -> Mapping[str, Any]:
    function = record.get("function") or record
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise NotTurns(f"has the tool {reprlib.repr(record)}. Only functions with a 'name' can be read")
    return function


def _listed(value: Any) -> list[Mapping[str, Any]]:
    """A record or a list of them, either of which may be stored as JSON."""
    with suppress(ValueError, RecursionError):
        value = json.loads(value) if isinstance(value, str) else value
    if isinstance(value, list):
        return [record for item in value for record in _listed(item)]
    if not isinstance(value, Mapping):
        raise NotTurns(f"has {reprlib.repr(value)} in place of a tool or its call. Write it as a JSON object")
    return [value]


def _with_numbers(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_numbers(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    return json.loads(value) if isinstance(value, Number) else value
