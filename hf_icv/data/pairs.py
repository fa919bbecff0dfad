"""`read_pairs`: demonstrations from a file."""

import os
import re
import warnings
from collections.abc import Callable
from typing import Any, Unpack

from hf_icv.data import shapes
from hf_icv.data.exchanges import Exchange, prompt_parts
from hf_icv.data.files import FileOptions, open_grid
from hf_icv.data.grid import Grid, Row, normalize
from hf_icv.data.table import Reading, Table, find_table, names_in, warn_of_unread_text

_NAME_THEM = "name the columns with --source and --target, and any --prompt (source=, target= and prompt= in Python)"
_MOST_REMARKS = 5
_IDENTIFIER = re.compile(r"[\w:/#-]+(\.[\w:/#-]+)*", re.ASCII)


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
        source, target, prompt: Column names, or numbers from 1. They are not needed for the usual names, such as
            source/target or rejected/chosen, or for two columns with no header. `prompt=""` reads no prompt's columns.
        options: `header=False`, `encoding`, `delimiter`, `sheet` and `split` settle what a file leaves open.
    """
    source, target, prompt = (None if name is None else str(name) for name in (source, target, prompt))
    grid = open_grid(path, pair_header(source, target), options)
    return pairs_in(grid, source, target, prompt, options.get("header")).items


def pairs_in(grid: Grid, source: str | None, target: str | None, prompt: str | None, header: bool | None) -> Reading:
    """The pairs in the columns named, or else in those of known names."""
    if grid.columns is None and grid.rows and max(row.width for row in grid.rows) == 1:
        raise ValueError(
            f"{grid.name} has one text a line, so it holds no pairs. For unpaired examples, give two such files "
            "as --sources and --targets (in Python, read each with read_statements)."
        )
    if header is None and source is not None and not source.isdigit():
        header = True
    table = find_table(grid, pair_header(source, target), header, _NAME_THEM)
    if source is None or target is None:
        source, target = _known_columns(table)
    sides = table.index(source), table.index(target)
    parts = _prompt_columns(table, prompt, sides)
    if len({*sides, *parts}) < 2 + len(parts):
        table.refuse("cannot give one column two roles", "Name a different one for each")

    remarks: dict[str, Row] = {}
    pairs = [
        Exchange(table, row, remarks).pair([(parts[at], row.get(at)) for at in parts], *map(row.get, sides))
        for row in table.rows
    ]
    for problem, row in list(remarks.items())[:_MOST_REMARKS]:
        _warn(table, row, problem)
    if len(set(map(len, pairs))) > 1:
        first = next(row for row, pair in zip(table.rows, pairs, strict=True) if len(pair) == 2)
        _warn(table, first, "this row has no prompt, though others have. It is read as texts on their own, not replies")
    roles = dict.fromkeys(parts, "prompt") | dict(zip(sides, ("source", "target"), strict=True))
    if prompt != "":
        warn_of_unread_text(table, roles, "If the pairs reply to that, name it with --prompt (prompt= in Python)")
    return Reading(table, roles, pairs)


def pair_header(source: str | None, target: str | None) -> Callable[[Row], bool]:
    """What tells a header of pairs."""
    if (source is None) != (target is None):
        raise ValueError("Name both the source and the target column. The direction is never guessed.")
    named = source is not None and not source.isdigit()
    wanted = [{normalize(source), normalize(target)}] if named else [{*shape[:2]} for shape in shapes.PAIRS]
    return lambda row: any(map(names_in(row).issuperset, wanted))


def _known_columns(table: Table) -> tuple[str, str]:
    if len(table.unnamed) == 2:
        return table.unnamed[0], table.unnamed[1]
    found = [shape for shape in shapes.PAIRS if table.has(shape.source) and table.has(shape.target)]
    best = [shape for shape in found if shape.rank == min(other.rank for other in found)]
    if len(best) != 1:
        table.refuse("does not say which column is the source and which the target", f"Please {_NAME_THEM}")
    return best[0].source, best[0].target


def _prompt_columns(table: Table, named: str | None, taken: tuple[int, int]) -> dict[int, str]:
    """Each with the name of the part that it holds."""
    if named == "":
        return {}
    column = None if named is None else table.index(named)
    free = {name for name, places in table.places.items() if places[0] not in (*taken, column)}
    parts = {table.index(name): name for name in prompt_parts(free, named is not None)}
    parts = {at: name for at, name in parts.items() if name == "prompt" or not _holds_identifiers(table, at)}
    return parts if column is None else parts | {column: "prompt"}


def _holds_identifiers(table: Table, column: int) -> bool:
    """Such as the numbers of questions, or the names of the systems that wrote the replies."""
    cells = [row.filled[column] for row in table.rows if column in row.filled]
    return bool(cells) and all(not isinstance(cell, list | dict) and _IDENTIFIER.fullmatch(str(cell)) for cell in cells)


def _warn(table: Table, row: Row, problem: str) -> None:
    warnings.warn(f"{table.name}, {row.place}: {problem}.", stacklevel=4)
