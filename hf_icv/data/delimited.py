"""CSV, TSV and plain text."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, takewhile

from hf_icv.data.grid import Grid, Row, Unreadable, make_grid, spreadsheet_error
from hf_icv.data.labels import label_of
from hf_icv.data.text import MAX_FIELD_CHARACTERS

HEADER_SEARCH_ROWS = 30

_DELIMITERS = (",", "\t", ";", "|")
_SAMPLE_ROWS = 200
_RULE = re.compile(r"^(?=.*\|)[ |]*+:?-++:?(?: *+\| *+:?-++:?)*+[ |]*+$", re.MULTILINE)
_ERRORS = {"#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#N/A", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"}


def parse_delimited(name: str, text: str, suffix: str, delimiter: str | None, is_header: Callable[[Row], bool]) -> Grid:
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to name the delimiter
        delimiter, text = delimiter or declared[1], text[declared.end() - 1 :]
    if delimiter is not None and len(delimiter := delimiter.replace("\\t", "\t")) != 1:
        raise ValueError(f"The delimiter must be one character, not {delimiter!r}.")
    if delimiter in (None, "|") and (table := _parse_markdown(name, text)):
        return table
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
        delimiter: header.width
        for delimiter, rows in samples.items()
        if (header := next(filter(is_header, rows[:HEADER_SEARCH_ROWS]), None))
    }
    shares = {mark: sum(row.width > 1 for row in rows) / len(rows) for mark, rows in samples.items() if rows}
    if max(headers.values(), default=0) > 1:
        return max(headers, key=headers.__getitem__)
    if shares.get("\t", 0) > 0.5:  # prose has commas and semicolons, but no tabs
        return "\t"
    if suffix in (".txt", ".md"):  # plain lines, unless most end in a label
        labelled = {mark: sum(map(_ends_in_label, rows)) / len(rows) for mark, rows in samples.items() if len(rows) > 1}
        return next((mark for mark, share in labelled.items() if share > 0.5), None)
    usual = "\t" if suffix == ".tsv" else ","
    if headers:  # of one column
        return usual
    best = [delimiter for delimiter, share in shares.items() if share == max(shares.values()) > 0.5]
    if len(best) > 1:
        best = [mark for mark in best if len({row.width for row in samples[mark]}) == 1] or best[:1]
    if len(best) > 1:
        raise ValueError(
            f"{name} splits into columns at {best[0]!r} and at {best[1]!r} alike. Add a header, or name the "
            "delimiter with --delimiter (delimiter= in Python)."
        )
    return best[0] if best else usual


def _ends_in_label(row: Row) -> bool:
    return row.width > 1 and label_of(row.get(row.width - 1)) is not None


def _parse_markdown(name: str, text: str) -> Grid | None:
    """A table whose header has a rule below it."""
    if (rule := _RULE.search(text)) is None:
        return None
    first, lines = text.count("\n", 0, rule.start()), text.split("\n")
    body = list(takewhile(lambda line: "|" in line, lines[first + 1 :]))
    if not first or "|" not in lines[first - 1]:
        return None
    rest = [line for line in (*lines[: first - 1], *lines[first + 1 + len(body) :]) if line.strip()]
    if any("|" in line for line in rest):
        raise ValueError(
            f"{name} has rows apart from the table that starts at line {first}. Join them, or keep one table."
        )
    if rest:
        warnings.warn(
            f"{name}: only the table is read, and not the text around it, such as {rest[0][:60]!r}.", stacklevel=2
        )

    def cells(line: str) -> list[str]:
        inner = re.sub(r"^\||(?<!\\)\|$", "", line.strip())
        return [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", inner)]

    rows = ((f"line {number}", cells(line)) for number, line in enumerate(body, start=first + 2))
    return make_grid(name, rows, [column.strip("*_`") for column in cells(lines[first - 1])])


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
        grid
        for grid in (bare, quoted)
        if all(row.width == bare.width and len(row.filled) == row.width for row in grid.rows)
    ]
    if len(whole) == 1:
        return whole[0]
    place = next(row.place for row in quoted.rows if any("\n" in str(cell) for cell in row.filled.values()))
    raise ValueError(
        f"{name}, {place}: a quotation mark may start a field of several lines, or may be part of the text. "
        "Save the file as CSV or JSON, which leave no doubt."
    )


def _split(name: str, text: str, delimiter: str | None) -> Grid:
    lines = enumerate(text.split("\n"), start=1)
    cells = ((number, line.split(delimiter) if delimiter else [line]) for number, line in lines)
    return make_grid(name, ((f"line {number}", map(_cell, row)) for number, row in cells))


def _quoted_rows(
    name: str, text: str, delimiter: str, strict: bool = True
) -> Iterator[tuple[str, list[str | Unreadable]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield f"line {line}", list(map(_cell, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        cause = (
            f"a field is over the limit of {MAX_FIELD_CHARACTERS:,} characters, or its quotation mark is never closed."
            if "limit" in str(error)
            else 'a quoted field does not end where it should. Put the whole field in quotes, and write " in it as "".'
        )
        raise ValueError(f"{name}, line {line}: {cause}") from None


def _cell(text: str) -> str | Unreadable:
    """A spreadsheet exports a failed formula as its error's code."""
    return spreadsheet_error(text.strip()) if text.strip() in _ERRORS else text.strip()
