"""The formats that store records or typed cells: JSON, Parquet, Excel workbooks and Hub data sets."""

import json
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from hf_icv.data import shapes
from hf_icv.data.grid import (
    Grid,
    IsHeader,
    Number,
    Row,
    Unreadable,
    grid_of_records,
    label_of,
    make_grid,
    normalize,
    numbered,
    spreadsheet_error,
)
from hf_icv.data.messages import role_of
from hf_icv.data.text import MAX_ROWS, check_size
from hf_icv.extras import require


class IsTrait(ValueError):
    """A trait file was read as a table, which would lose its questions."""


def is_trait(document: Any) -> bool:
    sides = document.get("instruction") if isinstance(document, dict) else None
    return isinstance(sides, list) and any(isinstance(each, dict) and "pos" in each for each in sides)


def parse_json(name: str, text: str, split: str, is_header: IsHeader) -> Grid:
    """One document or one a line, whatever the file's name says."""
    lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if len(lines) > 1 and _is_json(lines[0][1]):
        return grid_of_records(name, [(f"line {at}", as_record(decode_json(name, line, at))) for at, line in lines])
    document = decode_json(name, text, 1) if lines else []
    if is_trait(document):
        raise IsTrait(
            f"{name} is a trait file, with instructions and not examples. Give it to `hf-icv fit` as FILE (in Python, "
            "read it with read_trait, for from_instruction)."
        )
    if isinstance(document, dict):
        return _grid_of_object(name, document, split, lambda names: is_header(Row("", dict(enumerate(names)))))
    if not isinstance(document, list):
        raise ValueError(f"{name} holds a single JSON value. It should hold a list of records.")
    return numbered(name, map(as_record, document))


def as_record(item: Any) -> Any:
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
        records = map(as_record, lists[split if split in tables else tables[0]])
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


def without_repeats(where: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`, since `json` would keep the last of a repeated key and say nothing."""
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError(f"{where}: a record repeats a key among {list(record)}. Keep one.")
    return record


def decode_json(name: str, text: str, first_line: int) -> Any:
    to_record = partial(without_repeats, f"{name}, from line {first_line}")
    try:
        return json.loads(text, parse_int=Number, parse_float=Number, object_pairs_hook=to_record)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{name}, line {first_line + error.lineno - 1}: this is not valid JSON ({error.msg})."
        ) from None
    except RecursionError:
        raise ValueError(f"{name}, from line {first_line}: the JSON is nested too deeply to be a table.") from None


def parse_parquet(path: Path) -> Grid:
    pyarrow, parquet = (require(module, "data", "Reading Parquet") for module in ("pyarrow", "pyarrow.parquet"))
    records: list[Any] = []
    size = 0
    try:
        with parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_size(sum(group.total_byte_size for group in groups), f"{path}, unpacked,", file.metadata.num_rows)
            about = (file.schema_arrow.metadata or {}).get(b"huggingface", b"{}")
            for batch in file.iter_batches(256):  # repeated values grow beyond the size that the file declares
                check_size(size := size + batch.nbytes, f"{path}, unpacked,")
                records += batch.to_pylist(maps_as_pydicts="lossy")
        features = json.loads(about).get("info", {}).get("features", {})
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
        raise ValueError(f"{path} is not a whole Parquet file ({error}). Export it again.") from None
    return _grid_of_arrow(str(path), records, features)


class WhichSheet(ValueError):
    def __init__(self, path: Path, sheets: list[str]) -> None:
        super().__init__(f"{path} has the sheets {sheets}. Choose one with --sheet (sheet= in Python).")
        self.sheets = sheets


def parse_workbook(path: Path, sheet: str | None) -> Grid:
    import openpyxl  # slow to import, and few files need it

    try:
        with zipfile.ZipFile(path) as archive:
            check_size(sum(member.file_size for member in archive.infolist()), f"{path}, unpacked,")
        with (
            path.open("rb") as file,
            warnings.catch_warnings(action="ignore"),  # about styles and extensions, which are not read
            closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook,
            closing(openpyxl.load_workbook(path, read_only=True)) as formulas,
        ):
            grids = {page.title: _parse_sheet(str(path), page, formulas[page.title]) for page in workbook.worksheets}
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, KeyError, ParseError) as error:
        raise ValueError(f"{path} is not a whole .xlsx workbook ({error}). Save it again as .xlsx or CSV.") from None
    if not grids:
        raise ValueError(f"{path} has no sheet that can be read. Save it again as .xlsx or CSV.")
    filled = [title for title, grid in grids.items() if grid.rows]
    if (sheet is None and len(filled) > 1) or (sheet is not None and sheet not in grids):
        raise WhichSheet(path, filled)
    return grids[sheet or next(iter(filled or grids))]


def load_dataset(name: str, split: str, subset: str | None) -> Grid:
    dataset = require("datasets", "data", "Reading a data set").load_dataset(name, subset, split=split)
    check_size(0, name, len(dataset))
    return _grid_of_arrow(name, list(dataset), dataset.features.to_dict())


def _grid_of_arrow(name: str, records: list[dict[str, Any]], features: Mapping[str, Any]) -> Grid:
    """`datasets` stores a class as its place in a list of names, in which "true" may well come first."""
    for column, feature in features.items():
        names = dict(enumerate(feature.get("names") or ())) if isinstance(feature, dict) else {}
        if {0, 1} <= set(map(label_of, names.values())):
            for record in records:
                record[column] = names.get(record.get(column, -1))
    return numbered(name, ({column: _unfilled(cell) for column, cell in record.items()} for record in records))


def _unfilled(cell: Any) -> Any:
    """Arrow gives every record within a cell the keys of all the others, with `None`."""
    if isinstance(cell, dict):
        return {key: _unfilled(value) for key, value in cell.items() if value is not None}
    return list(map(_unfilled, cell)) if isinstance(cell, list) else cell


def _parse_sheet(name: str, sheet: Any, formulas: Any) -> Grid:
    """openpyxl gives a sheet with the values that were stored, or with the formulas, and never with both."""
    from openpyxl.utils.escape import unescape

    def value(cell: Any, typed: Any) -> Any:
        if cell.data_type == "e":
            return spreadsheet_error(cell.value)
        if typed.data_type == "f" and cell.value is None and cell.data_type == "n":
            return Unreadable(
                "is a formula with no stored value. Open the workbook in a spreadsheet program, and save it"
            )
        if isinstance(cell.value, str):
            return unescape(cell.value).replace("\r\n", "\n").strip()
        if type(cell.value) is int and set(cell.number_format) == {"0"}:  # shown as 007
            return str(cell.value).zfill(len(cell.number_format))
        return cell.value

    for each in (sheet, formulas):
        each.reset_dimensions()  # some programs write wrong ones, which would hide rows
    rows = enumerate(islice(zip(sheet.iter_rows(), formulas.iter_rows(), strict=True), MAX_ROWS), start=1)
    return make_grid(name, ((f"row {number}", map(value, *cells)) for number, cells in rows))
