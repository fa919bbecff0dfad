"""Rows of cells as a parser found them, before anyone knows which row is the header."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


class Row(NamedTuple):
    place: str
    """Such as "line 3"."""
    cells: Sequence[Any]
    """With `None` for an empty cell, and none of those at the end."""

    def get(self, column: int | None) -> Any:
        return self.cells[column] if column is not None and column < len(self.cells) else None


@dataclass(frozen=True)
class Grid:
    """The cells of one file or sheet."""

    name: str
    rows: list[Row]
    """Without the blank ones."""
    columns: list[str] | None = None
    """The names, in a format that stores them apart from the rows."""

    @property
    def width(self) -> int:
        """The number of cells that most rows have."""
        counts = Counter(len(row.cells) for row in self.rows)
        return max(counts, key=lambda width: (counts[width], width), default=0)


def make_grid(name: str, rows: Iterable[tuple[str, Iterable[Any]]], columns: list[str] | None = None) -> Grid:
    """From (place, values) rows, dropping blank rows and trailing empty cells."""
    kept = []
    for place, values in rows:
        cells = [None if _is_empty(value) else value for value in values]
        while cells and cells[-1] is None:
            cells.pop()
        if cells:
            kept.append(Row(place, cells))
    return Grid(name, kept, columns)


def grid_of_records(name: str, records: Sequence[tuple[str, Any]]) -> Grid:
    """From mappings, from lists of cells, or from bare texts."""
    for place, record in records:
        if isinstance(record, Mapping) != isinstance(records[0][1], Mapping):
            raise ValueError(f"{name}, {place}: this record is not of the same form as the first. Use one form.")
    if not records or not isinstance(records[0][1], Mapping):
        rows = [(place, record if isinstance(record, list) else [record]) for place, record in records]
        return make_grid(name, rows)

    columns: dict[str, str] = {}
    by_name = []
    for place, record in records:
        cells = {normalize(key): value for key, value in record.items()}
        if len(cells) < len(record):
            raise ValueError(f"{name}, {place}: two of the keys {list(record)} differ only in case or spaces.")
        columns = {normalize(key): key for key in record} | columns
        by_name.append((place, cells))
    return make_grid(name, ((place, map(cells.get, columns)) for place, cells in by_name), list(columns.values()))


def normalize(name: Any) -> str:
    """A column's name without regard to case, spaces and underscores."""
    return re.sub(r"[\s_\ufeff\u200b]+", " ", name).strip().casefold() if isinstance(name, str) else ""


def _is_empty(value: Any) -> bool:
    return (
        value is None or (isinstance(value, str) and not value.strip()) or (isinstance(value, float) and value != value)
    )
