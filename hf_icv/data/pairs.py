"""`read_pairs`: demonstrations from a file."""

import os
from collections.abc import Callable
from typing import Any, Unpack

from hf_icv.data import shapes
from hf_icv.data.columns import prompt_columns, refuse_unread
from hf_icv.data.exchanges import Exchange, asks
from hf_icv.data.files import FileOptions, open_grid
from hf_icv.data.grid import Grid, Row, normalize
from hf_icv.data.table import Reading, Table, find_table, names_in

_NAME_THEM = "name the columns with --source and --target, and any --prompt (source=, target= and prompt= in Python)"
_NAME_THE_PROMPT = "Name the one to read with --prompt, or pass --prompt '' if none holds prompts (prompt= in Python)"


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
    table = find_table(grid, pair_header(source, target), header, _NAME_THEM, [source])
    if source is None or target is None:
        source, target = _known_columns(table)
    sides = table.index(source), table.index(target)
    parts = prompt_columns(table, prompt, sides)
    if len({*sides, *parts}) < 2 + len(parts):
        table.refuse("cannot give one column two roles", "Name a different one for each")

    pairs = [Exchange(table, row, parts).pair(*map(row.get, sides)) for row in table.rows]
    prompted = [len(pair) == 3 and asks(pair[0]) for pair in pairs]
    roles = dict.fromkeys(parts, "prompt") | dict(zip(sides, ("source", "target"), strict=True))
    if prompt is None:
        refuse_unread(table, roles, pairs, shapes.CONTEXT_HINT if any(prompted) else "", _NAME_THE_PROMPT)
    if any(prompted) and not all(prompted):
        cure = "Fill it in, remove the row, or read no prompts with --prompt '' (prompt='' in Python)"
        table.fail(table.rows[prompted.index(False)], f"this row has no prompt, though others have. {cure}")
    return Reading(table, roles, pairs)


def pair_header(source: str | None, target: str | None) -> Callable[[Row], bool]:
    """What tells a header of pairs."""
    if (source is None) != (target is None):
        raise ValueError("Name both the source and the target column. The direction is never guessed.")
    named = source is not None and not source.isdigit()
    wanted = [(normalize(source), normalize(target))] if named else [*shapes.PAIRS, *shapes.LONGER_PAIRS]
    return lambda row: any(map(names_in(row).issuperset, wanted))


def _known_columns(table: Table) -> tuple[str, str]:
    if len(table.unnamed) == 2:
        return table.unnamed[0], table.unnamed[1]
    kinds = (shapes.PAIRS, shapes.LONGER_PAIRS)
    found = next(filter(None, ([pair for pair in kind if all(map(table.has, pair))] for kind in kinds)), [])
    if len(found) != 1:
        table.refuse("does not say which column is the source and which the target", f"Please {_NAME_THEM}")
    return found[0]
