"""`Transcript`: the text of a reply's tokens, as they come."""

from bisect import bisect_left
from collections.abc import Collection, Sequence

from hf_icv.tokens.tokenizing import Tokenizer

_CONTEXT = 4  # tokens, since some tokenizers drop the space before the first
_PARTIAL = "\N{REPLACEMENT CHARACTER}"


class Transcript:
    """Turns tokens into text, and gives out only what is sure: not half a character, nor the start of a stop string.

    Tokenizers' `DecodeStream` raises on a stray byte, repeats a prompt that ends within a character, and needs a
    tokenizer in Rust, which ByT5 and Marian lack.
    """

    def __init__(
        self, tokenizer: Tokenizer, before: Sequence[int], stops: Sequence[str], markers: Collection[int] = ()
    ) -> None:
        """Special tokens are left out, but for the `markers`."""
        self.stopped = False
        self._tokenizer, self._markers, self._stops = tokenizer, markers, sorted(set(stops))
        self._lengths = set(map(len, stops))
        self._decoded, self._waiting = self._context(before), list[int]()
        self._held = ""

    def add(self, token: int) -> str:
        if token in self._markers:
            text, self._waiting = self._new_text(self._waiting) + str(self._tokenizer.decode([token])), []
            return self._release(text, more_to_come=True)
        self._waiting.append(token)
        text = self._new_text(self._waiting)
        if text.endswith(_PARTIAL) and (len(self._waiting) < _CONTEXT or self._is_advancing(text)):
            return ""
        self._decoded, self._waiting = self._context([*self._decoded, *self._waiting]), []
        return self._release(text, more_to_come=True)

    def finish(self) -> str:
        return "" if self.stopped else self._release(self._new_text(self._waiting), more_to_come=False)

    def _new_text(self, tokens: list[int]) -> str:
        return self._decode(self._decoded + tokens)[len(self._decode(self._decoded)) :]

    def _is_advancing(self, text: str) -> bool:
        """Whether the last few tokens completed a character. If they did not, their bytes are not text."""
        return text.rstrip(_PARTIAL) != self._new_text(self._waiting[: 1 - _CONTEXT]).rstrip(_PARTIAL)

    def _context(self, ids: Sequence[int]) -> list[int]:
        """The last few, from the start of a character, since one cut byte can spoil all the bytes that follow it."""
        tails = [list(ids[-length:]) for length in range(2 * _CONTEXT, _CONTEXT - 1, -1)]
        return next((tail for tail in tails if not self._decode(tail).startswith(_PARTIAL)), tails[0])

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _release(self, text: str, *, more_to_come: bool) -> str:
        text, ends = self._held + text, range(len(self._held) + 1, len(self._held + text) + 1)
        parts = ((end - length, end) for end in ends for length in self._lengths if length <= end)
        if found := [start for start, end in parts if self._next_stop(text[start:end]) == text[start:end]]:
            self.stopped = True
            return text[: min(found)]
        open_ends = (start for start in range(len(text)) if self._next_stop(text[start:]).startswith(text[start:]))
        sure = next(open_ends, len(text)) if more_to_come else len(text)
        self._held = text[sure:]
        return text[:sure]

    def _next_stop(self, text: str) -> str:
        """In alphabetical order, so one that begins with the text if any does. There may be thousands."""
        place = bisect_left(self._stops, text)
        return self._stops[place] if place < len(self._stops) else ""
