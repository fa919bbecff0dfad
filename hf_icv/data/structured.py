"""Parquet, Excel workbooks and Hub data sets."""

import json
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from hf_icv.data.grid import Grid, Unreadable, make_grid, numbered, spreadsheet_error
from hf_icv.data.labels import label_of
from hf_icv.data.text import MAX_ROWS, check_size
from hf_icv.extras import require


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


def parse_workbook(path: Path, sheet: str | None) -> Grid:
    import openpyxl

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
        raise ValueError(f"{path} has the sheets {filled}. Choose one with --sheet (sheet= in Python).")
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
