"""Read the file or the Hub data set that a command's argument names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_icv.backbone.identity import is_hub_id
from hf_icv.data.exchanges import as_turns
from hf_icv.data.files import SUFFIXES, FileOptions, open_grid
from hf_icv.data.grid import Grid
from hf_icv.data.pairs import pair_header, pairs_in
from hf_icv.data.statements import Statements, statements_in, text_header, texts_in
from hf_icv.data.structured import load_dataset
from hf_icv.data.table import Reading
from hf_icv.tokens.prompts import Prompt


@dataclass(frozen=True)
class Reader:
    """How to read a file or a Hub data set."""

    no_header: bool = False
    encoding: str | None = None
    delimiter: str | None = None
    sheet: str | None = None
    split: str = "train"
    subset: str | None = None

    def pairs(self, name: str, source: str | None, target: str | None, prompt: str | None) -> list[tuple[Any, ...]]:
        return self.as_pairs(name, source, target, prompt).items

    def statements(
        self, name: str, text: str | None = None, label: str | None = None, question: str | None = None
    ) -> Statements:
        reading = self.as_statements(name, text, label, question)
        return reading.items, reading.labels

    def as_pairs(self, name: str, source: str | None, target: str | None, prompt: str | None) -> Reading:
        grid = self._dataset(name) or open_grid(name, pair_header(source, target), self._options())
        return pairs_in(grid, source, target, prompt, self._options()["header"])

    def as_statements(self, name: str, text: str | None, label: str | None, question: str | None) -> Reading:
        grid = self._dataset(name) or open_grid(name, text_header(text), self._options())
        return statements_in(grid, text, label, question, self._options()["header"])

    def texts(self, name: str, role: str, column: str | None = None) -> list[Any]:
        """For the role "prompt", they are chats if the file has system prompts, earlier turns or tools."""
        grid = self._dataset(name) or open_grid(name, text_header(column, role), self._options())
        return texts_in(grid, role, column, self._options()["header"])

    def _dataset(self, name: str) -> Grid | None:
        return load_dataset(name, self.split, self.subset) if _is_dataset(name) else None

    def _options(self) -> FileOptions:
        header = False if self.no_header else None
        return FileOptions(
            header=header, encoding=self.encoding, delimiter=self.delimiter, sheet=self.sheet, split=self.split
        )


def as_texts(statements: list[Any]) -> list[Prompt]:
    """For a concept probe, to which a question with its answer is a chat."""
    return [as_turns(each) if isinstance(each, tuple) else each for each in statements]


def _is_dataset(name: str) -> bool:
    """A mistyped file name is not sent to the Hub."""
    return (
        "/" in name and is_hub_id(name) and Path(name).suffix.lower() not in SUFFIXES and not Path(name).parent.exists()
    )


def is_data_file(name: str) -> bool:
    return Path(name).is_file() or (Path(name).suffix.lower() in SUFFIXES and not Path(name).is_dir())
