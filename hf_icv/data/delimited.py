"""CSV, TSV and plain text."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice

from hf_icv.data.grid import Grid, Row, make_grid
from hf_icv.data.text import MAX_FIELD_CHARACTERS

HEADER_SEARCH_ROWS = 30

_DELIMITERS = (",", "\t", ";", "|")
_SAMPLE_ROWS = 200


def parse_delimited(name: str, text: str, suffix: str, delimiter: str | None, is_header: Callable[[Row], bool]) -> Grid:
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to name the delimiter
        delimiter, text = delimiter or declared[1], text[declared.end() - 1 :]
    if delimiter is not None and len(delimiter := delimiter.replace("\\t", "\t")) != 1:
        raise ValueError(f"The delimiter must be one character, not {delimiter!r}.")
    previous_limit = csv.field_size_limit(MAX_FIELD_CHARACTERS)
    try:
        delimiter = delimiter or _find_delimiter(name, text, suffix, is_header)
        if delimiter is None:
            return _split(name, text, None)
        return _parse_tabs(name, text) if delimiter == "\t" else make_grid(name, _quoted_rows(name, text, delimiter))
    finally:
        csv.field_size_limit(previous_limit)


def _find_delimiter(name: str, text: str, suffix: str, is_header: Callable[[Row], bool]) -> str | None:
    """The one that shows a known header, or else the one that splits most rows. `None` for plain lines."""
    samples = {}
    for delimiter in _DELIMITERS:
        with suppress(ValueError):
            samples[delimiter] = make_grid(name, islice(_quoted_rows(name, text, delimiter, False), _SAMPLE_ROWS)).rows
    headers = {
        delimiter: len(header.cells)
        for delimiter, rows in samples.items()
        if (header := next(filter(is_header, rows[:HEADER_SEARCH_ROWS]), None))
    }
    shares = {mark: sum(len(row.cells) > 1 for row in rows) / len(rows) for mark, rows in samples.items() if rows}
    if max(headers.values(), default=0) > 1:
        return max(headers, key=headers.__getitem__)
    if shares.get("\t", 0) > 0.5:  # prose has commas and semicolons, but no tabs
        return "\t"
    if suffix == ".txt":
        return None
    usual = "\t" if suffix == ".tsv" else ","
    if headers:  # of one column
        return usual
    best = [delimiter for delimiter, share in shares.items() if share == max(shares.values()) > 0.5]
    if len(best) > 1:
        best = [mark for mark in best if len({len(row.cells) for row in samples[mark]}) == 1] or best[:1]
    if len(best) > 1:
        raise ValueError(
            f"{name} splits into columns at {best[0]!r} and at {best[1]!r} alike. Add a header, or name the "
            "delimiter with --delimiter (delimiter= in Python)."
        )
    return best[0] if best else usual


def _parse_tabs(name: str, text: str) -> Grid:
    """Spreadsheets quote fields in TSV, but scripts often do not, and then a quotation mark is just text."""
    bare = _split(name, text, "\t")
    regular = len({line.count("\t") for line in text.split("\n") if line.strip()}) == 1
    try:
        quoted = make_grid(name, _quoted_rows(name, text, "\t"))
    except ValueError:
        if regular or re.search(r'(^|\t)"[^"\n]*"[^\t\n"]', text, re.MULTILINE):
            return bare
        raise
    if not (regular and bare.width > 1 and len(quoted.rows) < len(bare.rows)):
        return quoted
    # Every line looks like a row, yet a quote spans lines. Take the reading that leaves no row broken.
    whole = [
        grid for grid in (bare, quoted) if all(len(row.cells) == bare.width and all(row.cells) for row in grid.rows)
    ]
    if len(whole) == 1:
        return whole[0]
    place = next(row.place for row in quoted.rows if any("\n" in (cell or "") for cell in row.cells))
    raise ValueError(
        f"{name}, {place}: a quotation mark may start a field of several lines, or may be part of the text. "
        "Save the file as CSV or JSON, which leave no doubt."
    )


def _split(name: str, text: str, delimiter: str | None) -> Grid:
    lines = enumerate(text.split("\n"), start=1)
    cells = ((number, line.split(delimiter) if delimiter else [line]) for number, line in lines)
    return make_grid(name, ((f"line {number}", map(str.strip, row)) for number, row in cells))


def _quoted_rows(name: str, text: str, delimiter: str, strict: bool = True) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield f"line {line}", [cell.strip() for cell in cells]
            line = reader.line_num + 1
    except csv.Error as error:
        cause = (
            f"a field is over the limit of {MAX_FIELD_CHARACTERS:,} characters, or its quotation mark is never closed."
            if "limit" in str(error)
            else 'a quoted field does not end where it should. Put the whole field in quotes, and write " in it as "".'
        )
        raise ValueError(f"{name}, line {line}: {cause}") from None
