"""Find chat turns in a cell, in the forms in which data sets store and print them."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby, takewhile
from operator import eq, itemgetter
from typing import Any, TypeAlias

from hf_icv.data import shapes
from hf_icv.data.messages import Message, NotTurns, converted, role_of, tools_in, turn
from hf_icv.data.text import MAX_FIELD_CHARACTERS

Turns: TypeAlias = list[Message]

_SPEAKER = re.compile(r"^(?:### ?)?(system|human|user|assistant): ?", re.IGNORECASE | re.MULTILINE)
# Outside its strings, NumPy prints a list with no commas, and one within another as array(..., dtype=object).
_NUMPY = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|array(?=\()|,\s*dtype=object|((?<=[})])\s+(?=[{a]))"""
)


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
