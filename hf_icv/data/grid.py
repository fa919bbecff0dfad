"""Rows of cells as a parser found them, before anyone knows which row is the header."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple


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
