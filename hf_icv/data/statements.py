"""Statements with their labels, or bare texts, from a file."""

import os
import re
import reprlib
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Unpack

from hf_icv.data.files import FileOptions, open_grid
from hf_icv.data.grid import Grid, Row, normalize
from hf_icv.data.table import Table, find_table, names_in

_KNOWN = ("statement", "text", "claim")
_NAME_THEM = "name the columns with --text and --label (text= and label= in Python)"
_LABELS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}


def read_statements(
    path: str | os.PathLike[str],
    *,
    text: str | int | None = None,
    label: str | int | None = None,
    **options: Unpack[FileOptions],
) -> tuple[list[str], list[int | None]]:
    """Read `(statements, labels)` from CSV, TSV, JSON, JSONL, Parquet, xlsx, or plain text with one a line.

    A label is 1, 0, or `None` where the cell is empty or the file has no label column.

    Args:
        text, label: Column names, or numbers from 1. They are not needed for
            statement, text or claim, and label.
        options: `header=False`, `encoding`, `delimiter` and `sheet` settle what a file leaves open.
    """
    text, label = (None if name is None else str(name) for name in (text, label))
    grid, header = _open(path, text, _KNOWN, options)
    return statements_in(grid, text, label, header)


def read_texts(path: str | os.PathLike[str], role: str, column: str | None, options: FileOptions) -> list[str]:
    """One text a line, or the `column` that is named, or else one that is called `role` or as statements are."""
    grid, header = _open(path, column, (role, *_KNOWN), options)
    return texts_in(grid, role, column, header)


def texts_in(grid: Grid, role: str, column: str | None, header: bool | None = None) -> list[str]:
    """The texts in `column`, or else in the one called `role`."""
    if header is None and (grid.width > 1 if column is None else not column.isdigit()):
        header = True  # the column has to be found by its name
    cure = f"call one {role!r}, or use a .txt file with one text a line"
    table = find_table(grid, _recognizer(column, (role, *_KNOWN)), header, cure)
    if column is None:
        known = [role] if table.has(role) else [name for name in _KNOWN if table.has(name)]
        known = known if table.has_header else table.columns
        if len(known) != 1:
            table.refuse(f"has no column called {role!r}", f"Please {cure}")
        column = known[0]
    index = table.index(column)
    return [table.text(row, index, role) for row in table.rows]


def statements_in(
    grid: Grid, text: str | None, label: str | None, header: bool | None = None
) -> tuple[list[str], list[int | None]]:
    """The statements, and for each 1, 0 or `None`."""
    if header is None and any(name is not None and not name.isdigit() for name in (text, label)):
        header = True
    is_header = _recognizer(text, _KNOWN)
    top = grid.rows[:1]
    if header is None and not any(map(is_header, grid.rows)) and top and _label(top[0].get(1)) is not None:
        header = False  # no column is called "1" or "true"
    table = find_table(grid, is_header, header, _NAME_THEM)
    if text is None:
        known = [name for name in _KNOWN if table.has(name)] if table.has_header else ["1"]
        if len(known) != 1 or (not table.has_header and len(table.columns) > 2):
            table.refuse("does not say which column holds the statements", f"Please {_NAME_THEM}")
        text = known[0]
        label = label or ("2" if not table.has_header and len(table.columns) == 2 else None)
    text_column = table.index(text)
    statements = [table.text(row, text_column, "statement") for row in table.rows]
    if label is None and not table.has("label"):
        _warn_of_unread_labels(table, text_column)
        return statements, [None] * len(statements)

    label_column = table.index(label or "label")
    labels = [_label(row.get(label_column)) for row in table.rows]
    for row, value in zip(table.rows, labels, strict=True):
        if value is None and (cell := row.get(label_column)) is not None:
            table.fail(
                row, f"the label {reprlib.repr(cell)} is not 1/0, true/false or yes/no. Leave it empty if it is unknown"
            )
    return statements, labels


def _open(
    path: str | os.PathLike[str], column: str | None, known: Sequence[str], options: FileOptions
) -> tuple[Grid, bool | None]:
    """The file's rows, and whether it has a header, if that is settled."""
    is_header, header = _recognizer(column, known), options.get("header")
    grid = open_grid(path, is_header, options)
    if header is None and column is None and Path(path).suffix.lower() == ".txt" and grid.width == 1:
        header = is_header(grid.rows[0])  # a list of lines has no title, and seldom a header
    return grid, header


def _recognizer(column: str | None, known: Sequence[str]) -> Callable[[Row], bool]:
    wanted = known if column is None or column.isdigit() else (normalize(column),)
    return lambda row: not names_in(row).isdisjoint(wanted)


def _label(cell: Any) -> int | None:
    text = unicodedata.normalize("NFKC", str(cell)).strip().casefold()
    return _LABELS.get(re.sub(r"(?<=^[01])([.,]0+)?(e[+-]?0+)?$", "", text))


def _warn_of_unread_labels(table: Table, text_column: int) -> None:
    for column, name in enumerate(table.columns):
        cells = [cell for row in table.rows if (cell := row.get(column)) is not None]
        if column != text_column and {_label(cell) for cell in cells} == {0, 1}:
            warnings.warn(
                f"{table.name} is read without labels, but its column {name!r} looks like them. To use it, "
                "name it with --label (label= in Python).",
                stacklevel=4,
            )
