"""A JSON Lines file of any length, a record at a time."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from hf_icv.data.files import FileOptions
from hf_icv.data.grid import grid_of_records
from hf_icv.data.shapes import JSON_SUFFIXES
from hf_icv.data.statements import statements_in
from hf_icv.data.structured import as_record, decode_json


class Entry(NamedTuple):
    place: str
    """Such as "line 3"."""
    statement: Any = None
    label: int | None = None
    error: str | None = None
    """Why there is no statement."""


def is_log(path: Path, encoding: str | None) -> bool:
    """Whether its first two lines are each an object or a chat. Any other file has to be read whole."""
    if path.suffix.lower() in JSON_SUFFIXES and path.is_file():
        with suppress(ValueError, LookupError):
            records = [_decode(path, number, line, encoding) for number, line in islice(_lines(path), 2)]
            return len(records) == 2 and all(isinstance(record, dict) for record in records)
    return False


def entries_in(
    path: Path, text: str | None, label: str | None, question: str | None, options: FileOptions
) -> Iterator[Entry]:
    """Each line is read as a file of one row would be, so a bad one spoils no other."""
    for number, line in _lines(path):
        place = f"line {number}"
        try:
            grid = grid_of_records(str(path), [(place, _decode(path, number, line, options.get("encoding")))])
            reading = statements_in(grid, text, label, question, options)
            yield Entry(place, reading.items[0], reading.labels[0])
        except ValueError as error:
            yield Entry(place, error=str(error))


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    with path.open("rb") as file:
        yield from ((number, line) for number, line in enumerate(file, start=1) if line.strip(b" \t\r\n\x1a"))


def _decode(path: Path, number: int, line: bytes, encoding: str | None) -> Any:
    try:
        return as_record(decode_json(str(path), line.decode(encoding or "utf-8-sig"), number))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}, line {number}: this is not valid {error.encoding}. Name its --encoding.") from None
