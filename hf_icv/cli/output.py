"""Print results to stdout and notes to stderr, keeping users' text as text."""

import csv
import json
import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from jinja2 import TemplateError
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from safetensors import SafetensorError

from hf_icv.store.save import new_file
from hf_icv.text.highlight import TokenScores, plain

MISTAKES = (ValueError, OSError, ImportError, OverflowError, SafetensorError, TemplateError, torch.OutOfMemoryError)
"""What a user can mend, and so gets as a message with no traceback."""


def note(message: Any, heading: str = "", style: str = "bold") -> None:
    Console(stderr=True).print(Text.assemble((heading, style), plain(message)), soft_wrap=True)


def log_to_terminal(logger: logging.Logger) -> None:
    """Show the logger's records as notes."""

    class Notes(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            note(self.format(record), "Warning: " * (record.levelno >= logging.WARNING), "bold yellow")

    logger.handlers, logger.propagate = [Notes()], False
    logger.setLevel(logging.INFO)


def show(message: Any) -> None:
    Console().print(plain(message), soft_wrap=True)


def show_scores(heading: str, scores: TokenScores) -> None:
    Console().print(plain(heading), scores, soft_wrap=True)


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

    with new_file(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        # Quoted throughout, so that a spreadsheet that splits at semicolons cannot start a cell mid-text.
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows([columns, *(map(inert, row) for row in rows)])
