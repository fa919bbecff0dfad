"""Tokenize texts, prompts and replies, and keep track of which tokens are the text's own."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from hf_icv.models.core import Tokenizer

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Prompt: TypeAlias = str | Messages

_PLACEHOLDER = "HFICVREPLYHERE"


class Encoded(NamedTuple):
    """Token ids. Those from `start` on are the text; those before it are its context."""

    ids: tuple[int, ...]
    start: int

    @property
    def context(self) -> tuple[int, ...]:
        return self.ids[: self.start]

    @property
    def own(self) -> tuple[int, ...]:
        return self.ids[self.start :]

    def after(self, context: tuple[int, ...]) -> "Encoded":
        """The same text in another context."""
        return Encoded(context + self.own, len(context))


class Reply(NamedTuple):
    """A text, and the marker that ends the turn after it. Outside a chat there is none."""

    text: Encoded
    end: tuple[int, ...] = ()

    @property
    def closed(self) -> Encoded:
        return Encoded(self.text.ids + self.end, self.text.start)


def has_chat_template(tokenizer: Tokenizer) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


def is_messages(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) > 0
        and all(isinstance(turn, Mapping) and "role" in turn and "content" in turn for turn in value)
    )


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt, *, chat: bool = True) -> tuple[int, ...]:
    """The ids that a model continues: under the chat template, if `chat` and there is one."""
    if _is_chat(tokenizer, prompt, chat):
        rendered = _render(tokenizer, as_turns(prompt), add_generation_prompt=True)
        return _tokenize(tokenizer, rendered, special=False).ids
    return _tokenize(tokenizer, str(prompt), special=True).ids


def encode_reply(tokenizer: Tokenizer, text: str, prompt: Prompt | None = None, *, chat: bool = True) -> Reply:
    """`text` alone, after a plain prompt, or as the assistant's reply to a chat prompt."""
    if prompt is None:
        reply = Reply(_tokenize(tokenizer, text, special=True))
    elif _is_chat(tokenizer, prompt, chat):
        before, shown, after = _render_reply(tokenizer, as_turns(prompt), text)
        end = _tokenize(tokenizer, after.strip(), special=False).ids[:1]
        reply = Reply(_encode_after(tokenizer, before, shown, special=False), end)
    else:
        gap = "" if str(prompt)[-1:].isspace() or text[:1].isspace() else " "
        reply = Reply(_encode_after(tokenizer, f"{prompt}{gap}", text, special=True))
    if not reply.text.own:
        raise ValueError(
            f"The text {reprlib.repr(text)} gives no tokens. Remove it, or check that the tokenizer "
            "belongs to the model."
        )
    return reply


def check_fits(length: int, context: int | None, what: str) -> None:
    if context is not None and length > context:
        raise ValueError(
            f"{what} is {length} tokens long, but the model's context holds {context}. "
            "Shorten it: hf_icv never cuts a text."
        )


def _is_chat(tokenizer: Tokenizer, prompt: Prompt, chat: bool) -> bool:
    if isinstance(prompt, str):
        return chat and has_chat_template(tokenizer)
    if not has_chat_template(tokenizer):
        raise ValueError(
            "A prompt is a list of chat messages, but the tokenizer has no chat template. "
            "Use a chat model, or give the prompt as a string."
        )
    return True


def as_turns(prompt: Prompt) -> list[Mapping[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def _render(tokenizer: Tokenizer, turns: Messages, **options: Any) -> str:
    return str(tokenizer.apply_chat_template([dict(turn) for turn in turns], tokenize=False, **options))


def _render_reply(tokenizer: Tokenizer, turns: Messages, reply: str) -> tuple[str, str, str]:
    """The conversation as (before, reply, after). Searching for the reply could find it in the prompt."""
    frame, whole = (
        _render(tokenizer, [*turns, {"role": "assistant", "content": content}]) for content in (_PLACEHOLDER, reply)
    )
    before, found, after = frame.rpartition(_PLACEHOLDER)
    if not (found and whole.startswith(before) and whole.endswith(after)):
        raise ValueError(
            f"The chat template rewrites the reply {reprlib.repr(reply)}, so its tokens cannot be told from "
            "the template's. Remove the markup that the template reacts to, such as a reasoning tag."
        )
    return before, whole[len(before) : len(whole) - len(after)], after


def _encode_after(tokenizer: Tokenizer, before: str, text: str, *, special: bool) -> Encoded:
    """Tokenize the two together, as the model meets them. A token across the seam is the text's."""
    ids = _tokenize(tokenizer, before + text, special=special).ids
    return Encoded(ids, shared_length(ids, _tokenize(tokenizer, before, special=special).ids))


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the two sequences' common prefix."""
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _tokenize(tokenizer: Tokenizer, text: str, *, special: bool) -> Encoded:
    """Keep the special tokens that the tokenizer puts before the text, and drop those after it."""
    if not callable(tokenizer):
        raise TypeError(f"Expected a tokenizer, got {type(tokenizer).__name__}. Load one with AutoTokenizer.")
    output = tokenizer(text, add_special_tokens=special, return_special_tokens_mask=True, verbose=False)
    ids = tuple(output["input_ids"])
    own = [index for index, added in enumerate(output["special_tokens_mask"]) if not (added and special)]
    return Encoded(ids[: own[-1] + 1], own[0]) if own else Encoded(ids, len(ids))
