"""Choose the parser for a file."""

import os
from pathlib import Path
from typing import TypeAlias, TypedDict

from hf_icv.data import structured
from hf_icv.data.delimited import parse_delimited
from hf_icv.data.grid import Grid, IsHeader
from hf_icv.data.shapes import JSON_SUFFIXES, SUFFIXES
from hf_icv.data.text import check_file, check_size, read_text

Readable: TypeAlias = str | os.PathLike[str] | Grid
"""A file, or a data set that is already loaded."""


class FileOptions(TypedDict, total=False):
    """Settings for a file that could be read in more than one way. `read_pairs` describes them."""

    header: bool | None
    encoding: str | None
    delimiter: str | None
    sheet: str | None
    split: str | None


def open_grid(file: Readable, is_header: IsHeader, options: FileOptions) -> Grid:
    """The cells of a file, parsed by its suffix. `is_header` helps to tell the delimiter."""
    if unknown := options.keys() - FileOptions.__annotations__.keys():
        raise TypeError(f"Unknown option {min(unknown)!r}. The options are {list(FileOptions.__annotations__)}.")
    if isinstance(file, Grid):
        return file
    check_file(path := Path(file))
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"Cannot tell the format of {path} from its name. Save it as one of {', '.join(SUFFIXES)}.")
    check_size(path.stat().st_size, str(path))
    if suffix == ".parquet":
        return structured.parse_parquet(path)
    if suffix == ".xlsx":
        return structured.parse_workbook(path, options.get("sheet"))
    text = read_text(path, options.get("encoding"))
    if suffix in JSON_SUFFIXES:
        return structured.parse_json(str(path), text, options.get("split") or "train", is_header)
    return parse_delimited(str(path), text, suffix, options.get("delimiter"), is_header)
