"""Put loops into a reply, for an adapter to learn to leave them. A style that the model finds hard makes it loop."""

from typing import NamedTuple

from hf_icv.tokens.encoding import Encoded

_APART = 40  # tokens of the reply, at the least, from one loop to the next
_PERIODS = range(24, 7, -1)


class Looped(NamedTuple):
    text: Encoded
    depths: tuple[int, ...]
    """For each of its own tokens, how far into a loop it is, counted from 1. The reply's own have 0."""


def as_it_is(text: Encoded) -> Looped:
    return Looped(text, (0,) * len(text.own))


def with_loops(text: Encoded, context: int | None) -> Looped:
    """Where a token recurs, what followed it before follows again. That is how a model's own loops begin."""
    own, ids, last = text.own, list(text.context), 0
    depths: list[int] = []
    for end, token in enumerate(own, start=1):
        periods = _PERIODS if last + _APART <= end < len(own) else ()
        period = next((back for back in periods if own[end - back - 1] == token and own[end - back] != own[end]), 0)
        ids += [token, *own[end - period : end]]
        depths += range(period + 1)
        last = end if period else last
    looped = Encoded(tuple(ids[:context]), text.start)
    return Looped(looped, tuple(depths[: len(looped.own)]))
