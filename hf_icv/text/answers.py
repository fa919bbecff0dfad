"""Whether one reply keeps the answer of another, judged by their words."""

import itertools
import re
import unicodedata

from hf_icv.text.sentences import sentences

_STEM = 5  # letters, so that "Vienne" keeps "Vienna" and "boiled" keeps "boiling"
_LEAST_SHARED = 0.25
_TITLE = re.compile(r"\b[A-Z]\w+ of (?=[A-Z])")  # "Republic of Mali" adds nothing to "Mali"


_WORD = re.compile(r"\d+(?:[.,:]\d+)*|[\u3040-\u9fff]|[^\W\d_]{2,}")  # in Chinese and Japanese, each character
_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(value) for value, word in enumerate(_NUMBERS.split())}
_COURTESIES = {"yes", "sure", "certainly", "absolutely", "course", "okay", "hello", "hi", "great", "good", "question"}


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
