"""JSON, JSON Lines, Parquet, Excel workbooks and Hub data sets."""

import json
import warnings
import zipfile
import zlib
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from hf_icv.data.grid import Grid, grid_of_records, make_grid
from hf_icv.data.text import MAX_ROWS, check_size
from hf_icv.extras import require


def parse_json(name: str, text: str) -> Grid:
    """One document or one a line, whatever the file's name says."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if len(lines) > 1 and _is_json(lines[0][1]):
        return grid_of_records(name, [(f"line {number}", _decode(name, line, number)) for number, line in lines])
    document = _decode(name, text, 1) if lines else []
    if isinstance(document, dict):
        document = _records_in(name, document)
    if not isinstance(document, list):
        raise ValueError(f"{name} holds a single JSON value. It should hold a list of records.")
    return _numbered(name, document)


def parse_parquet(path: Path) -> Grid:
    pyarrow, parquet = (require(module, "data", "Reading Parquet") for module in ("pyarrow", "pyarrow.parquet"))
    records: list[Any] = []
    size = 0
    try:
        with parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_size(sum(group.total_byte_size for group in groups), f"{path}, unpacked,", file.metadata.num_rows)
            for batch in file.iter_batches(256):  # repeated values grow beyond the size that the file declares
                check_size(size := size + batch.nbytes, f"{path}, unpacked,")
                records += batch.to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not a whole Parquet file ({error}). Export it again.") from None
    return _numbered(str(path), records)


def parse_workbook(path: Path, sheet: str | None) -> Grid:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            check_size(sum(member.file_size for member in archive.infolist()), f"{path}, unpacked,")
        with (
            path.open("rb") as file,
            warnings.catch_warnings(action="ignore"),  # about styles and extensions, which are not read
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook,
        ):
            grids = {page.title: _parse_sheet(str(path), page) for page in workbook.worksheets}
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, KeyError, ParseError) as error:
        raise ValueError(f"{path} is not a whole .xlsx workbook ({error}). Save it again as .xlsx or CSV.") from None
    if not grids:
        raise ValueError(f"{path} has no sheet that can be read. Save it again as .xlsx or CSV.")
    filled = [title for title, grid in grids.items() if grid.rows]
    if (sheet is None and len(filled) > 1) or (sheet is not None and sheet not in grids):
        raise ValueError(f"{path} has the sheets {filled}. Choose one with --sheet (sheet= in Python).")
    return grids[sheet or next(iter(filled or grids))]


def load_dataset(name: str, split: str, subset: str | None) -> Grid:
    dataset = require("datasets", "data", "Reading a data set").load_dataset(name, subset, split=split)
    check_size(0, name, len(dataset))
    return _numbered(name, list(dataset))


def _numbered(name: str, records: list[Any]) -> Grid:
    return grid_of_records(name, [(f"record {number}", record) for number, record in enumerate(records, start=1)])


def _parse_sheet(name: str, sheet: Any) -> Grid:
    from openpyxl.utils.escape import unescape

    def value(cell: Any) -> Any:
        if isinstance(cell.value, str):
            return unescape(cell.value).replace("\r\n", "\n").strip()
        if type(cell.value) is int and set(cell.number_format) == {"0"}:  # shown as 007
            return str(cell.value).zfill(len(cell.number_format))
        return cell.value

    sheet.reset_dimensions()  # some programs write wrong ones, which would hide rows
    rows = enumerate(islice(sheet.iter_rows(), MAX_ROWS), start=1)
    return make_grid(name, ((f"row {number}", map(value, cells)) for number, cells in rows))


def _records_in(name: str, document: dict[str, Any]) -> list[Any]:
    """An object of columns, an object around one list of records, or one record."""
    values = list(document.values())
    lists = [value for value in values if isinstance(value, list)]
    tables = [value for value in lists if value and isinstance(value[0], dict) and "role" not in value[0]]
    if len(tables) > 1:
        raise ValueError(f"{name} holds several lists of records, under {list(document)}. Keep one.")
    if tables:
        return tables[0]
    if len(lists) < len(values) or any(value and isinstance(value[0], dict) for value in lists):
        return [document]
    if len({len(column) for column in lists}) > 1:
        raise ValueError(f"{name} has columns of unequal lengths: { {key: len(document[key]) for key in document} }.")
    return [dict(zip(document, cells, strict=True)) for cells in zip(*lists, strict=True)]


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
