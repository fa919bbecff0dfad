"""Statements with their labels, or bare texts, from a file."""

import os
import re
import reprlib
import unicodedata
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, Unpack

from hf_icv.data.files import FileOptions, open_grid
from hf_icv.data.grid import Grid, Row, normalize
from hf_icv.data.table import Table, find_table, names_in

_KNOWN = ("statement", "text", "claim")
_QUESTIONS, _ANSWERS = ("question", "prompt"), ("answer", "response", "reply")
_NAME_THEM = "name the columns with --text and --label (text= and label= in Python)"
_LABELS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}

Statements: TypeAlias = tuple[list[Any], list[int | None]]
"""Texts or `(question, answer)` pairs, and for each 1, 0 or `None`."""


def read_statements(
    path: str | os.PathLike[str],
    *,
    text: str | int | None = None,
    label: str | int | None = None,
    question: str | int | None = None,
    **options: Unpack[FileOptions],
) -> Statements:
    """Read `(statements, labels)` from CSV, TSV, JSON, JSONL, Parquet, xlsx, or plain text with one a line.

    A label is 1, 0, or `None` where the cell is empty or the file has no label column.

    Args:
        text, label: Column names, or numbers from 1. They are not needed for
            statement, text or claim, and label.
        question: A column of questions, which `text` answers. Each statement is then a `(question, answer)`.
            It is not needed for question or prompt beside answer, response or reply.
        options: `header=False`, `encoding`, `delimiter` and `sheet` settle what a file leaves open.
    """
    text, label, question = (None if name is None else str(name) for name in (text, label, question))
    grid, header = _open(path, _recognizer(text, _KNOWN, answers=True), text, options)
    return statements_in(grid, text, label, question, header)


def read_texts(path: str | os.PathLike[str], role: str, column: str | None, options: FileOptions) -> list[str]:
    """One text a line, or the `column` that is named, or else one that is called `role` or as statements are."""
    grid, header = _open(path, _recognizer(column, (role, *_KNOWN)), column, options)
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
    grid: Grid, text: str | None, label: str | None, question: str | None = None, header: bool | None = None
) -> Statements:
    if header is None and any(name is not None and not name.isdigit() for name in (text, label, question)):
        header = True
    is_header = _recognizer(text, _KNOWN, answers=True)
    top = grid.rows[:1]
    if header is None and not any(map(is_header, grid.rows)) and top and _label(top[0].get(1)) is not None:
        header = False  # no column is called "1" or "true"
    table = find_table(grid, is_header, header, _NAME_THEM)
    if text is None:
        text, question = _text_columns(table, question)
        label = label or ("2" if not table.has_header and len(table.columns) == 2 and question is None else None)
    text_column = table.index(text)
    statements: list[Any] = [table.text(row, text_column, "answer" if question else "statement") for row in table.rows]
    if question is not None:
        if (question_column := table.index(question)) == text_column:
            table.refuse("would be read with one column as both question and answer", "Name the answers with --text")
        questions = (table.text(row, question_column, "question") for row in table.rows)
        statements = list(zip(questions, statements, strict=True))
    elif unread := [name for name in _QUESTIONS if table.has(name) and normalize(text) != name]:
        warnings.warn(
            f"{table.name} is read without its column {unread[0]!r}. If the texts answer it, name it with "
            "--question (question= in Python).",
            stacklevel=3,
        )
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


def _text_columns(table: Table, question: str | None) -> tuple[str, str | None]:
    """The column of the statements or the answers, and that of the questions if there are any."""
    known, answers, questions = (
        [name for name in names if table.has(name)] for names in (_KNOWN, _ANSWERS, _QUESTIONS)
    )
    if question is None and not known and len(answers) == len(questions) == 1:
        return answers[0], questions[0]
    known = (answers or known if question else known) if table.has_header else ["1"]
    if len(known) != 1 or (not table.has_header and len(table.columns) > 2):
        table.refuse("does not say which column holds the statements", f"Please {_NAME_THEM}")
    return known[0], question


def _open(
    path: str | os.PathLike[str], is_header: Callable[[Row], bool], column: str | None, options: FileOptions
) -> tuple[Grid, bool | None]:
    """The file's rows, and whether it has a header, if that is settled."""
    grid, header = open_grid(path, is_header, options), options.get("header")
    if header is None and column is None and Path(path).suffix.lower() == ".txt" and grid.width == 1:
        header = is_header(grid.rows[0])  # a list of lines has no title, and seldom a header
    return grid, header


def _recognizer(column: str | None, known: Sequence[str], *, answers: bool = False) -> Callable[[Row], bool]:
    """With `answers`, the names of a question's and an answer's columns make a header too."""
    wanted = known if column is None or column.isdigit() else (normalize(column),)

    def is_header(row: Row) -> bool:
        names = names_in(row)
        return not names.isdisjoint(wanted) or (answers and all(names & {*kind} for kind in (_QUESTIONS, _ANSWERS)))

    return is_header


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
