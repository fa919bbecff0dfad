"""`read_pairs`: demonstrations from a file."""

import ast
import json
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Unpack

from hf_icv.data.files import FileOptions, open_grid
from hf_icv.data.grid import Grid, Row, normalize
from hf_icv.data.table import Table, find_table, names_in

_KNOWN = (("source", "target"), ("before", "after"), ("negative", "positive"), ("rejected", "chosen"))
_NAME_THEM = "name the columns with --source and --target (source= and target= in Python)"


def read_pairs(
    path: str | os.PathLike[str],
    *,
    source: str | int | None = None,
    target: str | int | None = None,
    prompt: str | int | None = None,
    **options: Unpack[FileOptions],
) -> list[tuple[Any, ...]]:
    """Read `(source, target)` or `(prompt, source, target)` tuples from CSV, TSV, JSON, JSONL, Parquet or xlsx.

    Args:
        source, target, prompt: Column names, or numbers from 1. They are not needed
            for source/target, before/after, negative/positive, rejected/chosen, or two columns with no header.
        options: `header=False`, `encoding`, `delimiter` and `sheet` settle what a file leaves open.
    """
    source, target, prompt = (None if name is None else str(name) for name in (source, target, prompt))
    grid = open_grid(path, _recognizer(source, target), options)
    return pairs_in(grid, source, target, prompt, options.get("header"))


def pairs_in(
    grid: Grid, source: str | None, target: str | None, prompt: str | None, header: bool | None = None
) -> list[tuple[Any, ...]]:
    """The pairs in the columns named, or else in those of known names."""
    if grid.columns is None and grid.rows and max(len(row.cells) for row in grid.rows) == 1:
        raise ValueError(
            f"{grid.name} has one text a line, so it holds no pairs. For unpaired examples, give two such files "
            "as --sources and --targets (in Python, read each with read_statements)."
        )
    if header is None and source is not None and not source.isdigit():
        header = True
    table = find_table(grid, _recognizer(source, target), header, _NAME_THEM)
    if source is None or target is None:
        source, target = _known_columns(table, source, target)
    columns = table.index(source), table.index(target)
    if prompt is None and table.has("prompt") and table.index("prompt") not in columns:
        prompt = "prompt"
    prompt_column = None if prompt is None else table.index(prompt)
    if len({*columns, prompt_column}) < 3:
        table.refuse("cannot give one column two roles", "Name a different one for each")
    pairs = [_pair(table, row, prompt_column, *columns) for row in table.rows]
    if len(set(map(len, pairs))) > 1:
        first = next(row for row, pair in zip(table.rows, pairs, strict=True) if len(pair) == 2)
        warnings.warn(
            f"{table.name}, {first.place}: this row has no prompt, though others have. Such rows are read as "
            "texts on their own, and not as replies.",
            stacklevel=3,
        )
    return pairs


def _recognizer(source: str | None, target: str | None) -> Callable[[Row], bool]:
    if (source is None) != (target is None):
        raise ValueError("Name both the source and the target column. The direction is never guessed.")
    wanted = _KNOWN if source is None or source.isdigit() else [(normalize(source), normalize(target))]
    return lambda row: any(set(names) <= names_in(row) for names in wanted)


def _known_columns(table: Table, source: str | None, target: str | None) -> tuple[str, str]:
    if not table.has_header and len(table.columns) == 2:
        return "1", "2"
    known = [names for names in _KNOWN if all(map(table.has, names))]
    if len(known) != 1:
        table.refuse("does not say which column is the source and which the target", f"Please {_NAME_THEM}")
    return known[0]


def _pair(table: Table, row: Row, prompt_column: int | None, source_column: int, target_column: int) -> tuple[Any, ...]:
    history, source = _reply(table, row, source_column, "source")
    other_history, target = _reply(table, row, target_column, "target")
    if history != other_history:
        table.fail(row, "the two conversations differ before their last reply. They must share one prompt")
    prompt: Any = row.get(prompt_column)
    if turns := _messages(table, row, prompt, "prompt"):
        prompt = history if history[: len(turns)] == turns else turns + history
    elif history:  # such data sets repeat the prompt as the conversation's first turn
        prompt = history
    elif prompt is not None:
        prompt = table.as_text(row, prompt, "prompt")
    return (source, target) if prompt is None else (prompt, source, target)


def _reply(table: Table, row: Row, column: int, role: str) -> tuple[list[dict[str, str]], str]:
    """The turns before a cell's text, if it is a conversation, and the text."""
    turns = _messages(table, row, row.get(column), role)
    if not turns:
        return [], table.text(row, column, role)
    if turns[-1]["role"] != "assistant":
        table.fail(row, f"the {role} ends with a {turns[-1]['role']!r} turn. It must end with the assistant's reply")
    return turns[:-1], table.as_text(row, turns[-1]["content"], role)


def _messages(table: Table, row: Row, value: Any, role: str) -> list[dict[str, str]]:
    if isinstance(value, str) and value.startswith("[{"):  # as JSON or pandas writes a list into a cell
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                parsed = parse(table.as_text(row, value, role))
                value = parsed if "role" in parsed[0] else value
                break
    if not isinstance(value, list):
        return []
    for turn in value:
        if not (isinstance(turn, dict) and all(isinstance(turn.get(key), str) for key in ("role", "content"))):
            table.fail(row, f"the {role} is a list, but not of chat messages with a text 'role' and 'content'")
    return [{"role": turn["role"], "content": turn["content"]} for turn in value]
