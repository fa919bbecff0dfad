"""JSON and JSON Lines."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from hf_icv.data import shapes
from hf_icv.data.grid import Grid, Number, Row, grid_of_records, make_grid, normalize, numbered
from hf_icv.data.messages import role_of


def parse_json(name: str, text: str, split: str, is_header: Callable[[Row], bool]) -> Grid:
    """One document or one a line, whatever the file's name says."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if len(lines) > 1 and _is_json(lines[0][1]):
        return grid_of_records(name, [(f"line {at}", _record(_decode(name, line, at))) for at, line in lines])
    document = _decode(name, text, 1) if lines else []
    if isinstance(document, dict):
        return _grid_of_object(name, document, split, lambda names: is_header(Row("", dict(enumerate(names)))))
    if not isinstance(document, list):
        raise ValueError(f"{name} holds a single JSON value. It should hold a list of records.")
    return numbered(name, map(_record, document))


def _record(item: Any) -> Any:
    """A bare list of messages is one chat, and not a row of cells."""
    return {"messages": item} if isinstance(item, list) and any(map(role_of, item)) else item


def _grid_of_object(name: str, document: dict[str, Any], split: str, known: Callable[[Iterable[str]], bool]) -> Grid:
    """An object around a table or around splits, an object of columns, or one record.

    What stands beside a table or columns is a setting, and is left out, unless it is part of a prompt or the labels.
    """
    needed = [key for key in document if normalize(key) in (*shapes.PROMPT_PARTS, "context", "label")]
    firsts = {key: next(iter(cell), None) for key, cell in document.items() if isinstance(cell, list)}
    lists = {key: document[key] for key, first in firsts.items() if key not in shapes.TOOLS and not role_of(first)}
    shared = {key: document[key] for key in needed if key not in lists}
    if isinstance(part := document.get(split), dict):
        return _grid_of_object(name, shared | part, split, known)
    if document and all(isinstance(column, dict) and all(map(str.isdigit, column)) for column in document.values()):
        numbers = dict.fromkeys(row for column in document.values() for row in column)  # pandas keys cells by row
        return numbered(name, ({key: column.get(row) for key, column in document.items()} for row in numbers))

    nested = [lists[key] for key in lists if isinstance(firsts[key], list)]
    names = [lists[key] for key in lists if normalize(key) in shapes.COLUMN_LISTS]
    if len(nested) == len(names) == 1:
        return make_grid(name, ((f"record {at}", row) for at, row in enumerate(nested[0], 1)), list(map(str, names[0])))
    tables = [key for key in lists if isinstance(firsts[key], dict) or key == split or len(lists) == 1]
    if known(document):  # then its lists are its own cells or columns, unless their records have known names too
        tables = [key for key in tables if isinstance(firsts[key], dict) and known(lists[key][0])]
    if len(tables) > 1 and split not in tables:
        raise ValueError(f"{name} holds the splits {tables[:30]}. Choose one with --split (split= in Python).")
    if tables:
        records = map(_record, lists[split if split in tables else tables[0]])
        return numbered(name, (shared | record if isinstance(record, dict) else record for record in records))
    if not lists or (known(document) and not known(lists)):
        return numbered(name, [document])

    alike = ([key for key in lists if len(lists[key]) == length] for length in set(map(len, lists.values())))
    columns = {key: lists[key] for key in (*next(filter(known, alike), lists), *needed) if key in lists}
    if len(set(map(len, columns.values()))) > 1:
        raise ValueError(f"{name} has columns of unequal lengths: { {key: len(lists[key]) for key in columns} }.")
    rows = zip(*columns.values(), strict=True)
    return numbered(name, (dict(zip(columns, row, strict=True)) | shared for row in rows))


def _is_json(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return json.loads(line) is not None
    return False


def _decode(name: str, text: str, first_line: int) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(pairs)) < len(pairs):
            raise ValueError(f"{name}, from line {first_line}: a record repeats a key among {list(record)}. Keep one.")
        return record

    try:
        return json.loads(text, parse_int=Number, parse_float=Number, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{name}, line {first_line + error.lineno - 1}: this is not valid JSON ({error.msg})."
        ) from None
    except RecursionError:
        raise ValueError(f"{name}, from line {first_line}: the JSON is nested too deeply to be a table.") from None
