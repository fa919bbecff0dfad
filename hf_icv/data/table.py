"""Find a grid's header, or make sure that it has none."""

import re
import reprlib
import statistics
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from hf_icv.data.delimited import HEADER_SEARCH_ROWS
from hf_icv.data.grid import Grid, Row, normalize
from hf_icv.data.text import MAX_FIELD_CHARACTERS

NO_HEADER = "--no-header (header=False in Python)"

_NAME_WORDS = re.compile(
    r"\b(text|sentence|statement|claim|version|original|rewrite|rewritten|input|output|source|target|before|after"
    r"|column|example|response|reply|style|label)s?\b"
)
_SENTENCE_WORDS = re.compile(r"^(?!what\b).*\b(i|you|he|she|it|we|they|this|that|is|are|was|were|am)\b")


@dataclass(frozen=True)
class Table:
    """Rows under column names. Without a header, the columns are called 1, 2 and so on."""

    name: str
    columns: list[str]
    rows: list[Row]
    has_header: bool

    def has(self, column: str) -> bool:
        return normalize(column) in map(normalize, self.columns)

    def index(self, column: str) -> int:
        found = [index for index, name in enumerate(self.columns) if normalize(name) == normalize(column)]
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


def names_in(row: Row) -> set[str]:
    return set(map(normalize, row.cells))


def find_table(grid: Grid, is_header: Callable[[Row], bool], header: bool | None, name_them: str) -> Table:
    """`name_them` tells the user how to name the columns, should the first row be a header of unknown names."""
    if not grid.rows:
        raise ValueError(f"{grid.name} has no rows.")
    if grid.columns is not None:
        return Table(grid.name, grid.columns, grid.rows, True)
    top = grid.rows[:HEADER_SEARCH_ROWS]
    found = None if header is False else next((index for index, row in enumerate(top) if is_header(row)), None)
    if found is None and header:
        found = next((index for index, row in enumerate(top) if len(row.cells) >= grid.width), 0)

    if found is None:
        if header is None:
            _refuse_possible_header(grid, name_them)
        table = Table(grid.name, [str(number + 1) for number in range(grid.width)], grid.rows, False)
    else:
        names = grid.rows[found]
        table = Table(grid.name, [str(cell or "") for cell in names.cells], grid.rows[found + 1 :], True)
        _check_around_header(table, grid.rows[:found], names)
    for row in table.rows:
        if len(row.cells) > len(table.columns):
            table.fail(
                row,
                f"there are {len(row.cells)} fields for {len(table.columns)} columns. If a text holds the "
                "delimiter, put the text in quotes; if this is a further column, give it a name",
            )
    return table


def _check_around_header(table: Table, above: Sequence[Row], header: Row) -> None:
    if not table.rows:
        raise ValueError(f"{table.name} has a header and no rows below it.")
    for row in above:
        if 1 < len(header.cells) <= sum(cell is not None for cell in row.cells):
            table.fail(
                row,
                f"this row is as wide as the data, but {header.place} looks like the header. Remove the rows "
                f"above the header, or pass {NO_HEADER} if all of them are data",
            )
    if above and (len(header.cells) == 1 or any(_ends_sentence(str(row.cells[0])) for row in above)):
        warnings.warn(
            f"{table.name}: {header.place} is read as the header, and what is above it is skipped as a title. If it "
            f"is data, move the header up, or pass {NO_HEADER}.",
            stacklevel=5,
        )
    for row in table.rows:
        if len(header.cells) > 1 and list(map(normalize, row.cells)) == list(map(normalize, header.cells)):
            table.fail(row, "the header appears again. Remove this row")


def _refuse_possible_header(grid: Grid, name_them: str) -> None:
    first = next(index for index, row in enumerate(grid.rows) if len(row.cells) >= grid.width)
    row = grid.rows[first]
    if _may_be_names(row, grid.rows[first + 1 : first + HEADER_SEARCH_ROWS]):
        raise ValueError(
            f"{grid.name}, {row.place}: this may be a header, with the columns {_shown(row.cells)}. If so, "
            f"{name_them}. If it is data, pass {NO_HEADER}."
        )


def _may_be_names(row: Row, others: Sequence[Row]) -> bool:
    """Errs towards yes: asking costs the user a flag, and a header taken for data spoils the result unseen."""
    names = list(map(normalize, row.cells))
    if any(map(_NAME_WORDS.fullmatch, names)) and all(len(name.split()) <= 2 for name in names):
        return True  # even if another ends in a full stop, as an abbreviation does
    verdicts = []
    for column, cell in enumerate(row.cells):
        if not isinstance(cell, str):
            continue
        name, below = normalize(cell), [str(other.get(column) or "") for other in others]
        words = len(name.split())
        if _ends_sentence(name) and not (name.endswith("?") and words <= 2):
            verdicts.append(False)
            continue
        unlike_the_rest = bool(below) and (
            all(map(_ends_sentence, below)) or statistics.median(map(len, below)) > 2 * len(name)
        )
        named = _NAME_WORDS.search(name) or unlike_the_rest or (words <= 4 and not _SENTENCE_WORDS.search(name))
        verdicts.append(words <= 8 and bool(named))
    return bool(verdicts) and all(verdicts)


def _ends_sentence(text: str) -> bool:
    return text.rstrip("\"'”’ ").endswith((".", "!", "?", "。"))  # noqa: RUF001


def _shown(names: Iterable[Any]) -> str:
    return ", ".join(repr(str(name)[:40]) for name in list(names)[:30] if name)
