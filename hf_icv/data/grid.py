"""Rows of cells as a parser found them, and what a cell says as a column's name or as a label."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

HEADER_SEARCH_ROWS = 30

# Labels, as people write them.
_PLAIN = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}
_TRUE = ("t", "y", "supports", "supported", "correct", "right", "entailment", "positive", "pos", "✓", "✔", "✅")
_FALSE = ("f", "n", "refutes", "refuted", "incorrect", "wrong", "contradiction", "negative", "neg", "✗", "✘", "❌")
_WORDS = _PLAIN | dict.fromkeys(_TRUE, 1) | dict.fromkeys(_FALSE, 0)
_THIRD = ("neither", "neutral", "none", "-")
"""No label beside both classes, but beside only one they may well be the other."""
_UNKNOWN = re.compile(r"un(known|sure|certain|clear|labell?ed)|not (sure|enough info.*)|nei|tbd|n/?a|nan|null|\?+")

LABEL_SPELLINGS = "1/0, true/false, yes/no, supports/refutes or correct/incorrect"


@dataclass(frozen=True)
class Unreadable:
    """A cell that a spreadsheet failed to fill. It matters only in a column that is used."""

    problem: str


class Number(str):
    """A JSON number as it was written, since it may be a text."""


def spreadsheet_error(code: str) -> Unreadable:
    return Unreadable(f"is the spreadsheet's error {code}. Mend the formula, or put an apostrophe before the text")


class Row(NamedTuple):
    place: str
    """Such as "line 3"."""
    filled: dict[int, Any]
    """The cells that are not empty, by column, so that a row costs no more than it holds."""

    @property
    def width(self) -> int:
        return max(self.filled) + 1

    @property
    def cells(self) -> list[Any]:
        return [self.filled.get(column) for column in range(self.width)]

    def get(self, column: int) -> Any:
        return self.filled.get(column)


IsHeader: TypeAlias = Callable[[Row], bool]
"""Whether a row has the names that a reader looks for."""


@dataclass(frozen=True)
class Grid:
    """The cells of one file or sheet."""

    name: str
    rows: list[Row]
    """Without the blank ones."""
    columns: list[str] | None = None
    """The names, in a format that stores them apart from the rows."""

    @cached_property
    def width(self) -> int:
        """The number of cells that most rows have."""
        counts = Counter(row.width for row in self.rows)
        return max(counts, key=lambda width: (counts[width], width), default=0)


def make_grid(name: str, rows: Iterable[tuple[str, Iterable[Any]]], columns: list[str] | None = None) -> Grid:
    """From (place, values) rows."""
    return Grid(name, _filled((place, enumerate(values)) for place, values in rows), columns)


def _filled(rows: Iterable[tuple[str, Iterable[tuple[int, Any]]]]) -> list[Row]:
    found = (Row(place, {column: cell for column, cell in cells if not _is_empty(cell)}) for place, cells in rows)
    return [row for row in found if row.filled]


def grid_of_records(name: str, records: Sequence[tuple[str, Any]]) -> Grid:
    """From mappings, from lists of cells, or from bare texts."""
    for place, record in records:
        if isinstance(record, Mapping) != isinstance(records[0][1], Mapping):
            raise ValueError(f"{name}, {place}: this record is not of the same form as the first. Use one form.")
    if not records or not isinstance(records[0][1], Mapping):
        return make_grid(name, ((place, cells if isinstance(cells, list) else [cells]) for place, cells in records))

    columns: dict[str, tuple[int, str]] = {}
    rows = []
    for place, record in records:
        places = [columns.setdefault(normalize(key), (len(columns), key))[0] for key in record]
        if len(set(places)) < len(places):
            raise ValueError(f"{name}, {place}: two of the keys {list(record)[:30]} differ only in case or spaces.")
        rows.append((place, zip(places, record.values(), strict=True)))
    return Grid(name, _filled(rows), [key for _, key in columns.values()])


def numbered(name: str, records: Iterable[Any]) -> Grid:
    return grid_of_records(name, [(f"record {number}", record) for number, record in enumerate(records, start=1)])


def normalize(name: Any) -> str:
    """A column's name without regard to case, spaces and underscores."""
    return re.sub(r"[\s_\ufeff\u200b]+", " ", name).strip().casefold() if isinstance(name, str) else ""


def _is_empty(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and not value.strip())  # NaN differs from itself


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
