"""Read the file or the Hub data set that a command's argument names."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_icv.data.files import SUFFIXES, FileOptions
from hf_icv.data.pairs import pairs_in, read_pairs
from hf_icv.data.statements import Statements, read_statements, read_texts, statements_in, texts_in
from hf_icv.data.structured import load_dataset
from hf_icv.models.identity import is_hub_id
from hf_icv.models.prompts import Prompt, as_turns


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
        if _is_dataset(name):
            return pairs_in(load_dataset(name, self.split, self.subset), source, target, prompt)
        return read_pairs(name, source=source, target=target, prompt=prompt, **self._options())

    def statements(
        self, name: str, text: str | None = None, label: str | None = None, question: str | None = None
    ) -> Statements:
        if _is_dataset(name):
            return statements_in(load_dataset(name, self.split, self.subset), text, label, question)
        return read_statements(name, text=text, label=label, question=question, **self._options())

    def texts(self, name: str, role: str, column: str | None = None) -> list[str]:
        if _is_dataset(name):
            return texts_in(load_dataset(name, self.split, self.subset), role, column)
        return read_texts(name, role, column, self._options())

    def _options(self) -> FileOptions:
        header = False if self.no_header else None
        return FileOptions(header=header, encoding=self.encoding, delimiter=self.delimiter, sheet=self.sheet)


def as_texts(statements: list[Any]) -> list[Prompt]:
    """For a concept probe, to which a question with its answer is a chat."""
    return [
        text if isinstance(text, str) else [*as_turns(text[0]), {"role": "assistant", "content": text[1]}]
        for text in statements
    ]


def _is_dataset(name: str) -> bool:
    """A mistyped file name is not sent to the Hub."""
    return (
        "/" in name and is_hub_id(name) and Path(name).suffix.lower() not in SUFFIXES and not Path(name).parent.exists()
    )
