"""JSON and JSON Lines."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from hf_icv.data import shapes
from hf_icv.data.grid import Grid, Row, grid_of_records, make_grid, normalize, numbered


def parse_json(name: str, text: str, split: str, is_header: Callable[[Row], bool]) -> Grid:
    """One document or one a line, whatever the file's name says."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if len(lines) > 1 and _is_json(lines[0][1]):
        return grid_of_records(name, [(f"line {number}", _decode(name, line, number)) for number, line in lines])
    document = _decode(name, text, 1) if lines else []
    if isinstance(document, dict):
        return _grid_of_object(name, document, split, is_header)
    if not isinstance(document, list):
        raise ValueError(f"{name} holds a single JSON value. It should hold a list of records.")
    return numbered(name, document)


def _grid_of_object(name: str, document: dict[str, Any], split: str, is_header: Callable[[Row], bool]) -> Grid:
    """An object around a table or around splits, an object of columns, or one record."""

    def known(names: Iterable[str]) -> bool:
        return is_header(Row("", dict(enumerate(names))))

    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    tables = {key: value for key, value in lists.items() if _holds_records(value)}
    shared = {
        key: text for key, text in document.items() if isinstance(text, str) and normalize(key) in shapes.PROMPT_PARTS
    }

    def around(records: list[Any]) -> Grid:
        return numbered(name, (shared | record if isinstance(record, dict) else record for record in records))

    if isinstance(part := document.get(split), dict):
        return _grid_of_object(name, shared | part, split, is_header)
    if split in lists and not known(document):
        return around(lists[split])
    if len(tables) > 1:
        raise ValueError(f"{name} holds the splits {list(tables)[:30]}. Choose one with --split (split= in Python).")
    if tables:
        return around(*tables.values())
    if document and all(isinstance(column, dict) and all(map(str.isdigit, column)) for column in document.values()):
        records: dict[str, dict[str, Any]] = {}  # pandas keeps each column's cells under their rows' numbers
        for key, column in document.items():
            for index, cell in column.items():
                records.setdefault(index, {})[key] = cell
        return numbered(name, records.values())

    rows = [value for value in lists.values() if value and all(isinstance(row, list) for row in value)]
    names = [lists[key] for key in lists if normalize(key) in shapes.COLUMN_LISTS]
    if len(rows) == len(names) == 1:
        numbered_rows = ((f"record {number}", row) for number, row in enumerate(rows[0], start=1))
        return make_grid(name, numbered_rows, list(map(str, names[0])))
    if len(rows) == len(lists) == 1 and not known(document):
        return numbered(name, rows[0])
    if not lists or any(value and isinstance(value[0], dict) for value in lists.values()):  # its lists are chats
        return numbered(name, [document])
    if len(lists) < len(document) and known(document) and not known(lists):
        return numbered(name, [document])
    return numbered(name, _records_of_columns(name, document, lists, known))


def _holds_records(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], dict) and items[0].keys().isdisjoint(shapes.ROLE_KEYS)


def _records_of_columns(
    name: str, document: dict[str, Any], lists: dict[str, list[Any]], known: Callable[[Iterable[str]], bool]
) -> list[dict[str, Any]]:
    """What stands beside the columns is a setting, and is left out, unless it is part of a prompt or the labels."""
    by_length: dict[int, list[str]] = {}
    for key, column in lists.items():
        by_length.setdefault(len(column), []).append(key)
    columns = next(filter(known, by_length.values()), list(lists))
    needed = [key for key in document if normalize(key) in (*shapes.PROMPT_PARTS, "label")]
    columns = list(dict.fromkeys([*columns, *filter(lists.__contains__, needed)]))
    if len({len(lists[key]) for key in columns}) > 1:
        raise ValueError(f"{name} has columns of unequal lengths: { {key: len(lists[key]) for key in columns[:30]} }.")
    shared = {key: document[key] for key in needed if key not in lists}
    return [
        dict(zip(columns, cells, strict=True)) | shared for cells in zip(*(lists[key] for key in columns), strict=True)
    ]


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _decode(name: str, text: str, first_line: int) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(pairs)) < len(pairs):
            raise ValueError(f"{name}, from line {first_line}: a record repeats a key among {list(record)}. Keep one.")
        return record

    try:
        # Numbers stay as they were written, since they may be texts.
        return json.loads(text, parse_int=str, parse_float=str, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{name}, line {first_line + error.lineno - 1}: this is not valid JSON ({error.msg})."
        ) from None
    except RecursionError:
        raise ValueError(f"{name}, from line {first_line}: the JSON is nested too deeply to be a table.") from None
