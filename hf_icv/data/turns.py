"""Find chat turns in a cell, in the forms in which data sets store and print them."""

import ast
import json
import re
import reprlib
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from operator import eq
from typing import Any, TypeAlias

from hf_icv.data import shapes
from hf_icv.data.text import MAX_FIELD_CHARACTERS

Turns: TypeAlias = list[dict[str, str]]

_SPEAKER = re.compile(r"^(?:### ?)?(system|human|user|assistant): ?", re.IGNORECASE | re.MULTILINE)
# Outside its strings, NumPy prints a list with no commas, and one within another as array(..., dtype=object).
_NUMPY = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|array(?=\()|,\s*dtype=object|((?<=[})])\s+(?=[{a]))"""
)


class NotTurns(ValueError):
    """What a cell is instead, to follow its name in a sentence."""


def turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def unprinted(cell: Any, *, exchanges: bool = False) -> Any:
    """The messages that JSON, pandas or NumPy wrote into a text cell. Any other text stays as it is."""
    if not (isinstance(cell, str) and re.match(r"\[\s*([{[(]|array)|\{", cell) and len(cell) <= MAX_FIELD_CHARACTERS):
        return cell
    for parse in (json.loads, ast.literal_eval, _parse_numpy):
        with suppress(ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError):
            parsed = parse(cell)
            first = _messages_in(parsed)[0]
            is_chat = _is_message(first) and _role(first) in ("system", "developer", "user", "assistant")
            return parsed if is_chat or (exchanges and _is_exchange(first)) else cell
    return cell


def turns_in(cell: Any) -> Turns | None:
    """From a message, a list of messages or of [question, reply], or a record with "messages". Else `None`."""
    if (messages := _messages_in(cell)) is None:
        return None
    system = _first(cell, shapes.SYSTEM) if isinstance(cell, Mapping) else None
    turns = [turn("system", _text(system))] if system else []
    for message in messages:
        if _is_exchange(message):
            turns += [turn("user", message[0]), turn("assistant", message[1])]
        elif _is_message(message):
            turns.append(turn(_role(message), _text(_first(message, shapes.CONTENT_KEYS))))
        else:
            raise NotTurns(
                "is a list, but not of chat messages with a 'role' and a 'content', or a 'from' and a 'value'"
            )
    return turns


def transcribed(text: str) -> Turns | None:
    """From "Human: ... Assistant: ...". A speaker who is named twice in a row goes on with one turn."""
    before, *parts = _SPEAKER.split(text)
    said: list[tuple[str, list[str]]] = []
    for speaker, words in zip(parts[::2], parts[1::2], strict=True):
        role = shapes.ROLES.get(speaker.lower(), speaker.lower())
        if not said or said[-1][0] != role:
            said.append((role, []))
        said[-1][1].append(words.strip())
    if before.strip() or len(said) < 2 or said[-1][0] != "assistant":
        return None
    return [turn(role, "\n\n".join(words)) for role, words in said]


def fork_transcripts(first: str, second: str) -> tuple[Turns, str, str] | None:
    """The turns that two transcripts share, and the rest of each, if they part in the assistant's turn."""
    speakers = list(_SPEAKER.finditer(first[: sum(1 for _ in takewhile(bool, map(eq, first, second)))]))
    start = speakers[-1].end() if speakers else 0
    if (turns := transcribed(first[:start])) is None:
        return None
    said = turns[-1]["content"]
    return turns[:-1], (said + first[start:]).strip(), (said + second[start:]).strip()


def has_speaker(text: str) -> bool:
    return _SPEAKER.search(text) is not None


def _messages_in(cell: Any) -> Any:
    messages = [cell] if _is_message(cell) else cell.get("messages") if isinstance(cell, Mapping) else cell
    return messages if isinstance(messages, list) else None


def _first(record: Mapping[str, Any], keys: tuple[str, ...]) -> Any:
    """Parquet gives every record the keys of all the others, with `None`."""
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _is_message(item: Any) -> bool:
    return (
        isinstance(item, Mapping)
        and isinstance(_first(item, shapes.ROLE_KEYS), str)
        and not item.keys().isdisjoint(shapes.CONTENT_KEYS)
    )


def _role(message: Mapping[str, Any]) -> str:
    role = unicodedata.normalize("NFKC", _first(message, shapes.ROLE_KEYS)).strip(" .:").lower()
    return shapes.ROLES.get(role, role)


def _is_exchange(item: Any) -> bool:
    return isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(text, str) for text in item)


def _text(content: Any) -> str:
    """A message's content, which may come in parts."""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(text := part.get("text") if isinstance(part, Mapping) else part, str):
            shown = part.get("type", part) if isinstance(part, Mapping) else part
            raise NotTurns(f"has a message with {reprlib.repr(shown)} in place of text. Only text can be fitted on")
        texts.append(text)
    return "".join(texts)


def _parse_numpy(text: str) -> Any:
    return ast.literal_eval(_NUMPY.sub(lambda found: found[1] or ", " * bool(found[2]), text))
