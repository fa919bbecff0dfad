"""Whether one reply keeps the answer of another, judged by their words."""

import itertools
import re
import unicodedata

from hf_icv.text.sentences import first_sentence

_STEM = 5  # letters, so that "Vienne" keeps "Vienna" and "boiled" keeps "boiling"
_LEAST_SHARED = 0.25
_TITLE = re.compile(r"\b[A-Z]\w+ of (?=[A-Z])")  # "Republic of Mali" adds nothing to "Mali"


def keeps_answer(question: str, reference: str, reply: str) -> bool:
    """The answer is what the first sentence of `reference` adds to the question.

    If that holds a name or a number, `reply` needs the first of them. Otherwise it needs a quarter of the words.
    """
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

    asked, said = ({_stem(word) for word in _words(text)} for text in (question, reply))
    words = _words(_TITLE.sub("", first_sentence(reference)))
    new = [word for word in words if _stem(word) not in asked and word.lower() not in ENGLISH_STOP_WORDS]
    # A capital that opens a longer sentence does not make a name.
    names = [word for word in new if word[0].isdigit() or (word[0].isupper() and (word != words[0] or len(new) == 1))]
    if names:
        run = itertools.takewhile(names.__contains__, words[words.index(names[0]) :])
        return any(_stem(word) in said for word in run)
    stems = {_stem(word) for word in new}
    return len(stems & said) >= _LEAST_SHARED * len(stems)


def _words(text: str) -> list[str]:
    return re.findall(r"\d+(?:[.,:]\d+)*|[^\W\d_]{2,}", text)


def _stem(word: str) -> str:
    if word[0].isdigit():
        return re.sub(r"\D", "", word)
    letters = (char for char in unicodedata.normalize("NFKD", word.casefold()) if not unicodedata.combining(char))
    return "".join(letters)[:_STEM].removesuffix("s")
