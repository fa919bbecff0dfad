"""Questions with their accepted answers, from a file."""

import ast
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Unpack

from hf_icv.data import shapes
from hf_icv.data.exchanges import Exchange
from hf_icv.data.files import FileOptions, Readable, open_grid
from hf_icv.data.grid import Row
from hf_icv.data.table import Table, find_table, names_in, prompt_columns, refuse_unread

_NAME_THEM = "name the columns with --question and --text (question= and answers= in Python)"


def read_questions(
    path: str | os.PathLike[str],
    *,
    question: str | int | None = None,
    answers: str | int | None = None,
    **options: Unpack[FileOptions],
) -> tuple[list[Any], list[list[str]]]:
    """Read what an answer probe is fitted on.

    Args:
        path: A file of any kind that `read_statements` takes.
        question: The column of questions, by name or by number from 1, unless it is called question or prompt.
        answers: The column of accepted answers, unless it is called answers or answer. A cell holds a list, or one
            text, or several with `|` between them.
        **options: As for `read_statements`.

    Returns:
        A list of questions, and for each a list of its accepted answers.
    """
    question, answers = (None if name is None else str(name) for name in (question, answers))
    return questions_in(path, question, answers, options)


def questions_in(
    file: Readable, question: str | None, answers: str | None, options: FileOptions
) -> tuple[list[Any], list[list[str]]]:
    def is_header(row: Row) -> bool:
        return not any(map(names_in(row).isdisjoint, (shapes.PROMPT_PARTS, shapes.ACCEPTED)))

    grid = open_grid(file, is_header, options)
    table = find_table(grid, is_header, options.get("header"), _NAME_THEM, [question, answers])
    if len(table.unnamed) == 2 and not (question or answers):
        question, answers = table.unnamed
    columns = list(map(table.index, [answers] if answers else filter(table.has, shapes.ACCEPTED)))
    if not columns or not (parts := prompt_columns(table, question, columns)) or not parts.keys().isdisjoint(columns):
        table.refuse("does not say which columns hold the questions and their answers", f"Please {_NAME_THEM}")
    questions = [Exchange(table, row, parts).request() for row in table.rows]
    if question is None:
        refuse_unread(
            table, [*parts, *columns], questions, shapes.CONTEXT_HINT, "Put it in the questions, or remove it"
        )
    return questions, [_accepted(table, row, columns) for row in table.rows]


def _accepted(table: Table, row: Row, columns: list[int]) -> list[str]:
    listed = [each for column in columns for each in _listed(table, row, row.get(column))]
    filled = [each for each in listed if each is not None and str(each).strip()]
    texts = (table.as_text(row, each, "answer").strip() for each in filled or [None])
    return [re.sub(r"^(-?\d+)\.0$", r"\1", text) for text in texts]  # as pandas writes whole numbers


def _listed(table: Table, row: Row, cell: Any) -> list[Any]:
    if isinstance(cell, str) and re.match(r"""\s*[\[{]\s*["']|\s*\[[\d\s,.-]*\]\s*$""", cell):
        cell = _unprinted(table, row, cell.strip())
    if isinstance(cell, Mapping):  # as in TriviaQA and SQuAD
        inside = [cell[key] for key in ("value", "aliases", "text") if key in cell]
        return [each for value in inside for each in _listed(table, row, value)] or [cell]
    return cell.split("|") if isinstance(cell, str) else cell if isinstance(cell, list) else [cell]


def _unprinted(table: Table, row: Row, cell: str) -> Any:
    """A list that JSON or pandas wrote into a text cell. Python would join NumPy's texts, which have no commas."""
    for parse in () if re.search(r"""[^,\[{:\s]["']\s+["']""", cell) else (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    table.fail(
        row, "the answers begin as a list, but cannot be read as one. Write them as JSON, or with | between them"
    )
