"""CSV, TSV and plain text."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile

from hf_icv.data.grid import HEADER_SEARCH_ROWS, Grid, IsHeader, Row, Unreadable, label_of, make_grid, spreadsheet_error
from hf_icv.data.text import MAX_FIELD_CHARACTERS

_DELIMITERS = (",", "\t", ";", "|")
_SAMPLE_ROWS = 200
_RULE = re.compile(r"^(?=.*\|)[ |]*+:?-++:?(?: *+\| *+:?-++:?)*+[ |]*+$", re.MULTILINE)
_ERRORS = {"#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#N/A", "#NUM!", "#NULL!", "#SPILL!", "#CALC!", "#ERROR!"}


def parse_delimited(name: str, text: str, suffix: str, delimiter: str | None, is_header: IsHeader) -> Grid:
    if declared := re.match(r'"?sep=(.)"?\n', text):  # Excel's way to name the delimiter
        delimiter, text = delimiter or declared[1], text[declared.end() - 1 :]
    if delimiter is not None and len(delimiter := delimiter.replace("\\t", "\t")) != 1:
        raise ValueError(f"The delimiter must be one character, not {delimiter!r}.")
    if delimiter in (None, "|") and (table := _parse_markdown(name, text, suffix, is_header)):
        return table
    previous_limit = csv.field_size_limit(MAX_FIELD_CHARACTERS)
    try:
        if (delimiter := delimiter or _find_delimiter(name, text, suffix, is_header)) is None:
            return _split(name, text, None)
        return _parse_tabs(name, text) if delimiter == "\t" else make_grid(name, _quoted_rows(name, text, delimiter))
    finally:
        csv.field_size_limit(previous_limit)


def _find_delimiter(name: str, text: str, suffix: str, is_header: IsHeader) -> str | None:
    """The one that shows a known header, or else the one that splits most rows. `None` for plain lines."""
    samples = {}
    for delimiter in _DELIMITERS:
        with suppress(ValueError):
            samples[delimiter] = make_grid(name, islice(_quoted_rows(name, text, delimiter, False), _SAMPLE_ROWS)).rows
    found = {mark: next(filter(is_header, rows[:HEADER_SEARCH_ROWS]), None) for mark, rows in samples.items()}
    headers = {mark: row.width for mark, row in found.items() if row}
    shares = {mark: sum(row.width > 1 for row in rows) / len(rows) for mark, rows in samples.items() if rows}
    if max(headers.values(), default=0) > 1:
        return max(headers, key=headers.__getitem__)
    if shares.get("\t", 0) > 0.5:  # prose has commas and semicolons, but no tabs
        return "\t"
    if suffix in (".txt", ".md"):  # plain lines, unless most end in a label
        labelled = {mark: sum(map(_ends_in_label, rows)) / len(rows) for mark, rows in samples.items() if len(rows) > 1}
        if labelled.get(",", 0) > 0.5 and all(re.search(r"\d,[01]$", line) for line in text.split("\n") if line):
            raise ValueError(
                f"{name} has lines that end in labels, or in decimals such as 2,1. Pass --delimiter , for labels, or "
                "--delimiter '\\t' for whole lines (delimiter= in Python)."
            )
        return next((mark for mark, share in labelled.items() if share > 0.5), None)
    usual = "\t" if suffix == ".tsv" else ","
    if headers:  # of one column
        return usual
    best = [delimiter for delimiter, share in shares.items() if share == max(shares.values()) > 0.5]
    best = [mark for mark in best if len({row.width for row in samples[mark]}) == 1] or best[:1]
    if len(best) > 1:
        raise ValueError(
            f"{name} splits into columns at {best[0]!r} and at {best[1]!r} alike. Add a header, or name the "
            "delimiter with --delimiter (delimiter= in Python)."
        )
    return best[0] if best else usual


def _ends_in_label(row: Row) -> bool:
    return row.width > 1 and label_of(row.get(row.width - 1)) is not None


def _parse_markdown(name: str, text: str, suffix: str, is_header: IsHeader) -> Grid | None:
    """A table whose header has a rule below it. As in Markdown, it runs to a blank line or a fence."""

    def cells(line: str) -> list[str]:
        inner = re.sub(r"^\||(?<!\\)\|$", "", line.strip())
        return [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", inner)]

    if (rule := _RULE.search(text)) is None:
        return None
    first, lines = text.count("\n", 0, rule.start()), text.split("\n")
    if not first or "|" not in lines[first - 1] or (suffix != ".md" and text.count('"', 0, rule.start()) % 2):
        return None  # an open quotation mark puts it within a CSV file's field
    columns = [column.strip("*_`") for column in cells(lines[first - 1])]
    body = list(takewhile(lambda line: line.strip(" `"), lines[first + 1 :]))
    is_document = suffix == ".md" or is_header(Row("", dict(enumerate(columns))))
    for number, line in enumerate(lines, start=1):
        is_row = first <= number <= first + 1 + len(body)
        if line.strip() and (("|" in line) != is_row or not (is_row or is_document)):
            raise ValueError(
                f"{name}, line {number}: this may be a row apart from the table that starts at line {first}. "
                "Make it a row of that table, or remove it."
            )
    return make_grid(name, ((f"line {at}", cells(line)) for at, line in enumerate(body, start=first + 2)), columns)


def _parse_tabs(name: str, text: str) -> Grid:
    """Spreadsheets quote fields in TSV, but scripts often do not, and then a quotation mark is just text."""
    tabs = {line.count("\t") for line in text.split("\n") if line.strip()}
    try:
        quoted = make_grid(name, _quoted_rows(name, text, "\t"))
    except ValueError:
        if len(tabs) == 1 or re.search(r'(^|\t)"[^"\n]*"[^\t\n"]', text, re.MULTILINE):
            return _split(name, text, "\t")
        raise
    spanning = [row for row in quoted.rows if any("\n" in str(cell) for cell in row.filled.values())]
    if not spanning or len(tabs) > 1 or tabs == {0}:
        return quoted
    if spanning[0].width - 1 not in tabs:  # every line is a whole row, and the quotes would break one
        return _split(name, text, "\t")
    raise ValueError(
        f"{name}, {spanning[0].place}: a quotation mark may start a field of several lines, or may be part of the "
        "text. Save the file as CSV or JSON, which leave no doubt."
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
