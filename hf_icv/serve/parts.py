"""Tell a reply's thought, its answer and its tool calls apart, with transformers' response parsing."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

from hf_icv.tokens.chat import template_variables
from hf_icv.tokens.prompts import TAGS
from hf_icv.tokens.tokenizing import Tokenizer

CONTENT, THOUGHT, CALLS = "content", "reasoning_content", "tool_calls"

_OPENING_TOKENS = 64  # the end of a prompt, in which the template begins the reply
_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_CHANNELS = {
    "start_anchor": "<|start|>assistant",
    "fields": {
        THOUGHT: {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        CONTENT: {"open": ["<|channel|>final<|message|>", "<|channel|>commentary<|message|>"], "close": "<|end|>"},
        CALLS: {
            # The model names the function before its channel or after it.
            "open_pattern": r"to=functions\.(?P<name>[\w.-]+)[^{]{0,60}?<\|message\|>",
            "repeats": True,
            "close": "<|call|>",
            "content": "json",
            "transform": _CALL,
        },
    },
}
_JSON_CALLS = {
    "open": "<tool_call>",
    "close": "</tool_call>",
    "repeats": True,
    "content": "json",
    "transform": {"type": "function", "function": "{content}"},
}


class Part(NamedTuple):
    field: str
    text: str
    """For a call, its arguments."""
    name: str = ""
    """Of the function that is called."""


@dataclass(frozen=True)
class Markup:
    """How a model marks the parts of its replies."""

    template: Mapping[str, Any]
    markers: frozenset[int]
    """The special tokens among its marks, which would be left out of plain text."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, model_type: str) -> Self | None:
        if (template := _known_template(tokenizer, model_type) or _template_by_tags(tokenizer)) is None:
            return None
        if (tag := (thought := template["fields"].get(THOUGHT, {})).get("open")) in tuple(TAGS):
            # Later in a reply, the tag is only spoken of.
            thought = {key: value for key, value in thought.items() if key != "open"} | {
                "open_pattern": rf"^\s*{re.escape(tag)}"
            }
            template = template | {"fields": template["fields"] | {THOUGHT: thought}}
        marks = json.dumps(template["fields"], ensure_ascii=False).replace("\\", "")
        return cls(
            template, frozenset(id for id, token in tokenizer.added_tokens_decoder.items() if token.content in marks)
        )

    def takes_tools(self, tokenizer: Tokenizer) -> bool:
        """Whether the model can be shown tools, its calls can be read, and it can be shown those again."""
        shows = "tools" in template_variables(tokenizer) and CALLS in str(tokenizer.chat_template)
        return shows and CALLS in self.template["fields"]


def _known_template(tokenizer: Tokenizer, model_type: str) -> Any:
    """The tokenizer's own, or the one that transformers' server keeps for this kind of model."""
    found = getattr(tokenizer, "response_template", None)
    with suppress(ImportError):
        from transformers.cli.serving.utils import get_response_template

        # The template says more than the kind: DeepSeek's models that are tuned from Qwen's have their own marks,
        # and Qwen3-Coder and Nemotron write calls as Qwen3.5 does.
        is_chatml = "<|im_start|>" in (chat := str(tokenizer.chat_template))
        kind: Any = SimpleNamespace(model_type="qwen3_5" if is_chatml and "<function=" in chat else model_type)
        kept = get_response_template(tokenizer, kind) or {}
        if is_chatml or "<|im_start|>" not in str(kept.get("start_anchor")):
            found = found or kept
    return found


def _template_by_tags(tokenizer: Tokenizer) -> Any:
    if "<|channel|>" in (chat := str(tokenizer.chat_template)):
        return _CHANNELS
    fields: dict[str, Any] = {}
    if tags := [tags for tags in TAGS.items() if any(tag in chat for tag in tags)]:
        fields[THOUGHT] = {"open": tags[0][0], "close": tags[0][1]}
    if "<tool_call>" in chat and not re.search("<function=|<arg_key>", chat):
        fields[CALLS] = _JSON_CALLS
    # Of the prompt, only a thought that is opened at its very end belongs to the reply.
    opened = "|".join(map(re.escape, TAGS))
    return (
        {"start_anchor_pattern": rf"^.*?(?=(?:{opened})\s*\Z|\Z)", "fields": fields | {CONTENT: {}}} if fields else None
    )


class Splitter:
    """Turns one reply's text into `Part`s as it comes."""

    def __init__(self, markup: Markup, tokenizer: Tokenizer, prompt: Sequence[int], tools: list[Any] | None) -> None:
        fields = {name: field for name, field in markup.template["fields"].items() if tools or name != CALLS}
        opening = str(tokenizer.decode(list(prompt[-_OPENING_TOKENS:])))
        self._parser: Any = tokenizer.get_response_parser(
            {**markup.template, "fields": fields}, prefix=opening, tools=tools and list(map(_with_types, tools))
        )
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
                yield from [as_call(call["function"]) for call in calls]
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


class ForcedCall:
    """The same, for a reply that a schema holds to one call."""

    def __init__(self) -> None:
        self._text = ""

    def feed(self, text: str, *, last: bool) -> Iterator[Part]:
        self._text += text
        if last:
            try:
                yield as_call(json.loads(self._text))
            except ValueError:  # it was cut off
                yield Part(CONTENT, self._text)


def _with_types(tool: Mapping[str, Any]) -> dict[str, Any]:
    """transformers casts an argument by its type, and does not follow the references that pydantic writes."""
    schema = tool["function"]["parameters"]
    with suppress(AttributeError, TypeError):  # it is no schema, and nothing is cast
        defined = {f"#/$defs/{name}": each for name, each in schema.get("$defs", {}).items()}
        schema = {
            "properties": {name: defined.get(each.get("$ref"), each) for name, each in schema.get("properties").items()}
        }
    return {"function": {"name": tool["function"]["name"], "parameters": schema}}


def as_call(function: Mapping[str, Any]) -> Part:
    if not isinstance(name := function["name"], str):
        raise TypeError("A call names no function.")
    arguments = function.get("arguments") or function.get("parameters") or {}
    return Part(CALLS, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False), name)
