"""Statements with their labels, or bare texts, from a file."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias, Unpack

from hf_icv.data.files import FileOptions, open_grid
from hf_icv.data.grid import Grid, Row, Unreadable, normalize
from hf_icv.data.labels import SPELLINGS, is_undecided, label_of, spelling
from hf_icv.data.shapes import ANSWERS, PROMPT_PARTS, QUESTIONS, STATEMENTS
from hf_icv.data.table import Reading, Table, find_table, names_in, warn_of_unread_text

_NAME_THEM = "name the columns with --text and --label, and any --question (text=, label= and question= in Python)"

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

    A label is 1, 0, or `None` where the cell is empty or holds a third value, or the file has no label column.

    Args:
        text, label: Column names, or numbers from 1. They are not needed for
            statement, text or claim, and label.
        question: A column of questions, which `text` answers. Each statement is then a `(question, answer)`.
            It is not needed for question or prompt beside answer, response or reply.
        options: `header=False`, `encoding`, `delimiter`, `sheet` and `split` settle what a file leaves open.
    """
    text, label, question = (None if name is None else str(name) for name in (text, label, question))
    reading = statements_in(open_statements(path, text, options), text, label, question, options.get("header"))
    return reading.items, reading.labels


def open_statements(path: str | os.PathLike[str], text: str | None, options: FileOptions) -> Grid:
    return open_grid(path, _recognizer(text, STATEMENTS, answers=True), options)


def read_texts(path: str | os.PathLike[str], role: str, column: str | None, options: FileOptions) -> list[str]:
    """One text a line, or the `column` that is named, or else one that is called `role` or as statements are."""
    grid = open_grid(path, _recognizer(column, (role, *STATEMENTS)), options)
    return texts_in(grid, role, column, options.get("header"))


def texts_in(grid: Grid, role: str, column: str | None, header: bool | None = None) -> list[str]:
    """The texts in `column`, or else in the one called `role`."""
    is_header = _recognizer(column, (role, *STATEMENTS))
    if header is None and column is None and _is_list_of_lines(grid):
        header = is_header(grid.rows[0])
    if header is None and (grid.width > 1 if column is None else not column.isdigit()):
        header = True  # the column has to be found by its name
    cure = f"call one {role!r}, or use a .txt file with one text a line"
    table = find_table(grid, is_header, header, cure)
    if column is None:
        known = table.unnamed or ([role] if table.has(role) else list(filter(table.has, STATEMENTS)))
        if len(known) != 1:
            table.refuse(f"has no column called {role!r}", f"Please {cure}")
        column = known[0]
        if unread := [name for name in PROMPT_PARTS if table.has(name) and name != column]:
            warnings.warn(f"{table.name} is read as bare texts, without its column {unread[0]!r}.", stacklevel=2)
    index = table.index(column)
    return [table.text(row, index, role) for row in table.rows]


def statements_in(
    grid: Grid, text: str | None, label: str | None, question: str | None, header: bool | None
) -> Reading:
    is_header = _recognizer(text, STATEMENTS, answers=True)
    if header is None and text is None and _is_list_of_lines(grid):
        header = is_header(grid.rows[0])
    if header is None and any(name is not None and not name.isdigit() for name in (text, label, question)):
        header = True
    table = find_table(grid, is_header, header, _NAME_THEM, labelled=True)
    if text is None:
        text, question = _text_columns(table, question)
        label = label or (table.unnamed[1] if len(table.unnamed) == 2 and question is None else None)
    roles = {(text_column := table.index(text)): "answer" if question else "statement"}
    statements: list[Any] = [table.text(row, text_column, roles[text_column]) for row in table.rows]
    if question is not None:
        if (question_column := table.index(question)) == text_column:
            table.refuse("would be read with one column as both question and answer", "Name the answers with --text")
        roles[question_column] = "question"
        questions = (table.text(row, question_column, "question") for row in table.rows)
        statements = list(zip(questions, statements, strict=True))
    if table.unnamed and _is_text_file(grid) and label and all(str(text)[-1].isdigit() for text in statements):
        warnings.warn(
            f"{table.name}: each line's last number is read as a label. If it is not, pass --delimiter '\\t'.",
            stacklevel=3,
        )
    labels: list[int | None] = [None] * len(statements)
    if label is None and not table.has("label"):
        _warn_of_unread_labels(table)
    else:
        roles[label_column := table.index(label or "label")] = "label"
        labels = _labels(table, label_column)
    warn_of_unread_text(table, roles, "If the statements answer that, name it with --question (question= in Python)")
    return Reading(table, roles, statements, labels)


def _labels(table: Table, column: int) -> list[int | None]:
    """A third value is no label. Without both of the others beside it, it could as well be one of them."""
    cells = [row.get(column) for row in table.rows]
    signed = {spelling(cell) for cell in cells if not is_undecided(cell)} == {"1", "-1"}
    labels = [0 if signed and spelling(cell) == "-1" else label_of(cell) for cell in cells]
    others = [
        (row, cell)
        for row, cell, label in zip(table.rows, cells, labels, strict=True)
        if label is None and cell is not None
    ]
    is_scale = len({spelling(cell) for _, cell in others if spelling(cell)[:1].isdigit()}) > 1
    in_doubt = is_scale or not {0, 1} <= set(labels)
    for row, cell in others:
        if isinstance(cell, Unreadable):
            table.fail(row, f"the label {cell.problem}")
        if in_doubt and not is_undecided(cell):
            table.fail(row, f"the label {str(cell)[:40]!r} is not {SPELLINGS}. Leave it empty if it is unknown")
    if others:
        counts = Counter(str(cell)[:40] for _, cell in others).most_common()
        listed = ", ".join(f"{count} with {value!r}" for value, count in counts[:5]) + ", and more" * (len(counts) > 5)
        warnings.warn(f"{table.name}: {len(others)} of {len(cells)} rows count as unlabelled: {listed}.", stacklevel=4)
    return labels


def _text_columns(table: Table, question: str | None) -> tuple[str, str | None]:
    """The column of the statements or the answers, and that of the questions if there are any."""
    known, answers, questions = (list(filter(table.has, names)) for names in (STATEMENTS, ANSWERS, QUESTIONS))
    if question is None and not known and len(answers) == len(questions) == 1:
        return answers[0], questions[0]
    known = list(table.unnamed[:1]) or (answers or known if question else known)
    if len(known) != 1 or len(table.unnamed) > 2:
        table.refuse("does not say which column holds the statements", f"Please {_NAME_THEM}")
    return known[0], question


def _is_list_of_lines(grid: Grid) -> bool:
    """It has no title, and seldom a header."""
    return _is_text_file(grid) and grid.width == 1


def _is_text_file(grid: Grid) -> bool:
    return Path(grid.name).suffix.lower() in (".txt", ".md")


def _recognizer(column: str | None, known: Sequence[str], *, answers: bool = False) -> Callable[[Row], bool]:
    """With `answers`, the names of a question's and an answer's columns make a header too."""
    wanted = known if column is None or column.isdigit() else (normalize(column),)

    def is_header(row: Row) -> bool:
        names = names_in(row)
        return not names.isdisjoint(wanted) or (answers and all(names & {*kind} for kind in (QUESTIONS, ANSWERS)))

    return is_header


def _warn_of_unread_labels(table: Table) -> None:
    found: dict[int, set[int | None]] = {}
    for row in table.rows:
        for column, cell in row.filled.items():
            if not is_undecided(cell):
                found.setdefault(column, set()).add(label_of(cell))
    for column in [column for column, labels in found.items() if labels == {0, 1}][:3]:
        warnings.warn(
            f"{table.name} is read without labels, but its column {table.columns[column]!r} looks like them. To use "
            "it, name it with --label (label= in Python).",
            stacklevel=4,
        )
