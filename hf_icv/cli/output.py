"""Print results to stdout and notes to stderr, keeping users' text as text."""

import csv
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hf_icv import cli
from hf_icv.text.highlight import plain

_BEST = 5  # the settings of a sweep that are printed


def note(message: Any, heading: str = "", style: str = "bold") -> None:
    Console(stderr=True).print(Text.assemble((heading, style), plain(message)), soft_wrap=True)


def show(message: Any) -> None:
    Console().print(plain(message), soft_wrap=True)


def show_json(result: Any) -> None:
    print(json.dumps(result, indent=2))


def show_table(columns: Sequence[str], rows: Iterable[Sequence[Any]], *, lines: bool = False) -> None:
    table = Table(box=box.ROUNDED, show_lines=lines)
    for column in columns:
        table.add_column(plain(column), overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    Console().print(table)


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """With a BOM, which Excel needs to read UTF-8, and an apostrophe before text that it would run."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell

    with cli.lib.new_file(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        # Quoted throughout, so that a spreadsheet that splits at semicolons cannot start a cell mid-text.
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([columns, *(map(inert, row) for row in rows)])


def report_scores(table: Mapping[str, Sequence[Any]], out: Path | None, as_json: bool) -> None:
    """Print a probe's scores, or write them to `out`. `table` holds each column under its name."""
    columns = [name for name in table if name != "tokens"]
    rows = list(zip(*(table[name] for name in columns), strict=True))
    if out is not None:
        write_csv(out, columns, ([_cell(cell) if isinstance(cell, list) else cell for cell in row] for row in rows))
        note(f"Wrote {len(rows)} scores to {out}.")
    if as_json:
        show_json([dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)])
    elif "tokens" in table:
        for probability, scores in zip(table["probability"], table["tokens"], strict=True):
            Console().print(plain(_cell(probability)), scores, soft_wrap=True)
    elif out is None:
        show_table(columns, (list(map(_cell, row)) for row in rows))


def report_sweeps(sweeps: "Mapping[str, cli.lib.Comparison]", out: Path, as_json: bool) -> None:
    """Save each style's sweep in `out`, and print its best settings."""
    cli.lib.save_sweeps(sweeps, out)
    note(f"Wrote {', '.join(cli.lib.SWEEP_FILES)} in {out}.")
    if as_json:
        show_json({style: sweep.model_dump(mode="json") for style, sweep in sweeps.items()})
        return
    for style, sweep in sweeps.items():
        show(f"Templates: {style}. {sweep.method()}")
        show(f"The best {_BEST} of {len(sweep.probes)} settings. They are ranked on the test set, so they lean high.")
        for table in sweep.best(_BEST).tables():
            show_table(*table)


def _cell(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return "yes" if value else ""
    if isinstance(value, list):  # a chat
        return json.dumps(value, ensure_ascii=False)
    return f"{value:.3f}" if isinstance(value, float) else str(value)
