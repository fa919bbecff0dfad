"""A JSON Lines file of any length, a part at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from hf_icv.data.files import FileOptions
from hf_icv.data.grid import grid_of_records
from hf_icv.data.shapes import JSON_SUFFIXES
from hf_icv.data.statements import statements_in
from hf_icv.data.structured import as_record, decode_json
from hf_icv.data.table import Reading

_Line: TypeAlias = tuple[int, bytes]

_PART = 64


class Entry(NamedTuple):
    place: str
    """Such as "line 3"."""
    statement: Any = None
    label: int | None = None
    error: str | None = None
    """Why there is no statement."""


def entries_of(reading: Reading) -> list[Entry]:
    return list(map(Entry, (row.place for row in reading.table.rows), reading.items, reading.labels))


def is_log(path: Path, encoding: str | None) -> bool:
    """Whether it has several lines, and the first is an object, a chat or a text. Any other file is read whole."""
    if path.suffix.lower() in JSON_SUFFIXES and path.is_file():
        with suppress(ValueError, LookupError):
            first, _ = islice(_lines(path), 2)
            return isinstance(_decode(path, first, encoding), dict | str)
    return False


def entries_in(
    path: Path, text: str | None, label: str | None, question: str | None, options: FileOptions
) -> Iterator[Entry]:
    """A bad line spoils no other. Every part is read after the first good lines, so that its columns mean the same."""

    def read(lines: Sequence[_Line]) -> list[Entry]:
        records = [(f"line {line[0]}", _decode(path, line, options.get("encoding"))) for line in lines]
        return entries_of(statements_in(grid_of_records(str(path), records), text, label, question, options))

    first = list(islice(_lines(path), _PART))
    good = {entry.place for entry in _apart(read, [], first) if entry.error is None}
    sample = [line for line in first if f"line {line[0]}" in good]
    read(sample or first)  # a fault of the columns is one of the whole file
    lines = _lines(path)
    while part := list(islice(lines, _PART)):
        yield from _apart(read, sample, part)


def _apart(read: Callable[[Sequence[_Line]], list[Entry]], sample: list[_Line], lines: list[_Line]) -> list[Entry]:
    """Lines that fail together are halved, until only the one to blame is left."""
    try:
        return read(sample + lines)[len(sample) :]
    except ValueError as error:
        if len(lines) == 1:
            return [Entry(f"line {lines[0][0]}", error=str(error))]
    return _apart(read, sample, lines[: len(lines) // 2]) + _apart(read, sample, lines[len(lines) // 2 :])


def _lines(path: Path) -> Iterator[_Line]:
    with path.open("rb") as file:
        yield from ((number, line) for number, line in enumerate(file, start=1) if line.strip(b" \t\r\n\x1a"))


def _decode(path: Path, line: _Line, encoding: str | None) -> Any:
    number, data = line
    try:
        return as_record(decode_json(str(path), data.decode(encoding or "utf-8-sig"), number))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}, line {number}: this is not valid {error.encoding}. Name its --encoding.") from None
