"""`Markup`: how a model marks its thought, its answer and its tool calls, as a response template of transformers."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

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
_WHOLE_CALL = {"content": "json", "transform": {"type": "function", "function": "{content}"}}
# Each form goes with a sign of it in the chat template, and the first that is found counts.
_FORMS_OF_CALLS: dict[str, dict[str, Any]] = {
    "<arg_key>": {  # GLM
        "open_pattern": r"<tool_call>\s*(?P<name>[\w.-]+)(?=[\s<])",
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"},
        "transform": _CALL,
    },
    "<function=": {},  # known only in ChatML, as Qwen3.5's
    "<tool_call>": {"open": "<tool_call>", "close": "</tool_call>", **_WHOLE_CALL},
    "[ARGS]": {  # Mistral
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        "content": "json",
        "transform": _CALL,
    },
    "[TOOL_CALLS]": {  # older Mistral, with all its calls in one list
        "open": "[TOOL_CALLS]",
        "content": "json",
        "transform_each": True,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
    },
    '{"name": function name, "parameters"': {  # Llama 3, whose whole reply is the call
        "open_pattern": r'^\s*(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[\w.-]+",\s*"parameters")',
        **_WHOLE_CALL,
    },
}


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

    def parser(self, tokenizer: Tokenizer, prompt: Sequence[int], tools: list[Any] | None) -> Any:
        """For the reply to this prompt. With no `tools`, what looks like a call is text."""
        fields = {name: field for name, field in self.template["fields"].items() if tools or name != CALLS}
        opening = str(tokenizer.decode(list(prompt[-_OPENING_TOKENS:])))
        return tokenizer.get_response_parser(
            {**self.template, "fields": fields}, prefix=opening, tools=tools and list(map(_with_types, tools))
        )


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
    if form := next((form for sign, form in _FORMS_OF_CALLS.items() if sign in chat), None):
        fields[CALLS] = form | {"repeats": True}
    # Of the prompt, only a thought that is opened at its very end belongs to the reply.
    opened = "|".join(map(re.escape, TAGS))
    return (
        {"start_anchor_pattern": rf"^.*?(?=(?:{opened})\s*\Z|\Z)", "fields": fields | {CONTENT: {}}} if fields else None
    )


def _with_types(tool: Mapping[str, Any]) -> dict[str, Any]:
    """transformers casts an argument by its type, and does not follow the references that pydantic writes."""
    schema = tool["function"]["parameters"]
    with suppress(AttributeError, TypeError):  # it is no schema, and nothing is cast
        defined = {f"#/$defs/{name}": each for name, each in schema.get("$defs", {}).items()}
        schema = {
            "properties": {name: defined.get(each.get("$ref"), each) for name, each in schema.get("properties").items()}
        }
    return {"function": {"name": tool["function"]["name"], "parameters": schema}}
