"""Tokenize texts, prompts and replies, and keep track of which tokens are the text's own."""

import re
import reprlib
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from hf_icv.tokens.chat import has_chat_template, is_templated, prompt_ids, question_ids, renders_text
from hf_icv.tokens.prompts import Messages, Prompt, as_turns, split_thought
from hf_icv.tokens.replies import before_answer, frame_finished_reply, frame_reply
from hf_icv.tokens.tokenizing import Tokenizer, Tokens, as_text, tokenize


class Encoded(NamedTuple):
    """Token ids. Those from `start` on are the text; those before it are its context."""

    ids: tuple[int, ...]
    start: int
    tail: tuple[int, ...] = ()
    """Tokens such as [SEP] that follow the text. They are never read, but an encoder looks ahead to them."""

    @property
    def context(self) -> tuple[int, ...]:
        return self.ids[: self.start]

    @property
    def own(self) -> tuple[int, ...]:
        return self.ids[self.start :]

    def after(self, context: tuple[int, ...]) -> "Encoded":
        """The same text in another context."""
        return Encoded(context + self.own, len(context), self.tail)


class Reply(NamedTuple):
    """A text, and the marker that ends the turn after it. Outside a chat there is none."""

    text: Encoded
    end: tuple[int, ...] = ()

    @property
    def closed(self) -> Encoded:
        return self.text._replace(ids=self.text.ids + self.end)


Exchange: TypeAlias = tuple[Prompt | None, str]
"""A text, after no prompt, after a string that it continues, or after the messages that it replies to."""


def as_chat(tokenizer: Tokenizer, prompt: Prompt) -> Prompt:
    """The prompt as messages if the model chats, and otherwise as it is."""
    return as_turns(prompt) if _is_chat(tokenizer, prompt, True) else prompt


def encode_prompt(tokenizer: Tokenizer, prompt: Prompt, *, chat: bool = True) -> tuple[int, ...]:
    """The ids that a model continues. Messages always get the chat template, and a string does if `chat`."""
    if _is_chat(tokenizer, prompt, chat):
        return prompt_ids(tokenizer, as_turns(prompt))
    return _tokenize(tokenizer, str(prompt), special=True).ids


def answer_opening(tokenizer: Tokenizer, prompt: Prompt, *, chat: bool = True) -> tuple[int, ...]:
    """The ids to put after `encode_prompt` for a reasoning model to go straight to its answer."""
    if not (_is_chat(tokenizer, prompt, chat) and renders_text(tokenizer)):
        return ()
    return _continuing(tokenizer, "\n", before_answer(tokenizer, as_turns(prompt)))


def up_to_answer(tokenizer: Tokenizer, prompt: Prompt) -> tuple[int, ...]:
    """The ids of a chat, after which even a reasoning model writes its answer."""
    turns = as_turns(prompt)
    return prompt_ids(tokenizer, turns) + answer_opening(tokenizer, turns)


def encode_many(tokenizer: Tokenizer, prompts: Sequence[str], *, chat: bool) -> list[tuple[int, ...]]:
    """`encode_prompt` of each, in one call of the tokenizer."""
    if chat and renders_text(tokenizer) and not any(is_templated(tokenizer, prompt) for prompt in prompts):
        return question_ids(tokenizer, prompts)
    if chat:
        return [encode_prompt(tokenizer, prompt) for prompt in prompts]
    return [text.ids for text in _tokenize_all(tokenizer, prompts, special=True)]


def encode_whole(tokenizer: Tokenizer, prompt: Prompt, *, chat: bool) -> tuple[int, ...]:
    """The ids of a prompt that is read and not continued, so with the special tokens that end it."""
    ids = encode_prompt(tokenizer, prompt, chat=chat)
    return ids if _is_chat(tokenizer, prompt, chat) else ids + trailing_tokens(tokenizer)


def encode_chat(tokenizer: Tokenizer, turns: Messages) -> tuple[int, ...]:
    """A chat as a model is given it: with the generation prompt, unless the last turn is a reply."""
    _is_chat(tokenizer, turns, True)  # refuses a tokenizer that cannot chat
    return prompt_ids(tokenizer, turns, finished=turns[-1]["role"] == "assistant")


def trailing_tokens(tokenizer: Tokenizer) -> tuple[int, ...]:
    """The special tokens that the tokenizer puts after a text."""
    return tuple(tokenizer("a")["input_ids"][len(_tokenize(tokenizer, "a", special=True).ids) :])


def encode_seq2seq(tokenizer: Tokenizer, prompt: Prompt | None, text: str, first_token: int) -> Reply:
    """The encoder's tokens as the context, and then `text` as the decoder writes it after its `first_token`."""
    if not isinstance(prompt, str | None):
        return encode_replies(tokenizer, [(prompt, text)])[0]
    context = tuple(tokenizer(prompt or "", verbose=False)["input_ids"]) or (first_token,)
    target = tokenizer(text_target=text, return_special_tokens_mask=True, verbose=False)
    ids, words = tuple(target["input_ids"]), _own_places(target["special_tokens_mask"])
    start, stop = int(ids[:1] == (first_token,)), words[-1] + 1 if words else 0
    return Reply(_not_empty(Encoded(context + ids[start:stop], len(context)), text), ids[stop:])


def encode_replies(tokenizer: Tokenizer, exchanges: Sequence[Exchange], *, finished: bool = False) -> list[Reply]:
    """Each text after its prompt. Those outside a chat are tokenized in one call.

    A chat's reply is encoded as the model would write it, or if `finished` as the template shows it afterwards.
    """
    leads = {
        index: prompt and _with_gap(tokenizer, prompt, text)
        for index, (prompt, text) in enumerate(exchanges)
        if isinstance(prompt, str | None)
    }
    wholes = {index: (lead or "") + exchanges[index][1] for index, lead in leads.items()}
    distinct = list(dict.fromkeys([*filter(None, leads.values()), *wholes.values()]))
    tokens = dict(zip(distinct, _tokenize_all(tokenizer, distinct, special=True), strict=True))

    def encode(index: int, prompt: Prompt | None, text: str) -> Reply:
        if isinstance(prompt, str | None):
            lead, whole = leads[index], tokens[wholes[index]]
            return Reply(_after(tokens[lead], whole) if lead else whole)
        if _is_chat(tokenizer, prompt, True) and finished and renders_text(tokenizer):
            before, shown, _ = frame_finished_reply(tokenizer, prompt, text)
            return Reply(_after(*_tokenize_all(tokenizer, [before, before + shown], special=False)))
        return _encode_turn(tokenizer, prompt, text)

    replies = (encode(index, *exchange) for index, exchange in enumerate(exchanges))
    return [Reply(_not_empty(own, text), end) for (own, end), (_, text) in zip(replies, exchanges, strict=True)]


def _with_gap(tokenizer: Tokenizer, prompt: str, text: str) -> str:
    joins = prompt[-1:].isspace() or text[:1].isspace() or is_templated(tokenizer, prompt)
    return prompt if joins else f"{prompt} "


def _not_empty(encoded: Encoded, text: str) -> Encoded:
    if not encoded.own:
        raise ValueError(
            f"The text {reprlib.repr(text)} gives no tokens. Remove it, or check that the tokenizer "
            "belongs to the model."
        )
    return encoded


def check_fits(length: int, context: int | None, what: str) -> None:
    if context is not None and length > context:
        raise ValueError(
            f"{what} is {length} tokens long, but the model's context holds {context}. "
            "Shorten it: hf_icv never cuts a text."
        )


def _is_chat(tokenizer: Tokenizer, prompt: Prompt, chat: bool) -> bool:
    if isinstance(prompt, str):
        return chat and has_chat_template(tokenizer) and not is_templated(tokenizer, prompt)
    if not has_chat_template(tokenizer):
        raise ValueError(
            "A prompt is a list of chat messages, but the tokenizer has no chat template. "
            "Use a chat model, or give the prompt as a string."
        )
    return True


def _encode_turn(tokenizer: Tokenizer, turns: Messages, text: str) -> Reply:
    """The generation prompt token for token, and then the answer as the model would write it. A thought is context."""
    context, before, after = prompt_ids(tokenizer, turns), "", ""
    if renders_text(tokenizer):
        thought, answer = split_thought(text)
        if tokenizer.eos_token:  # as some data sets end their replies
            answer = re.sub(rf"{re.escape(str(tokenizer.eos_token))}\s*$", "", answer)
        before, text, after = frame_reply(tokenizer, turns, as_text(tokenizer, answer))
        opening = before_answer(tokenizer, turns, thought and as_text(tokenizer, thought))
        context, before = context + _continuing(tokenizer, "\n", opening), before + opening
    own = _continuing(tokenizer, before, text)
    end = _tokenize(tokenizer, after.strip(), special=False).ids[:1] if after.strip() else ()
    is_marker = bool(end) and end[0] in tokenizer.added_tokens_decoder
    if not is_marker and tokenizer.eos_token_id is not None:
        end = (tokenizer.eos_token_id,)
    return Reply(Encoded(context + own, len(context)), end)


def _continuing(tokenizer: Tokenizer, before: str, text: str) -> tuple[int, ...]:
    """The tokens of `text` after those of `before`. Generation cannot go back to make one token across the seam."""
    if not text:
        return ()
    lead, whole = (_tokenize(tokenizer, part, special=False).ids for part in (before, before + text))
    return whole[len(lead) :] if whole[: len(lead)] == lead else _tokenize(tokenizer, text, special=False).ids


def _after(before: Encoded, whole: Encoded) -> Encoded:
    """`whole`, whose own tokens are those that `before` lacks. A token across the seam is its own."""
    return Encoded(whole.ids, shared_length(whole.ids, before.ids))


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the two sequences' common prefix."""
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _tokenize(tokenizer: Tokenizer, text: str, *, special: bool) -> Encoded:
    return _tokenize_all(tokenizer, [text], special=special)[0]


def _tokenize_all(tokenizer: Tokenizer, texts: Sequence[str], *, special: bool) -> list[Encoded]:
    return [_without_tail(tokenizer, tokens, special) for tokens in tokenize(tokenizer, texts, special=special)]


def _without_tail(tokenizer: Tokenizer, tokens: Tokens, special: bool) -> Encoded:
    """Keep the special tokens that the tokenizer puts before the text, and drop those after it."""
    ids = tokens.ids
    own = _own_places(tokens.added) if special else range(len(ids))
    if own and own[0] > 0 and ids[own[0] - 1] == ids[own[0]] == tokenizer.bos_token_id:  # the text has its own
        return Encoded(ids[: own[0]] + ids[own[0] + 1 : own[-1] + 1], own[0])
    return Encoded(ids[: own[-1] + 1], own[0]) if own else Encoded(ids, len(ids))


def _own_places(special_tokens_mask: Sequence[int]) -> Sequence[int]:
    return [index for index, added in enumerate(special_tokens_mask) if not added]
