"""Turn a reply's tokens into text as they come, up to a stop string."""

from collections.abc import Sequence

from hf_icv.tokens.tokenizing import Tokenizer

_CONTEXT = 4  # tokens, since some tokenizers drop the space before the first
_PARTIAL = "\N{REPLACEMENT CHARACTER}"


class Transcript:
    """Gives out text only once it is sure: not half a character, and not the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], stops: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer, self._stops = tokenizer, stops
        self._decoded, self._waiting = list(before[-_CONTEXT:]), list[int]()
        self._held = ""

    def add(self, token: int) -> str:
        self._waiting.append(token)
        text = self._new_text()
        if text.endswith(_PARTIAL) and len(self._waiting) < _CONTEXT:
            return ""
        self._decoded, self._waiting = [*self._decoded, *self._waiting][-2 * _CONTEXT :], []
        return self._release(text, more_to_come=True)

    def finish(self) -> str:
        return "" if self.stopped else self._release(self._new_text(), more_to_come=False)

    def _new_text(self) -> str:
        old, new = (
            str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
            for ids in (self._decoded, self._decoded + self._waiting)
        )
        return new[len(old) :]

    def _release(self, text: str, *, more_to_come: bool) -> str:
        text = self._held + text
        if found := [place for stop in self._stops if (place := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        open_ends = (start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in self._stops))
        sure = next(open_ends, len(text)) if more_to_come else len(text)
        self._held = text[sure:]
        return text[:sure]
