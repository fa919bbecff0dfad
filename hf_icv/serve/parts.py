"""Tell a reply's thought, its answer and its tool calls apart, as its text comes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hf_icv.serve.marks import CALLS, CONTENT, THOUGHT


class Part(NamedTuple):
    field: str
    text: str
    """For a call, its arguments."""
    name: str = ""
    """Of the function that is called."""


class Splitter:
    """Turns one reply's text into `Part`s. With no `Markup.parser`, it is all content."""

    def __init__(self, parser: Any = None) -> None:
        self._parser = parser
        self._unread, self._gap, self._field, self._called = "", "", CONTENT, False

    def feed(self, text: str, *, last: bool) -> Iterator[Part]:
        if self._parser is None:
            yield Part(CONTENT, text)
            return
        self._unread += text
        try:
            events = self._parser.feed(text) + (self._parser.finalize()[1] if last else [])
            yield from self._parts(events)
            if last and self._field == CONTENT and not self._called:
                yield Part(CONTENT, self._gap)
        except (ValueError, TypeError, KeyError):  # a call that is cut off or malformed, which the client gets as text
            self._parser = None
            yield Part(CONTENT, self._gap * (self._field == CONTENT) + self._unread)

    def _parts(self, events: Sequence[Mapping[str, Any]]) -> Iterator[Part]:
        for event in events:
            if (field := event["field"]) == CALLS and event["type"] == "region_close":
                calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                yield from [_as_call(call["function"]) for call in calls]
                self._unread, self._called = "", True
            elif event["type"] == "region_close" and field != CONTENT:
                self._field = ""
            elif event["type"] == "region_chunk" and field in (CONTENT, THOUGHT, "thinking"):
                self._unread = self._unread.partition(event["text"])[2]
                yield from self._trimmed(CONTENT if field == CONTENT else THOUGHT, event["text"])

    def _trimmed(self, field: str, text: str) -> Iterator[Part]:
        """Without the space around a thought or around the last call. Space at the end waits to see what follows."""
        text = self._gap + text if field == self._field else text.lstrip()
        if shown := text.rstrip():
            self._field = field
            yield Part(field, shown)
        self._gap = text[len(shown) :]


class ForcedCall(Splitter):
    """For a reply that a schema holds to one call."""

    def feed(self, text: str, *, last: bool) -> Iterator[Part]:
        self._unread += text
        if last:
            try:
                yield _as_call(json.loads(self._unread))
            except ValueError:  # it was cut off
                yield Part(CONTENT, self._unread)


def _as_call(function: Mapping[str, Any]) -> Part:
    if not isinstance(name := function["name"], str):
        raise TypeError("A call names no function.")
    arguments = function.get("arguments") or function.get("parameters") or {}
    return Part(CALLS, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False), name)
