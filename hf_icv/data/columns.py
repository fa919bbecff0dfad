"""Which columns make up a prompt, and which others may not be left unread."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from hf_icv.data import shapes
from hf_icv.data.grid import normalize
from hf_icv.data.table import Table

_IDENTIFIER = re.compile(r"[\w:/#-]+(\.[\w:/#-]+)*", re.ASCII)
_PROSE = re.compile(r"[^\W\d]\S*\s+[^\W\d]\S*\s+\S|\w[.!?\u3002]$|[\u0e00-\u0eff\u3040-\u9fff]{3}")
"""Three words, a sentence's end, or a script with no spaces."""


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
