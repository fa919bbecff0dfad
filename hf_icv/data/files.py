"""Choose the parser for a file."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from hf_icv.data import structured
from hf_icv.data.delimited import parse_delimited
from hf_icv.data.documents import parse_json
from hf_icv.data.grid import Grid, Row
from hf_icv.data.text import check_file, check_size, read_text

_JSON = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".txt", ".md", *_JSON, ".parquet", ".xlsx")


class FileOptions(TypedDict, total=False):
    """What a file may leave open."""

    header: bool | None
    """`False` if the first row is data."""
    encoding: str | None
    delimiter: str | None
    sheet: str | None
    split: str | None
    """Of a JSON file that holds several. By default `"train"`."""


def open_grid(file: str | os.PathLike[str], is_header: Callable[[Row], bool], options: FileOptions) -> Grid:
    """The cells of a file, parsed by its suffix. `is_header` helps to tell the delimiter."""
    if unknown := options.keys() - FileOptions.__annotations__.keys():
        raise TypeError(f"Unknown option {min(unknown)!r}. The options are {list(FileOptions.__annotations__)}.")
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
    if suffix in _JSON:
        return parse_json(str(path), text, options.get("split") or "train", is_header)
    return parse_delimited(str(path), text, suffix, options.get("delimiter"), is_header)
