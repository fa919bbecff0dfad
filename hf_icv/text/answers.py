"""Whether a reply gives one of a question's accepted answers."""

import re
import unicodedata
from collections.abc import Sequence

_WORD = re.compile(r"(?:(?<!\S)-(?=\d))?(?:\d+\.\d+|\w+(?:\+\+|#)?)")  # such as -40, 3.14 and C++
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u1100-\u11ff\u3040-\u9fff]")  # and Korean, whose particles join a word


def is_right(question: str, reply: str, accepted: Sequence[str]) -> bool:
    """A reply often repeats the question, so an answer that is in the question counts only if they all are."""
    answers = list(filter(None, map(_plain, accepted)))
    new = [answer for answer in answers if not _has(_plain(question), answer)]
    return any(_has(_plain(reply), answer) for answer in new or answers)


def _has(text: str, answer: str) -> bool:
    """As whole words, in a script that sets words apart."""
    return answer in text if _UNSPACED.search(answer) else f" {answer} " in f" {_UNSPACED.sub(' ', text)} "


def _plain(text: str) -> str:
    """Without case, accents, punctuation, an opening article, or the commas in a number."""
    bare = "".join(char for char in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(char))
    words = _WORD.findall(re.sub(r"(?<=\d),(?=\d{3})", "", bare.replace("−", "-")))
    return " ".join(words[len(words) > 1 and words[0] in ("a", "an", "the") :])
