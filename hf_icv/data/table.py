"""Find a grid's header and the columns of its prompts, and refuse what may be read in two ways."""

import re
import reprlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

from hf_icv.data import shapes
from hf_icv.data.grid import HEADER_SEARCH_ROWS, Grid, IsHeader, Row, Unreadable, normalize, spelling
from hf_icv.data.text import MAX_FIELD_CHARACTERS

NO_HEADER = "--no-header (header=False in Python)"

_LONGEST_NAME = 100
_HEADING = re.compile(r"\w+( \w+)?|[\w ]{1,30}:")
_SENTENCE = re.compile(r"^(?!what\b|how\b)[^(]*\b(i|you|he|she|it|we|they|this|that|is|are|was|were|am)\b")

_IDENTIFIER = re.compile(r"[\w:/#-]+(\.[\w:/#-]+)*", re.ASCII)
_PROSE = re.compile(r"[^\W\d]\S*\s+[^\W\d]\S*\s+\S|\w[.!?\u3002]$|[\u0e00-\u0eff\u3040-\u9fff]{3}")
"""Three words, a sentence's end, or a script with no spaces."""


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
    grid: Grid, is_header: IsHeader, header: bool | None, name_them: str, named: Sequence[str | None] = ()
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


def prompt_columns(table: Table, named: str | None, taken: Collection[int]) -> dict[int, str]:
    """Each with the name of the part that it holds. `named` is the request's column, or "" for no columns at all."""
    if named == "":
        return {}
    column = None if named is None else table.index(named)
    requests = () if named else ("prompt",) if table.has("prompt") else shapes.REQUESTS
    names = filter(table.has, (*shapes.TOOLS, *shapes.SYSTEM, *shapes.HISTORY, *requests))
    parts = {table.index(name): name for name in names if table.names.index(name) not in (*taken, column)}
    parts = {at: name for at, name in parts.items() if name == "prompt" or not _holds_identifiers(table, at, name)}
    return parts if column is None else parts | {column: "prompt"}


def refuse_unread(table: Table, used: Collection[int], read: Sequence[Any], hint: str, cure: str) -> None:
    """Refuse a column that may belong to the prompts: its name matches `hint`, and its text is not in what was `read`.

    The empty hint also matches any column of mostly prose, except notes and those named like a used one.
    """
    kinds = {table.names[at].rstrip("0123456789 ") for at in used} - {""}
    for at, cells in table.cells.items():
        name = table.names[at]
        if at in used or (not hint and name.rstrip("0123456789 ") in kinds):
            continue
        if re.search(shapes.NOTE_HINT, name):
            ends = ("?", ".") if name == "source" else "?"  # as in translation
            may_belong = not hint and 2 * sum(str(cell).endswith(ends) for cell in cells) > len(read)
        elif re.search(hint or shapes.PROMPT_HINT, name):
            may_belong = not all(map(_IDENTIFIER.fullmatch, map(str, cells)))
        else:
            may_belong = not hint and 2 * sum(map(_is_prose, cells)) > len(read)
        may_belong |= name in (*shapes.REQUESTS, *shapes.MEDIA)
        if may_belong and not all(map(_occurs, (row.get(at) or "" for row in table.rows), read)):
            table.refuse(f"has the column {table.columns[at] or at + 1!r}, which may belong to the prompts", cure)


def has_unread_meaning(name: str, value: Any) -> bool:
    """Whether a record's field says more than an identifier, a score or a note does."""
    name = normalize(name)
    return name in shapes.UNREADABLE or (_is_prose(value) and not re.search(shapes.NOTE_HINT, name))


def _holds_identifiers(table: Table, column: int, name: str) -> bool:
    """Such as the numbers of questions, or the names of the systems that wrote the replies."""
    cells = list(map(str, table.cells.get(column, ())))
    if name in shapes.REQUESTS and (not re.search(r"\d", "".join(cells)) or table.has("instruction")):
        return False  # a request may be one word, and an instruction's input may be a number
    return bool(cells) and all(map(_IDENTIFIER.fullmatch, cells))


def _is_prose(cell: Any) -> bool:
    if isinstance(cell, dict | list):
        return any(map(_is_prose, cell.values() if isinstance(cell, dict) else cell))
    return isinstance(cell, str) and bool(_PROSE.search(cell[:200]))


def _occurs(cell: Any, item: Any) -> bool:
    """Data sets repeat a prompt in several columns."""
    if isinstance(item, dict | list | tuple):
        return cell == item or any(_occurs(cell, each) for each in (item.values() if isinstance(item, dict) else item))
    return isinstance(cell, str) and isinstance(item, str) and cell.strip() in item
