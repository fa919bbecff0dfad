"""Labels as people write them."""

import re
import unicodedata
from typing import Any

_PLAIN = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}
_TRUE = ("t", "y", "supports", "supported", "correct", "right", "entailment", "positive", "pos", "✓", "✔", "✅")
_FALSE = ("f", "n", "refutes", "refuted", "incorrect", "wrong", "contradiction", "negative", "neg", "✗", "✘", "❌")
_WORDS = _PLAIN | dict.fromkeys(_TRUE, 1) | dict.fromkeys(_FALSE, 0)
_THIRD = ("neither", "neutral", "none", "-")
"""No label beside both classes, but beside only one they may well be the other."""
_UNKNOWN = re.compile(r"un(known|sure|certain|clear|labell?ed)|not (sure|enough info.*)|nei|tbd|n/?a|nan|null|\?+")

SPELLINGS = "1/0, true/false, yes/no, supports/refutes or correct/incorrect"


def spelling(cell: Any) -> str:
    """The same for 1, 1.0, "1,0" and +1, and in any case."""
    text = unicodedata.normalize("NFKC", str(cell)).strip().rstrip(".!").casefold().replace("_", " ")
    number = re.fullmatch(r"\+?(-?[01])([.,]0+)?(e[+-]?0+)?", text)
    return number[1] if number else text


def label_of(cell: Any) -> int | None:
    return _WORDS.get(spelling(cell))


def is_undecided(cell: Any, both_classes: bool = True) -> bool:
    return cell is None or bool(_UNKNOWN.fullmatch(spelling(cell))) or (both_classes and spelling(cell) in _THIRD)


def labels_of(cells: list[Any]) -> list[int | None]:
    """Of a whole column, in which -1 is false if it stands beside 1 alone."""
    signed = {spelling(cell) for cell in cells if not is_undecided(cell)} == {"1", "-1"}
    return [0 if signed and spelling(cell) == "-1" else label_of(cell) for cell in cells]
