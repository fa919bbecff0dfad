"""Other vendors' chat messages and tools, in OpenAI's form."""

import ast
import json
import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby, takewhile
from operator import eq, itemgetter
from typing import Any, TypeAlias

from hf_icv.data import shapes
from hf_icv.data.grid import Number, normalize
from hf_icv.data.table import has_unread_meaning
from hf_icv.data.text import MAX_FIELD_CHARACTERS

Message: TypeAlias = dict[str, Any]
Turns: TypeAlias = list[Message]

_SPEAKER = re.compile(r"^(?:### ?)?(system|human|user|assistant): ?", re.IGNORECASE | re.MULTILINE)
# Outside its strings, NumPy prints a list with no commas, and one within another as array(..., dtype=object).
_NUMPY = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|array(?=\()|,\s*dtype=object|((?<=[})])\s+(?=[{a]))"""
)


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


def unprinted(cell: Any, *, is_chat: bool = False) -> Any:
    """The messages that JSON, pandas or NumPy wrote into a text cell. Other text stays, unless the column `is_chat`."""
    if not (isinstance(cell, str) and re.match(r"\[\s*([{[(]|array)|\{", cell) and len(cell) <= MAX_FIELD_CHARACTERS):
        return cell
    for parse in (json.loads, ast.literal_eval, _parse_numpy):
        with suppress(ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
            parsed = parse(cell)
            return parsed if is_chat or any(role_of(each) in shapes.ROLES for each in _messages_in(parsed)) else cell
    if re.match(r"""\[\s*\{\s*["'](role|from|content)["']""", cell):
        raise NotTurns("begins as a list of messages, but is broken or cut short. Export it again, as JSON")
    return cell


def turns_in(cell: Any) -> Turns | None:
    """From a message, a list of messages or of [question, reply], or a record with "messages". Else `None`."""
    if not (messages := _messages_in(cell)):
        return [] if cell == [] else None
    around = cell if isinstance(cell, Mapping) else {}
    turns = [converted(turn("system", around[key])) for key in shapes.SYSTEM if around.get(key)]
    for message in map(unprinted, messages):
        if isinstance(message, list | tuple) and len(message) == 2 and all(isinstance(text, str) for text in message):
            turns += [turn("user", str(message[0])), turn("assistant", str(message[1]))]
        elif role_of(message):
            turns.append(converted(message))
        else:
            raise NotTurns("is a list, but not of chat messages with 'role' and 'content', or 'from' and 'value'")
    if tools := around.get("tools"):
        turns[0]["tools"] = tools_in(tools)
    return turns


def transcribed(text: str) -> Turns | None:
    """From "Human: ... Assistant: ...". A speaker who is named twice in a row goes on with one turn."""
    before, *parts = _SPEAKER.split(text)
    roles = (shapes.ROLE_NAMES.get(speaker, speaker) for speaker in map(str.lower, parts[::2]))
    said = groupby(zip(roles, parts[1::2], strict=True), itemgetter(0))
    turns = [turn(role, "\n\n".join(words.strip() for _, words in run)) for role, run in said]
    return None if before.strip() or len(turns) < 2 or turns[-1]["role"] != "assistant" else turns


def fork_transcripts(first: str, second: str) -> list[Turns] | None:
    """Both as chats, if they begin alike and part in the assistant's turn."""
    speakers = list(_SPEAKER.finditer(first[: sum(1 for _ in takewhile(bool, map(eq, first, second)))]))
    start = speakers[-1].end() if speakers else 0
    if (turns := transcribed(first[:start])) is None:
        return None
    chats = []
    for rest in (first[start:], second[start:]):
        reply, *later = re.split(r"(?im)^(?:### ?)?(?:human|user):", turns[-1]["content"] + rest, maxsplit=1)
        chats.append([*turns[:-1], turn("assistant", reply.strip()), *(turn("user", text) for text in later)])
    return chats


def _messages_in(cell: Any) -> list[Any]:
    messages = [cell] if role_of(cell) else cell.get("messages") if isinstance(cell, Mapping) else cell
    return messages if isinstance(messages, list) else []


def _parse_numpy(text: str) -> Any:
    return ast.literal_eval(_NUMPY.sub(lambda found: found[1] or ", " * bool(found[2]), text))
