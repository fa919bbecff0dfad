"""Statements with their labels, or bare texts, from a file."""

import os
import re
from collections.abc import Collection
from typing import Any, Unpack

from hf_icv.data import shapes
from hf_icv.data.exchanges import Exchange, as_turns
from hf_icv.data.files import FileOptions, Readable, open_grid
from hf_icv.data.grid import LABEL_SPELLINGS, IsHeader, Unreadable, is_undecided, labels_of, normalize, spelling
from hf_icv.data.table import Reading, Table, find_table, names_in, prompt_columns, refuse_unread

_NAME_THEM = "name the columns with --text and --label, and any --question (text=, label= and question= in Python)"
_NAME_THE_QUESTION = "Name it with --question or --text, or pass --question '' to leave it out (question= in Python)"


def read_statements(
    path: str | os.PathLike[str],
    *,
    text: str | int | None = None,
    label: str | int | None = None,
    question: str | int | None = None,
    **options: Unpack[FileOptions],
) -> tuple[list[Any], list[int | None]]:
    """Read the texts that a probe is fitted on or scores, with their labels.

    Args:
        path: A `.csv`, `.tsv`, `.md`, `.json`, `.jsonl`, `.xlsx` or `.parquet` file, or a `.txt` with one text a line.
        text: The column of statements, by name or by number from 1. It is not needed for the usual names, such as
            statement, text, claim or messages.
        label: The column of labels, unless it is called label. `""` says that there is none.
        question: The column of questions that the texts answer. It is not needed for question or prompt beside
            answer, response or reply. `""` says that there is none.
        **options: For a file that could be read in more than one way. `header=False` says that the first row is data.
            `encoding` and `delimiter` replace those that are detected. `sheet` names a sheet of a workbook that has
            several. `split` names a split of a JSON file that has several, and is `"train"` by default.

    Returns:
        A list of statements and a list of labels. A statement is a text, a `(question, answer)` if there is a column of
        questions, or a list of OpenAI's messages in a file of chats. A label is 1, 0, or `None` if its cell is empty
        or says "unknown" or the like, or if the file has no labels.
    """
    text, label, question = (None if name is None else str(name) for name in (text, label, question))
    reading = statements_in(path, text, label, question, options)
    return reading.items, reading.labels


def read_negations(
    path: str | os.PathLike[str],
    *,
    text: str | int | None = None,
    label: str | int | None = None,
    **options: Unpack[FileOptions],
) -> dict[str, Any]:
    """Read statements as `read_statements` does, with any columns that are called negation and group.

    Returns:
        The `statements`, `labels`, `negations` and `groups` of `fit_probe`, by name. A missing column gives `None`.
    """
    text, label = (None if name is None else str(name) for name in (text, label))
    reading = statements_in(path, text, label, None, options)
    return {"statements": reading.items, "labels": reading.labels, **negations_in(reading)}


def negations_in(reading: Reading) -> dict[str, list[str | None] | None]:
    """The `negations` and `groups`, with `None` for an empty cell."""
    table = reading.table

    def column(names: Collection[str], role: str) -> list[str | None] | None:
        found = [at for at in map(table.index, filter(table.has, names)) if at not in reading.roles]
        if role == "negation":  # A column of single words, such as yes and no, only says which are negated.
            found = [
                at
                for at in found
                if any(re.search(r"\S\s+\S|[.!\u3002]$", str(cell)) for cell in table.cells.get(at, []))
            ]
        if len(found) > 1:
            table.refuse(f"has more than one column of {role}s", "Keep one")
        cells = [(row, row.filled.get(found[0])) for row in table.rows] if found else []
        return [cell if cell is None else table.as_text(row, cell, role).strip() for row, cell in cells] or None

    return {"negations": column(shapes.NEGATIONS, "negation"), "groups": column(["group"], "group")}


def texts_in(file: Readable, role: str, column: str | None, options: FileOptions) -> list[Any]:
    """The texts in `column`, or else in one that is called `role` or as statements are. Prompts may be chats."""
    is_header = _text_header(column, role)
    grid, header = open_grid(file, is_header, options), options.get("header")
    cure = f"call one {role!r}, or use a .txt file with one text a line"
    if header is None and column is None and grid.width > 1:
        header = True  # the column has to be found by its name
    table = find_table(grid, is_header, header, cure, [column])
    known = table.unnamed or ([role] if table.has(role) else list(filter(table.has, shapes.STATEMENTS)))
    named = column or (known[0] if len(known) == 1 else None)
    parts = prompt_columns(table, named, ()) if role == "prompt" else {table.index(named): role} if named else {}
    if not parts:
        table.refuse(f"has no column called {role!r}", f"Please {cure}")
    if role != "prompt" and Exchange(table, table.rows[0], {}).turns(table.rows[0].get(min(parts)), role):
        table.refuse(f"holds chats, and a {role} is a bare text", "Give chats as a file of pairs")
    exchanges = (Exchange(table, row, parts) for row in table.rows)
    texts = [each.request() if role == "prompt" else table.text(each.row, min(parts), role) for each in exchanges]
    if column is None:
        hint = shapes.CONTEXT_HINT if role == "prompt" else shapes.PROMPT_HINT
        refuse_unread(table, parts, texts, hint, f"Only the {role}s would be read, so put it in them, or remove it")
    return texts if all(isinstance(text, str) for text in texts) else list(map(as_turns, texts))


def statements_in(
    file: Readable, text: str | None, label: str | None, question: str | None, options: FileOptions
) -> Reading:
    """`read_statements`, with the table and the role of each column."""
    is_header = _text_header(text, "statement")
    grid = open_grid(file, is_header, options)
    table = find_table(grid, is_header, options.get("header"), _NAME_THEM, [text, label, question])
    if text is None and label is None and not question and len(table.unnamed) == 2:
        label = table.unnamed[1]
    column = table.index(text or _text_column(table, question))
    name = table.names[column]
    is_reply = name in (*shapes.ANSWERS, *shapes.COMPLETIONS)
    is_chat = bool(Exchange(table, table.rows[0], {}).turns(table.rows[0].get(column), name))
    parts = prompt_columns(table, question, [column]) if question or is_chat or (is_reply and text is None) else {}
    if column in parts:
        table.refuse("would be read with one column as both question and answer", "Name the answers with --text")
    statements = [Exchange(table, row, parts).statement(row.get(column), name) for row in table.rows]
    if parts and any(isinstance(each, list) for each in statements):  # some rows may lack a system prompt
        statements = [as_turns(each) for each in statements]
    roles = dict.fromkeys(parts, "question") | {column: "answer" if parts and not is_chat else "statement"}
    labels: list[int | None] = [None] * len(statements)
    if label or (label is None and table.has("label")):
        roles[label_column := table.index(label or "label")] = "label"
        labels = _labels(table, label_column)
    elif label is None:
        _refuse_unread_labels(table, roles)
    if question is None:
        lacks_half = as_turns(statements[0])[-1]["role"] != "assistant" if is_chat else is_reply and not parts
        hint = "" if lacks_half else shapes.CONTEXT_HINT if parts or is_chat else shapes.PROMPT_HINT
        refuse_unread(table, roles, statements, hint, _NAME_THE_QUESTION)
    return Reading(table, roles, statements, labels)


def _labels(table: Table, column: int) -> list[int | None]:
    labels = labels_of([row.get(column) for row in table.rows])
    one_class = len(set(labels) - {None}) == 1
    for row, label in zip(table.rows, labels, strict=True):
        if isinstance(cell := row.get(column), Unreadable):
            table.fail(row, f"the label {cell.problem}")
        if label is None and not is_undecided(cell, both_classes=not one_class):
            cure = "Leave it empty if it is unknown, or read no labels with --label '' (label='' in Python)"
            table.fail(row, f"the label {str(cell)[:40]!r} is not {LABEL_SPELLINGS}. {cure}")
    return labels


def _refuse_unread_labels(table: Table, used: Collection[int]) -> None:
    """A column may be the labels by its name, by holding both classes, or by splitting the rows between two words."""
    for at, cells in table.cells.items():
        name, values = table.names[at], {spelling(cell) for cell in cells if not is_undecided(cell)}
        is_note = len(table.cells) > 2 and re.search(shapes.NOTE_HINT, name)
        splits = len(values) == 2 and len(cells) > 3 and at not in used and not is_note
        looks_so = splits or (len(values) <= 3 and {0, 1} <= set(labels_of(list(values))))
        if re.search(shapes.LABEL_HINT, name) or (looks_so and not re.search(shapes.NO_LABEL_HINT, name)):
            cure = "Name it with --label, or pass --label '' if there are none (label= in Python)"
            table.refuse(f"has the column {table.columns[at]!r}, which may be the labels", cure)


def _text_column(table: Table, question: str | None) -> str:
    replies = (shapes.ANSWERS, shapes.COMPLETIONS)
    kinds = (*replies, shapes.STATEMENTS, shapes.CHATS) if question else (shapes.STATEMENTS, *replies, shapes.CHATS)
    known = table.unnamed[:1] or next(filter(None, (list(filter(table.has, names)) for names in kinds)), [])
    if len(known) != 1 or len(table.unnamed) > 2:
        table.refuse("does not say which column holds the statements", f"Please {_NAME_THEM}")
    return known[0]


def _text_header(column: str | None, role: str) -> IsHeader:
    """What tells a header: the `column` that is named, a known one, or a prompt's beside a reply's."""
    known = (role, *shapes.STATEMENTS, *shapes.CHATS, *shapes.REQUESTS * (role == "prompt"))
    wanted = known if column is None or column.isdigit() else (normalize(column),)
    both = (shapes.PROMPT_PARTS, (*shapes.ANSWERS, *shapes.COMPLETIONS))
    return lambda row: not (names := names_in(row)).isdisjoint(wanted) or not any(map(names.isdisjoint, both))
