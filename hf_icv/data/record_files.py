"""JSON Lines files in which a fit keeps what its teacher wrote, and which users may edit."""

import json
import shutil
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar

from hf_icv.data.structured import without_repeats
from hf_icv.data.text import check_file, check_size, read_text
from hf_icv.records import Record

Kind = TypeVar("Kind", bound=Record)


def read_records(path: Path, kind: type[Kind], what: str) -> Iterator[tuple[str, Kind]]:
    """Each with its place, for an error. There are none if the file is still to be made."""
    if not path.exists():
        return
    check_file(path)
    check_size(path.stat().st_size, str(path))
    for number, line in enumerate(read_text(path, None).split("\n"), start=1):
        if not line.strip():
            continue
        place = f"{path}, line {number}"
        try:
            record = json.loads(line, object_pairs_hook=partial(without_repeats, place))
        except (json.JSONDecodeError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise ValueError(f"{place}: this is not a JSON object. A {what} has one on each line.")
        yield place, kind.parse(record, f"{place},")


def write_records(path: Path, records: Iterable[Record]) -> None:
    """Whole and then renamed, so that a fit that is stopped leaves no half of a line."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.part")
    draft.touch()
    if path.exists():
        shutil.copymode(path, draft)
    draft.write_text("".join(f"{record.model_dump_json()}\n" for record in records), "utf-8")
    draft.replace(path)
