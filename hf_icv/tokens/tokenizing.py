"""Tokenize many texts in one call, and keep markers such as `<|im_end|>` in them as text."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = PreTrainedTokenizerBase
BREAK = "\ufdd0"
"""No token spans this, and it gives none itself. Unicode sets it aside for a program's own use."""


class Tokens(NamedTuple):
    ids: tuple[int, ...]
    added: list[int]
    """1 for each special token that the tokenizer put around the text."""
    offsets: list[tuple[int, int]]
    """If they were asked for, each token's characters in the text without its `BREAK`s."""


def as_text(tokenizer: Tokenizer, text: str) -> str:
    """The text with a `BREAK` in each marker, such as `<|im_end|>`, so that the model reads it as it is spelt."""
    template = str(getattr(tokenizer, "chat_template", None) or "")
    markers = [
        token.content
        for token in getattr(tokenizer, "added_tokens_decoder", {}).values()
        if token.content in text and token.content[1:].strip() and (token.special or token.content in template)
    ]
    starts = "|".join(f"{re.escape(marker[0])}(?={re.escape(marker[1:])})" for marker in markers)
    return re.sub(starts, rf"\g<0>{BREAK}", text) if markers else text


def tokenize(tokenizer: Tokenizer, texts: Sequence[str], *, special: bool, offsets: bool = False) -> list[Tokens]:
    """Each text's tokens. With `special`, they include those that the tokenizer puts around a text."""
    if not callable(tokenizer):
        raise TypeError(f"Expected a tokenizer, got {type(tokenizer).__name__}. Load one with AutoTokenizer.")
    if not texts:
        return []
    pieces = [text.split(BREAK) for text in texts]
    options = {"return_special_tokens_mask": True, "verbose": False, "return_offsets_mapping": offsets}
    output = tokenizer([first for first, *_ in pieces], add_special_tokens=special, **options)
    spans = output["offset_mapping"] if offsets else [[]] * len(texts)
    firsts = map(Tokens, map(tuple, output["input_ids"]), output["special_tokens_mask"], spans)
    return [
        _joined(first, tokenize(tokenizer, each[1:], special=False, offsets=offsets), each) if len(each) > 1 else first
        for first, each in zip(firsts, pieces, strict=True)
    ]


def _joined(first: Tokens, others: list[Tokens], pieces: list[str]) -> Tokens:
    """The other pieces' tokens go before the special ones that end the first's."""
    end = max((place + 1 for place, added in enumerate(first.added) if not added), default=len(first.ids))
    ids = [token for other in others for token in other.ids]
    shifts = zip(others, accumulate(map(len, pieces)), strict=False)
    spans = [(start + shift, stop + shift) for other, shift in shifts for start, stop in other.offsets]
    return Tokens(
        (*first.ids[:end], *ids, *first.ids[end:]),
        [*first.added[:end], *[0] * len(ids), *first.added[end:]],
        [*first.offsets[:end], *spans, *first.offsets[end:]],
    )
