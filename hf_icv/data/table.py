"""Find a grid's header, or make sure that it has none."""

import re
import reprlib
import statistics
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

from hf_icv.data.delimited import HEADER_SEARCH_ROWS
from hf_icv.data.grid import Grid, Row, Unreadable, normalize
from hf_icv.data.labels import is_plain_label, is_undecided, label_of
from hf_icv.data.shapes import PROMPT_PARTS
from hf_icv.data.text import MAX_FIELD_CHARACTERS

NO_HEADER = "--no-header (header=False in Python)"

_NAME_WORDS = re.compile(
    r"\b(text|sentence|statement|claim|version|original|rewrite|rewritten|input|output|source|target|before|after"
    r"|column|example|response|reply|style|label)s?\b"
)
_ABOUT_TEXT = re.compile(
    rf"{_NAME_WORDS.pattern}|\b(say|said|write|wrote|written|read|sound|worded|wording|phrased?|put it|instead|true)\b"
)
_PROSE = re.compile(r"\S\s+\S+\s+\S|[\u0e00-\u0eff\u3040-\u9fff]{3}")  # three words, or a script with no spaces
_SENTENCE_WORDS = re.compile(r"^(?!what\b).*\b(i|you|he|she|it|we|they|this|that|is|are|was|were|am)\b")


@dataclass(frozen=True)
class Table:
    """Rows under column names. Without a header, the columns are called 1, 2 and so on."""

    name: str
    columns: list[str]
    rows: list[Row]
    unnamed: Sequence[str] = ()
    """Without a header, the columns that hold data."""

    @cached_property
    def places(self) -> dict[str, list[int]]:
        """The columns of each normalized name."""
        places: dict[str, list[int]] = {}
        for index, name in enumerate(self.columns):
            places.setdefault(normalize(name), []).append(index)
        return places

    def has(self, column: str) -> bool:
        return normalize(column) in self.places

    def index(self, column: str) -> int:
        found = self.places.get(normalize(column), [])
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
    grid: Grid, is_header: Callable[[Row], bool], header: bool | None, name_them: str, *, labelled: bool = False
) -> Table:
    """`name_them` tells the user how to name the columns, should the first row be a header of unknown names.

    If `labelled`, the second column may hold labels.
    """
    if not grid.rows:
        raise ValueError(f"{grid.name} has no rows.")
    if header is not False and (table := _under_pandas_numbers(grid)):
        return _checked(table)
    if grid.columns is not None:
        return _checked(Table(grid.name, grid.columns, grid.rows))
    top = grid.rows[:HEADER_SEARCH_ROWS]
    found = None if header is False else next((index for index, row in enumerate(top) if is_header(row)), None)
    if found is None and header:
        found = next((index for index, row in enumerate(top) if row.width >= grid.width), 0)

    if found is None:
        if header is None:
            _refuse_possible_header(grid, name_them, labelled)
        return _checked(Table(grid.name, _numbers(grid.width), grid.rows, _numbers(grid.width)))
    names = grid.rows[found]
    table = Table(grid.name, [str(cell or "") for cell in names.cells], grid.rows[found + 1 :])
    _check_around_header(table, grid.rows[:found], names)
    return _checked(table)


def warn_of_unread_text(table: Table, used: Collection[int], cure: str) -> None:
    """Name the other columns in which most cells are sentences or chats, and those that are called as prompts are."""
    lead: Counter[int] = Counter()
    for row in table.rows:
        for column, cell in row.filled.items():
            lead[column] += 1 if is_text(cell) else -1
    texts = {*+lead, *(column for column in lead if normalize(table.columns[column]) in PROMPT_PARTS)}
    if unread := [table.columns[column] or column + 1 for column in sorted(texts) if column not in used]:
        warnings.warn(f"{table.name} is read without its text in {_shown(unread)}. {cure}.", stacklevel=2)


def is_text(cell: Any) -> bool:
    if isinstance(cell, dict):
        return any(is_text(value) for value in cell.values() if not isinstance(value, dict))
    if isinstance(cell, list):
        return bool(cell) and isinstance(cell[0], dict)
    return isinstance(cell, str) and bool(_ends_sentence(cell) or _PROSE.search(cell[:200]))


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


def _checked(table: Table) -> Table:
    for row in table.rows:
        if row.width > len(table.columns):
            table.fail(
                row,
                f"there are {row.width} fields for {len(table.columns)} columns. If a text holds the "
                "delimiter, put the text in quotes; if this is a further column, give it a name",
            )
    return table


def _check_around_header(table: Table, above: Sequence[Row], header: Row) -> None:
    if not table.rows:
        raise ValueError(f"{table.name} has a header and no rows below it.")
    for row in above:
        if 1 < header.width <= len(row.filled):
            table.fail(
                row,
                f"this row is as wide as the data, but {header.place} looks like the header. Remove the rows "
                f"above the header, or pass {NO_HEADER} if all of them are data",
            )
    if above and (header.width == 1 or any(_ends_sentence(str(row.get(0))) for row in above)):
        warnings.warn(
            f"{table.name}: {header.place} is read as the header, and what is above it is skipped as a title. If it "
            f"is data, move the header up, or pass {NO_HEADER}.",
            stacklevel=5,
        )
    names = {column: normalize(cell) for column, cell in header.filled.items()}
    for row in table.rows if header.width > 1 else ():
        if {column: normalize(cell) for column, cell in row.filled.items()} == names:
            table.fail(row, "the header appears again. Remove this row")


def _refuse_possible_header(grid: Grid, name_them: str, labelled: bool) -> None:
    first = next(index for index, row in enumerate(grid.rows) if row.width >= grid.width)
    row, others = grid.rows[first], grid.rows[first + 1 : first + HEADER_SEARCH_ROWS]
    if labelled and is_plain_label(grid.rows[0].get(1)):  # no column is called "1" or "true"
        return
    asks = _only_it_asks(row, others)
    if (
        _may_be_names(row, others)
        or _names_labels(row, others)
        or (asks and any(map(_ABOUT_TEXT.search, names_in(row))))
    ):
        raise ValueError(
            f"{grid.name}, {row.place}: this may be a header, with the columns {_shown(row.cells)}. If so, "
            f"{name_them}. If it is data, pass {NO_HEADER}."
        )
    if asks:
        warnings.warn(
            f"{grid.name}, {row.place} is read as data, though it alone is all questions. If it is a header, "
            f"{name_them}.",
            stacklevel=2,
        )


def _only_it_asks(row: Row, others: Sequence[Row]) -> bool:
    """As the header of a form's answers does."""

    def asks(each: Row) -> bool:
        return all(str(cell).endswith("?") for cell in each.filled.values())

    return bool(others) and asks(row) and not any(map(asks, others))


def _names_labels(row: Row, others: Sequence[Row]) -> bool:
    """Whether a cell that is no label stands above a column of labels."""
    for column, cell in row.filled.items():
        below = [label_of(other.get(column)) for other in others if not is_undecided(other.get(column))]
        if below and None not in below and label_of(cell) is None and not is_undecided(cell):
            return isinstance(cell, str) and (cell.endswith("?") or len(set(below)) > 1)
    return False


def _may_be_names(row: Row, others: Sequence[Row]) -> bool:
    """Errs towards yes: asking costs the user a flag, and a header taken for data spoils the result unseen."""
    names = list(map(normalize, row.cells))
    if any(map(_NAME_WORDS.fullmatch, names)) and all(len(name.split()) <= 2 for name in names):
        return True  # even if another ends in a full stop, as an abbreviation does
    verdicts = []
    for column, cell in row.filled.items():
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
