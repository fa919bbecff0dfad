"""Labels as people write them."""

import re
import unicodedata
from typing import Any

_PLAIN = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}
_TRUE = ("t", "y", "supports", "supported", "correct", "right", "entailment", "positive", "pos", "✓", "✔", "✅")
_FALSE = ("f", "n", "refutes", "refuted", "incorrect", "wrong", "contradiction", "negative", "neg", "✗", "✘", "❌")
_WORDS = _PLAIN | dict.fromkeys(_TRUE, 1) | dict.fromkeys(_FALSE, 0)
_UNDECIDED = {
    "neither",
    "neutral",
    "unknown",
    "unsure",
    "not enough info",
    "nei",
    "n/a",
    "na",
    "nan",
    "none",
    "null",
    "?",
    "-",
}

SPELLINGS = "1/0, true/false, yes/no, supports/refutes or correct/incorrect"


def spelling(cell: Any) -> str:
    """The same for 1, 1.0, "1,0" and +1, and in any case."""
    text = unicodedata.normalize("NFKC", str(cell)).strip().rstrip(".!").casefold().replace("_", " ")
    number = re.fullmatch(r"\+?(-?[01])([.,]0+)?(e[+-]?0+)?", text)
    return number[1] if number else text


def label_of(cell: Any) -> int | None:
    return _WORDS.get(spelling(cell))


def is_plain_label(cell: Any) -> bool:
    """One that would never be a column's name, as "correct" may."""
    return spelling(cell) in _PLAIN


def is_undecided(cell: Any) -> bool:
    return cell is None or spelling(cell) in _UNDECIDED
