"""The pairs that a visitor has typed in the table, or has uploaded and chosen the columns of."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hf_icv.data import shapes
from hf_icv.data.files import open_grid
from hf_icv.data.grid import Grid
from hf_icv.data.pairs import header_with, pairs_in
from hf_icv.data.structured import WhichSheet
from hf_icv.data.table import Table, find_table
from hf_icv.serve.errors import Refusal
from hf_icv.serve.playground.fit import for_the_page

HEADINGS = ("Question", "Plain reply", "Wanted reply")
_USUAL_NAMES = (("plain reply", "wanted reply"), *shapes.PAIRS, *shapes.LONGER_PAIRS)
NAMES = (("question", "prompt", *shapes.REQUESTS), *zip(*_USUAL_NAMES, strict=True))
"""What the column under each heading may be called elsewhere."""
_is_header = header_with(_USUAL_NAMES)
_FAULTS = (ValueError, OSError, ImportError)


class Columns(NamedTuple):
    """Their numbers, from 1. It is 0 where there is none."""

    prompt: int
    source: int
    target: int


@dataclass(frozen=True)
class Upload:
    path: str
    sheet: str | None = None
    has_headings: bool = True
    columns: Columns | None = None
    """By default, those with the usual names."""

    def sheets(self) -> list[str]:
        """Those to choose from, if there is a choice."""
        if Path(self.path).suffix.lower() != ".xlsx":
            return []
        try:
            open_grid(self.path, _is_header, {})
        except WhichSheet as choice:
            return choice.sheets
        except _FAULTS:
            pass  # `table` reports them
        return []

    def table(self) -> Table:
        with self._explained():
            grid = open_grid(self.path, _is_header, {"sheet": self.sheet})
            return find_table(grid, _is_header, self.has_headings, "")

    def pairs(self) -> list[tuple[Any, ...]]:
        table = self.table()
        prompt, source, target = self.columns or usual_columns(table)
        if not (source and target) or len({prompt, source, target}) < len(HEADINGS):
            raise Refusal("Choose the columns of the plain and the wanted replies. Each column can have one role.")
        with self._explained():
            grid = Grid(table.name, table.rows, table.columns)
            return pairs_in(grid, str(source), str(target), str(prompt or ""), {"header": False}).items

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except _FAULTS as error:
            raise Refusal(for_the_page(str(error).replace(self.path, Path(self.path).name))) from error


def usual_columns(table: Table) -> Columns:
    """By their names alone, since the direction is never guessed."""
    prompt = next(filter(table.has, NAMES[0]), None)
    sides = next((names for names in _USUAL_NAMES if all(map(table.has, names))), (None, None))
    return Columns(*(0 if name is None else table.names.index(name) + 1 for name in (prompt, *sides)))


def pairs_in_table(rows: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
    """Each row is a prompt, a source and a target. Empty rows are skipped, and the prompts may all be left out."""
    cells = {number: ["" if cell is None else str(cell).strip() for cell in row] for number, row in enumerate(rows, 1)}
    filled = {number: row for number, row in cells.items() if any(row)}
    if not filled:
        raise Refusal("The table is empty. Fill in a few rows: a dozen work well.")
    first = 0 if any(row[0] for row in filled.values()) else 1
    for number, row in filled.items():
        if len(row) != 3:
            raise Refusal("The table needs its three columns, and no more.")
        if not all(row[first:]):
            raise Refusal(
                f"Row {number} has no “{HEADINGS[row.index('', first)]}”. Fill it in, or empty the whole row."
            )
    return [tuple(row[first:]) for row in filled.values()]
