"""`read_pairs`: demonstrations from a file."""

import os
from collections.abc import Sequence
from typing import Any, Unpack

from hf_icv.data import shapes
from hf_icv.data.exchanges import Exchange, asks
from hf_icv.data.files import FileOptions, Readable, open_grid
from hf_icv.data.grid import IsHeader, normalize
from hf_icv.data.table import Reading, Table, find_table, names_in, prompt_columns, refuse_unread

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
    """Read the pairs of texts that an adapter is fitted on. Steering goes from the source towards the target.

    Args:
        path: A `.csv`, `.tsv`, `.txt`, `.md`, `.json`, `.jsonl`, `.xlsx` or `.parquet` file.
        source: The column of texts to steer away from, by name or by number from 1. It is not needed for the usual
            names, such as source and target or rejected and chosen, or for two columns with no header.
        target: The column of texts to steer towards. Name both this and `source`, or neither.
        prompt: The column of prompts that both texts reply to. `""` says that there is none.
        **options: For a file that could be read in more than one way. `header=False` says that the first row is data.
            `encoding` and `delimiter` replace those that are detected. `sheet` names a sheet of a workbook that has
            several. `split` names a split of a JSON file that has several, and is `"train"` by default.

    Returns:
        A list of `(source, target)` or `(prompt, source, target)` tuples. A prompt is a string, or a chat as a list of
        OpenAI's messages.
    """
    source, target, prompt = (None if name is None else str(name) for name in (source, target, prompt))
    return pairs_in(path, source, target, prompt, options).items


def pairs_in(
    file: Readable, source: str | None, target: str | None, prompt: str | None, options: FileOptions
) -> Reading:
    """`read_pairs`, with the table and the role of each column."""
    is_header = _pair_header(source, target)
    grid = open_grid(file, is_header, options)
    if grid.columns is None and grid.rows and max(row.width for row in grid.rows) == 1:
        raise ValueError(
            f"{grid.name} has one text a line, so it holds no pairs. For unpaired examples, give two such files "
            "as --sources and --targets (in Python, read each with read_statements)."
        )
    table = find_table(grid, is_header, options.get("header"), _NAME_THEM, [source])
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


def _pair_header(source: str | None, target: str | None) -> IsHeader:
    """What tells a header of pairs."""
    if (source is None) != (target is None):
        raise ValueError("Name both the source and the target column. The direction is never guessed.")
    named = source is not None and not source.isdigit()
    return header_with([(normalize(source), normalize(target))] if named else [*shapes.PAIRS, *shapes.LONGER_PAIRS])


def header_with(wanted: Sequence[tuple[str, str]]) -> IsHeader:
    """What tells a row that has both names of any of these."""
    return lambda row: any(map(names_in(row).issuperset, wanted))


def _known_columns(table: Table) -> tuple[str, str]:
    if len(table.unnamed) == 2:
        return table.unnamed[0], table.unnamed[1]
    kinds = (shapes.PAIRS, shapes.LONGER_PAIRS)
    found = next(filter(None, ([pair for pair in kind if all(map(table.has, pair))] for kind in kinds)), [])
    if len(found) != 1:
        table.refuse("does not say which column is the source and which the target", f"Please {_NAME_THEM}")
    return found[0]
