"""Tokenize many texts in one call, for code that asks for them one by one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from hf_icv.models.core import Tokenizer


class Tokens(NamedTuple):
    ids: tuple[int, ...]
    added: list[int]
    """1 for each special token that the tokenizer put around the text."""


_ready: ContextVar[dict[tuple[int, str, bool], Tokens] | None] = ContextVar("ready", default=None)


def tokenize(tokenizer: Tokenizer, text: str, *, special: bool) -> Tokens:
    return (_ready.get() or {}).get((id(tokenizer), text, special)) or _tokenize_all(tokenizer, [text], special)[0]


@contextmanager
def tokenized_ahead(tokenizer: Tokenizer, texts: Iterable[str], *, special: bool) -> Iterator[None]:
    """Within this, `tokenize` has these texts ready. It still takes any other."""
    distinct = list(dict.fromkeys(texts))
    found = zip(distinct, _tokenize_all(tokenizer, distinct, special) if distinct else (), strict=True)
    token = _ready.set((_ready.get() or {}) | {(id(tokenizer), text, special): tokens for text, tokens in found})
    try:
        yield
    finally:
        _ready.reset(token)


def _tokenize_all(tokenizer: Tokenizer, texts: list[str], special: bool) -> list[Tokens]:
    if not callable(tokenizer):
        raise TypeError(f"Expected a tokenizer, got {type(tokenizer).__name__}. Load one with AutoTokenizer.")
    output = tokenizer(texts, add_special_tokens=special, return_special_tokens_mask=True, verbose=False)
    return list(map(Tokens, map(tuple, output["input_ids"]), output["special_tokens_mask"]))
