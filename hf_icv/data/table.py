"""Find a grid's header, or make sure that it has none."""

import re
import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

from hf_icv.data.delimited import HEADER_SEARCH_ROWS
from hf_icv.data.grid import Grid, Row, Unreadable, normalize
from hf_icv.data.labels import spelling
from hf_icv.data.text import MAX_FIELD_CHARACTERS

NO_HEADER = "--no-header (header=False in Python)"

_LONGEST_NAME = 100
_HEADING = re.compile(r"\w+( \w+)?|[\w ]{1,30}:")
_SENTENCE = re.compile(r"^(?!what\b|how\b)[^(]*\b(i|you|he|she|it|we|they|this|that|is|are|was|were|am)\b")


@dataclass(frozen=True)
class Table:
    """Rows under column names. Without a header, the columns are called 1, 2 and so on."""

    name: str
    columns: list[str]
    rows: list[Row]
    unnamed: Sequence[str] = ()
    """Without a header, the columns that hold data."""

    def __post_init__(self) -> None:
        for row in self.rows:
            if row.width > len(self.columns):
                cure = "If a text holds the delimiter, put it in quotes; if this is a further column, give it a name"
                self.fail(row, f"there are {row.width} fields for {len(self.columns)} columns. {cure}")

    @cached_property
    def names(self) -> list[str]:
        """The columns, normalized."""
        return list(map(normalize, self.columns))

    @cached_property
    def cells(self) -> dict[int, list[Any]]:
        """Those of each column that are filled."""
        cells: dict[int, list[Any]] = {}
        for row in self.rows:
            for column, cell in row.filled.items():
                cells.setdefault(column, []).append(cell)
        return cells

    def has(self, column: str) -> bool:
        return normalize(column) in self.names

    def index(self, column: str) -> int:
        found = [at for at, name in enumerate(self.names) if name == normalize(column)]
        if not found and column.isdigit() and 0 < int(column) <= len(self.columns):
            return int(column) - 1
        if len(found) != 1:
            self.refuse(f"has {len(found) or 'no'} columns named {column!r}", "Name one that it has once")
        return found[0]

    def refuse(self, problem: str, cure: str) -> NoReturn:
        raise ValueError(f"{self.name} {problem}. Its columns are {_shown(self.columns)}. {cure}.")

    def fail(self, row: Row, problem: str) -> NoReturn:
        raise ValueError(f"{self.name}, {row.place}: {problem}.")

    def text(self, row: Row, column: int, role: str) -> str:
        return self.as_text(row, row.get(column), role)

    def as_text(self, row: Row, value: Any, role: str) -> str:
        if isinstance(value, Unreadable):
            self.fail(row, f"the {role} {value.problem}")
        if value is None or (isinstance(value, str) and not value.strip()):
            self.fail(row, f"the {role} is empty. Fill it in, or remove the row")
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            self.fail(row, f"the {role} is {reprlib.repr(value)}, which is not text. Store the column as text")
        text = str(value)
        if len(text) > MAX_FIELD_CHARACTERS:
            self.fail(row, f"the {role} is over the limit of {MAX_FIELD_CHARACTERS:,} characters. Shorten it")
        if re.search(r"[\ud800-\udfff]", text):
            self.fail(row, f"the {role} holds half of a Unicode character. Mend its \\u escape")
        return text


@dataclass(frozen=True)
class Reading:
    """What was read from a table, and from where."""

    table: Table
    roles: dict[int, str]
    """Of the columns that were used."""
    items: list[Any]
    labels: list[int | None] = field(default_factory=list)


def names_in(row: Row) -> set[str]:
    return set(map(normalize, row.filled.values()))


def find_table(
    grid: Grid, is_header: Callable[[Row], bool], header: bool | None, name_them: str, named: Sequence[str | None] = ()
) -> Table:
    """`name_them` tells the user how to name the columns, and `named` are those that the user did name."""
    if not grid.rows:
        raise ValueError(f"{grid.name} has no rows.")
    if header is not False and (table := _under_pandas_numbers(grid)):
        return table
    if grid.columns is not None:
        return Table(grid.name, grid.columns, grid.rows)
    top = grid.rows[:HEADER_SEARCH_ROWS]
    if header is None and any(name and not name.isdigit() for name in named):
        header = True
    elif header is None and grid.width == 1 and grid.name.lower().endswith((".txt", ".md")):
        first, *later = (_HEADING.fullmatch(str(row.get(0))) for row in top)  # a list of lines seldom has one
        header = is_header(top[0]) or (None if first and len(later) > 1 and not any(later) else False)
    found = None if header is False else next((index for index, row in enumerate(top) if is_header(row)), None)
    if found is None and header:
        found = next((index for index, row in enumerate(top) if row.width >= grid.width), 0)

    if found is None:
        if header is None and (spelling(top[0].get(1)) not in ("0", "1") or spelling(top[0].get(0)).isdigit()):
            _refuse_possible_header(grid, name_them)
        return Table(grid.name, _numbers(grid.width), grid.rows, _numbers(grid.width))
    names = grid.rows[found]
    table = Table(grid.name, [str(cell or "") for cell in names.cells], grid.rows[found + 1 :])
    _check_around_header(table, grid.rows[:found], names, bool(header))
    return table


def _numbers(count: int) -> list[str]:
    return [str(number + 1) for number in range(count)]


def _under_pandas_numbers(grid: Grid) -> Table | None:
    """pandas calls columns with no names 0, 1 and so on, and puts its index before them under no name at all."""
    names, rows = (grid.rows[0].cells, grid.rows[1:]) if grid.columns is None else (grid.columns, grid.rows)
    first = int(names[0] is None)
    if list(map(str, names[first:])) != list(map(str, range(len(names) - first))):
        return None
    if all(re.fullmatch(r"[-\d.,]+", str(row.get(first))) for row in rows):  # numbers throughout are data
        return None
    return Table(grid.name, _numbers(len(names)), rows, _numbers(len(names))[first:])


def _check_around_header(table: Table, above: Sequence[Row], header: Row, is_named: bool) -> None:
    if not table.rows:
        raise ValueError(f"{table.name} has a header and no rows below it.")
    for row in above:
        if header.width <= len(row.filled) and not (is_named and header.width == 1):
            table.fail(
                row,
                f"this row is as wide as the data, but {header.place} looks like the header. Remove the rows "
                f"above the header, or pass {NO_HEADER} if all of them are data",
            )
    names = {column: normalize(cell) for column, cell in header.filled.items()}
    for row in table.rows if header.width > 1 else ():
        if {column: normalize(cell) for column, cell in row.filled.items()} == names:
            table.fail(row, "the header appears again. Remove this row")


def _refuse_possible_header(grid: Grid, name_them: str) -> None:
    """Errs towards refusing: that costs the user a flag, and a header taken for data spoils the result unseen."""
    first = next(index for index, row in enumerate(grid.rows) if row.width >= grid.width)
    below = grid.rows[first + 1 : first + HEADER_SEARCH_ROWS]
    for row in (grid.rows[first], grid.rows[0]):  # the latter may be a title
        texts = {at: normalize(cell) for at, cell in row.filled.items() if re.search(r"[^\W\d]", normalize(cell))}
        if not all(_ending(text) == "." for text in texts.values()) and all(
            _may_be_name(text, [str(other.get(at)) for other in below]) for at, text in texts.items()
        ):
            raise ValueError(
                f"{grid.name}, {row.place}: this may be a header, with the columns {_shown(row.cells)}. If so, "
                f"{name_them}. If it is a title, remove it. If it is data, pass {NO_HEADER}."
            )


def _may_be_name(text: str, below: Sequence[str]) -> bool:
    """Whether it is a short phrase, or ends unlike most of the cells below it."""
    words, ending = len(text.split()), _ending(text)
    if ending == "." or len(text) > _LONGEST_NAME:
        return words == 1 and text.endswith(".")  # an abbreviation
    is_phrase = words <= 8 and not ending and not _SENTENCE.search(text)
    return is_phrase or 2 * sum(_ending(cell) == ending for cell in below) < len(below)


def _ending(text: str) -> str:
    last = text.rstrip("\"'”’ ")[-1:]  # noqa: RUF001
    return {".": ".", "!": ".", "。": ".", "?": "?"}.get(last, "")


def _shown(names: Iterable[Any]) -> str:
    return ", ".join(repr(str(name)[:40]) for name in list(names)[:30] if name)
