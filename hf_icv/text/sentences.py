"""Where sentences end, and whether a text was cut off."""

import itertools
import re
import unicodedata

# A stop and then a space, but not after an initial, a title or a list's number. Some scripts need no space.
_END = re.compile(r"""(?<!\b[A-Z])(?<!\b[DM]r)(?<!\bMrs)(?<!\bSt)(?<!^\d)(?<!\n\d)[.!?]+["')”»]*(?=\s)|[。！？।]""")  # noqa: RUF001


_PHRASE_BYTES = 24  # about four words, in any script


def sentences(text: str) -> list[str]:
    ends = [0, *(end.end() for end in _END.finditer(text)), len(text)]
    return [text[start:end] for start, end in itertools.pairwise(ends)]


def whole_sentences(text: str) -> str:
    """Without an unfinished last sentence, unless that is all there is."""
    ends = [end.end() for end in _END.finditer(f"{text} ")]
    return text[: ends[-1]] if ends else text


def is_closed(text: str) -> bool:
    """Whether the text ends as a sentence does."""
    return text.rstrip("\"')”»").endswith((*".!?。！？।",))  # noqa: RUF001


def opening(text: str, characters: int) -> str:
    """The whole sentences within the first so many characters."""
    return text if len(text) <= characters else whole_sentences(text[:characters])


def is_cut_off(text: str, source: str | None = None) -> bool:
    """Whether the text stops in mid-sentence. A few words that sum up a finished `source`, like "Tokyo", do not."""
    text = text.strip()
    if not text or not (_is_in_word(text[-1]) or text.endswith((*",;:(-–—…，、", "..."))):  # noqa: RUF001
        return False
    is_phrase = len(text.encode()) <= _PHRASE_BYTES and all(_is_in_word(char) or char == " " for char in text)
    if source is None or is_cut_off(source) or not is_phrase:
        return True
    return " " in text and source.casefold().startswith(text.casefold())


def _is_in_word(char: str) -> bool:
    """A letter, a digit or a vowel sign, but not the mark that follows many emoji."""
    return unicodedata.category(char)[0] in "LMN" and char != "\N{VARIATION SELECTOR-16}"
