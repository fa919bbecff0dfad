"""Where sentences end, and whether a text was cut off."""

import re

# A stop and then a space, but not after an initial, a title or a list's number. Some scripts need no space.
_END = re.compile(r"""(?<!\b[A-Z])(?<!\b[DM]r)(?<!\bMrs)(?<!\bSt)(?<!^\d)(?<!\n\d)[.!?]+["')”»]*(?=\s)|[。！？]""")  # noqa: RUF001
_OPEN_END = re.compile(r"""(?:[\w,;:(—–-]|\.\.\.|…)\s*\Z""")
_PHRASE_WORDS = 4


def first_sentence(text: str) -> str:
    end = _END.search(text)
    return text[: end.end()] if end else text


def whole_sentences(text: str) -> str:
    """Without an unfinished last sentence, unless that is all there is."""
    ends = [end.end() for end in _END.finditer(f"{text} ")]
    return text[: ends[-1]] if ends else text


def opening(text: str, characters: int) -> str:
    """The whole sentences within the first so many characters."""
    return text if len(text) <= characters else whole_sentences(text[:characters])


def is_cut_off(text: str, source: str | None = None) -> bool:
    """Whether the text stops in mid-sentence. A few words that sum up a finished `source`, like "Tokyo", do not."""
    if not _OPEN_END.search(text):
        return False
    if source is None or is_cut_off(source) or not text.rstrip()[-1].isalnum():
        return True
    return len(text.split()) > _PHRASE_WORDS or (" " in text.strip() and source.casefold().startswith(text.casefold()))
