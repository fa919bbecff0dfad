"""Judge a rewrite by its letters, punctuation and words: whether it has a style, and whether it keeps an answer."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hf_icv.text.sentences import sentences

Array: TypeAlias = NDArray[Any]

LEAST_STYLE = 0.35  # of `style_scores`

_FEATURES = 2**13
_MOST = 0.75
# Features of a whole text, which one letter triple among hundreds would not do justice to.
_MARKS = (r"[A-Z]", r"[a-z]", r"\.", r"!", r"\?", r"\n", r"\A\W", r"[^\x00-\x7f]")
_MARK_WEIGHT = 0.3
_LENGTH_WEIGHT = 0.5  # so that halving a text counts for about as much as changing its punctuation
_STEM = 5  # letters, so that "Vienne" keeps "Vienna" and "boiled" keeps "boiling"
_LEAST_SHARED = 0.25
_TITLE = re.compile(r"\b[A-Z]\w+ of (?=[A-Z])")  # "Republic of Mali" adds nothing to "Mali"


_WORD = re.compile(r"\d+(?:[.,:]\d+)*|[\u3040-\u9fff]|[^\W\d_]{2,}")  # in Chinese and Japanese, each character
_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(value) for value, word in enumerate(_NUMBERS.split())}
_COURTESIES = {"yes", "sure", "certainly", "absolutely", "course", "okay", "hello", "hi", "great", "good", "question"}


def style_scores(examples: Sequence[tuple[str, str]], rewrites: Sequence[tuple[str, str]]) -> Array:
    """For each (before, after) in `rewrites`, about 1 if it has the style of the `examples` and 0 if not.

    It has if it changed as they did, or if it is like their results anyway, as a text that was short already is.
    """
    (sources, targets), (before, after) = (map(_features, zip(*pairs, strict=True)) for pairs in (examples, rewrites))
    direction = (targets - sources).mean(axis=0)
    return np.maximum(_along(after - before, direction), _along(after - sources.mean(axis=0), direction))


def shared_changes(pairs: Sequence[tuple[str, str]]) -> Array:
    """For each (before, after), whether `after` has more of the others' change than most `before`s have.

    By chance alone, about a quarter do.
    """
    before, after = map(_features, zip(*pairs, strict=True))
    changes = after - before
    wins = []
    for own in range(len(pairs)):
        # Without the two that are compared. The cube lets a few steady features outweigh many chance ones.
        directions = np.delete(changes.sum(axis=0) - changes[own] - changes, own, axis=0) ** 3
        wins.append(((directions * (after[own] - np.delete(before, own, axis=0))).sum(axis=1) > 0).mean())
    return np.array(wins) >= _MOST


def borrowed_share(source: str, rewrite: str) -> float:
    """The share of the rewrite's letter triples that come from the source, each used once."""
    had, has = (Counter(_triples(text)) for text in (source, rewrite))
    return (had & has).total() / max(has.total(), 1)


def _along(changes: Array, direction: Array) -> Array:
    shares: Array = changes @ direction / max(direction @ direction, 1e-12)
    return shares


def _triples(text: str) -> list[str]:
    return [word[start : start + 3] for word in re.findall(r"\w+", text.casefold()) for start in range(len(word) - 2)]


def _features(texts: Sequence[str]) -> Array:
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(
        analyzer="char", ngram_range=(1, 3), lowercase=False, binary=True, n_features=_FEATURES, alternate_sign=False
    )
    lengths = _LENGTH_WEIGHT * np.log1p([[len(text)] for text in texts])
    marks = _MARK_WEIGHT * np.array([[bool(re.search(mark, text)) for mark in _MARKS] for text in texts])
    return np.hstack([vectorizer.transform([f"^{text}" for text in texts]).toarray(), marks, lengths])


def keeps_answer(question: str, reference: str, reply: str) -> bool:
    """The answer is what `reference` first adds to the question, in one sentence.

    If that holds a name or a number, `reply` needs the first of them. Otherwise it needs a quarter of the words.
    """
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    if {"".join(_WORD.findall(text.lower())[:1]) for text in (reference, reply)} == {"yes", "no"}:
        return False
    asked, said = ({_stem(word) for word in _WORD.findall(text)} for text in (question, reply))
    empty = (ENGLISH_STOP_WORDS | _COURTESIES) - (_DIGITS.keys() - {"one"})
    for sentence in sentences(reference):
        words = _WORD.findall(_TITLE.sub("", sentence))
        new = [word for word in words if _stem(word) not in asked and word.lower() not in empty]
        # A capital that opens a longer sentence does not make a name.
        opener = words[0] if len(new) > 1 else None
        if names := [word for word in new if _stem(word).isdigit() or (word[0].isupper() and word != opener)]:
            run = itertools.takewhile(names.__contains__, words[words.index(names[0]) :])
            return any(_stem(word) in said for word in run)
        if stems := set(map(_stem, new)):
            return len(stems & said) >= _LEAST_SHARED * len(stems)
    return True


def _stem(word: str) -> str:
    if word[0].isdigit() or word.lower() in _DIGITS:
        return _DIGITS.get(word.lower()) or re.sub(r"\D", "", word)
    letters = (char for char in unicodedata.normalize("NFKD", word.casefold()) if not unicodedata.combining(char))
    return "".join(letters)[:_STEM].removesuffix("s")
