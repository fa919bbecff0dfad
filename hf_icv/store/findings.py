"""What was measured of an adapter or a probe, in a form that prints, plots and goes on a card."""

import io
import os
from abc import abstractmethod
from importlib.util import find_spec
from typing import IO, Any, ClassVar, Self, TypeAlias

from hf_icv.extras import require
from hf_icv.records import Record
from hf_icv.text.highlight import plain

Table: TypeAlias = tuple[list[str], list[list[str]]]
"""The columns' names, and the rows."""
Picture: TypeAlias = str | os.PathLike[str] | IO[bytes]

FINDINGS = ("evaluation", "choices", "explanation")
"""The fields of a steering config that hold one."""


class Measurement(Record):
    field: ClassVar[str]
    """The field of a stored config that holds this kind."""

    @abstractmethod
    def tables(self) -> list[Table]:
        """The printed tables, each as column names and rows."""

    @abstractmethod
    def method(self) -> str:
        """A few sentences on how the figures were measured."""

    @abstractmethod
    def plot(self, file: Picture) -> None:
        """Plot the figures, to a path or a binary file. This needs the `plot` extra."""

    def pictures(self) -> dict[str, bytes]:
        """The files that go beside a card. There are none without the `plot` extra."""
        if not find_spec("matplotlib"):
            return {}
        self.plot(picture := io.BytesIO())
        return {f"hf_icv_{self.field}.png": picture.getvalue()}

    def to_json(self) -> str:
        """All of it as a JSON string."""
        return self.model_dump_json(indent=2)

    def __str__(self) -> str:
        return plain("\n".join(["\n\n".join(_aligned(*table) for table in self.tables()), self.method()])).plain


class Finding(Measurement):
    """Of an adapter. Its `field` is one of the `FINDINGS`."""

    adapter: str
    """A digest of the vector and the settings that were measured."""

    @abstractmethod
    def for_card(self, *, samples: bool) -> Self:
        """A copy with only what a card shows."""


def _aligned(columns: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (columns, *rows))


def panels(count: int) -> tuple[Any, list[Any]]:
    """A matplotlib figure, and its axes in a row."""
    figure = require("matplotlib.figure", "plot", "Plotting").Figure((3.3 * count, 3.2), layout="constrained")
    every = list(figure.subplots(1, count, squeeze=False)[0])
    for axes in every:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, every


def as_label(text: str) -> str:
    """Short, and not taken for a formula."""
    return text[:40].replace("$", r"\$")
