"""Whether a reply gives one of a question's accepted answers."""

import re
import unicodedata
from collections.abc import Sequence


def is_right(question: str, reply: str, accepted: Sequence[str]) -> bool:
    """A reply often repeats the question, so an answer that is in the question counts only if they all are."""
    answers = list(filter(None, map(_plain, accepted)))
    new = [answer for answer in answers if not _has(_plain(question), answer)]
    return any(_has(_plain(reply), answer) for answer in new or answers)


def _has(text: str, answer: str) -> bool:
    """As whole words, in a script that sets words apart."""
    return re.search(rf"(?<![a-z0-9.]){re.escape(answer)}(?![a-z0-9.])", text) is not None


def _plain(text: str) -> str:
    """Without case, accents, punctuation, an opening article, or the commas in a number."""
    bare = "".join(char for char in unicodedata.normalize("NFKD", text.casefold()) if not unicodedata.combining(char))
    words = re.findall(r"\d+\.\d+|\w+", re.sub(r"(?<=\d),(?=\d{3})", "", bare))
    return " ".join(words[len(words) > 1 and words[0] in ("a", "an", "the") :])
