"""The flags that several commands share. A `NamedTuple` among a command's parameters stands for all of its fields."""

import json
import re
import reprlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from typer import Argument, BadParameter, Option

from hf_icv import cli
from hf_icv.data.shapes import SUFFIXES
from hf_icv.extras import require

# The library defines these beside torch, which help cannot import. A test keeps the two alike.
Read = Literal["last", "mean"]
Tokens = Literal["all", "generated"]
Format = Literal["gguf", "lm-eval", "lora"]
DECAYS = {"exponential": "RATE", "linear": "STEPS", "cosine": "STEPS", "step": "STEPS"}
TOPIC_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

_KWARGS_EXAMPLE = """'{"enable_thinking": false}'"""

_model_option = partial(Option, rich_help_panel="Model")
_file_option = partial(Option, rich_help_panel="Reading the file")
_column_option = partial(_file_option, metavar="COLUMN")


def _check_decay(text: str | None) -> str | None:
    if text is not None and not re.fullmatch(rf"none|({'|'.join(DECAYS)})(:(\d+|\d*\.\d+)){{1,2}}", text):
        raise BadParameter(
            f"{reprlib.repr(text)} is not NAME:VALUE[:FLOOR], such as exponential:0.9. The names are "
            f"{', '.join(DECAYS)}."
        )
    return text


def _check_template_kwargs(text: str | None) -> str | None:
    try:
        json.dumps({} if text is None else {**json.loads(text)}, allow_nan=False)
    except (ValueError, TypeError):
        raise BadParameter(f"{text!r} is not a JSON object such as {_KWARGS_EXAMPLE}.") from None
    return text


Model = Annotated[str, Option(metavar="ID", help="The base model: a Hub id or a folder.")]
Adapter = Annotated[str, Argument(metavar="ID", help="The adapter: a folder or a Hub id.")]
OtherModel = Annotated[
    str | None, _model_option("--model", metavar="ID", help="Use this base model instead of the stored one.")
]
AllowOtherModel = Annotated[
    bool, _model_option("--allow-other-model", help="Run on a --model that is unrelated to the one that was fitted on.")
]
Out = Annotated[Path, Option(metavar="DIR", help="The folder to save in.")]
Device = Annotated[str, _model_option(help="auto, cpu, cuda, cuda:1, mps and so on.")]
Dtype = Annotated[
    Literal["auto", "float32", "bfloat16", "float16"],
    _model_option(help="auto is float32 on a CPU, and the stored dtype elsewhere."),
]
Revision = Annotated[str | None, _model_option(help="The branch, tag or commit of the repo that ID names.")]
Statements = Annotated[str, Argument(help="Statements: a file, or a Hub data set's id.")]
BatchSize = Annotated[
    int | None, _model_option(min=1, help="The most texts in one forward pass. By default, a token budget decides.")
]
Blocks = Annotated[
    str | None, _model_option(help="The path of the model's list of blocks, such as model.layers, if it is not found.")
]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The random seed.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
System = Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")]
Layers = Annotated[
    str | None,
    Option(metavar="LIST", help="Blocks, counted from 0, such as 10-19 or 4,8,-1. Negative ones count from the end."),
]
Decay = Annotated[
    str | None,
    Option(
        metavar="NAME:VALUE[:FLOOR]",
        callback=_check_decay,
        help=f"Weaken the steering as the text goes on: {', '.join(map(':'.join, DECAYS.items()))}, or none. "
        "It never falls below FLOOR, as in exponential:0.9:0.3.",
    ),
]
TemplateKwargs = Annotated[
    str | None,
    _model_option(
        metavar="JSON",
        callback=_check_template_kwargs,
        help=f"Variables for the chat template, such as {_KWARGS_EXAMPLE}.",
    ),
]


class Loading(NamedTuple):
    """How to load the model that a command names, in the order of `load_model`'s arguments."""

    revision: Revision = None
    device: Device = "auto"
    dtype: Dtype = "auto"


class StoredBase(NamedTuple):
    """How to load an adapter or a probe with its base model. The fields are keywords of `load_adapter`."""

    model: OtherModel = None
    allow_other_model: AllowOtherModel = False
    revision: Revision = None
    device: Device = "auto"
    dtype: Dtype = "auto"


class PairColumns(NamedTuple):
    source: Annotated[str | None, _column_option(help="The texts to steer away from: a name, or a number from 1.")] = (
        None
    )
    target: Annotated[str | None, _column_option(help="The texts to steer towards.")] = None
    prompt: Annotated[str | None, _column_option(help='The prompts that both reply to, or "" for none.')] = None


class StatementColumns(NamedTuple):
    text: Annotated[str | None, _column_option(help="The statements: a name, or a number from 1.")] = None
    label: Annotated[str | None, _column_option(help='Their labels, or "" for none.')] = None
    question: Annotated[str | None, _column_option(help='The questions that they answer, or "" for none.')] = None


class Reader(NamedTuple):
    """Reads the file or the Hub data set that an argument names."""

    no_header: Annotated[bool, _file_option("--no-header", help="The first row is data.")] = False
    encoding: Annotated[str | None, _file_option(help="The file's encoding, if it is not detected.")] = None
    delimiter: Annotated[str | None, _file_option(help="What separates the columns, if it is not detected.")] = None
    sheet: Annotated[str | None, _file_option(help="The sheet of a workbook that has several.")] = None
    split: Annotated[str, _file_option(help="The split of a JSON file or a Hub data set, such as train[:64].")] = (
        "train"
    )
    subset: Annotated[str | None, _file_option(help="The configuration of a Hub data set that has several.")] = None

    def pairs(self, name: str, columns: PairColumns) -> "cli.lib.Reading":
        return cli.lib.pairs_in(self._find(name), *columns, self._options())

    def statements(self, name: str, columns: StatementColumns) -> "cli.lib.Reading":
        return cli.lib.statements_in(self._find(name), *columns, self._options())

    def entries(self, name: str, columns: StatementColumns, *, by_line: bool) -> "Iterator[cli.lib.Entry]":
        """With `by_line`, a JSON Lines file is not held in memory, and a bad line gives an entry with an error."""
        if by_line and cli.lib.is_log(Path(name), self.encoding):
            return cli.lib.entries_in(Path(name), *columns, self._options())
        return iter(cli.lib.entries_of(self.statements(name, columns)))

    def questions(self, name: str, columns: StatementColumns) -> tuple[list[Any], list[list[str]]]:
        return cli.lib.questions_in(self._find(name), columns.question, columns.text, self._options())

    def texts(self, name: str, role: str, column: str | None = None) -> list[Any]:
        return cli.lib.texts_in(self._find(name), role, column, self._options())

    def _find(self, name: str) -> "cli.lib.Readable":
        path = Path(name)
        may_be_file = "/" not in name or path.suffix.lower() in SUFFIXES or path.parent.exists()
        if may_be_file or not cli.lib.is_hub_id(name):  # so a mistyped file name is not sent to the Hub
            return name
        return cli.lib.load_dataset(name, self.split, self.subset)

    def _options(self) -> "cli.lib.FileOptions":
        header = False if self.no_header else None
        return cli.lib.FileOptions(
            header=header, encoding=self.encoding, delimiter=self.delimiter, sheet=self.sheet, split=self.split
        )


def as_prompts(statements: list[Any]) -> list[Any]:
    """To a concept probe, a question with its answer is a chat."""
    return [cli.lib.as_turns(each) if isinstance(each, tuple) else each for each in statements]


def parse_layers(text: str | None) -> list[int] | None:
    if text is None:
        return None
    layers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(-?\d{1,4})(?:-(-?\d{1,4}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise BadParameter(
                f"{part!r} is not a block or a rising range, as in 10-19 or 4,8,-1.", param_hint="--layers"
            )
        layers += span
    return layers


def parse_template_kwargs(text: str | None) -> dict[str, Any] | None:
    return None if text is None else cli.lib.check_template_kwargs(json.loads(text))


def parse_decay(text: str | None) -> "cli.lib.LambdaDecay | None":
    return None if text is None else cli.lib.parse_decay(text)


def check_plot(path: Path | None) -> None:
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir() or path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadParameter("Name a .png, .svg or .pdf file in a folder that exists.", param_hint="--plot")
    require("matplotlib", "plot", "Plotting")
    cli.lib.check_writable(path.parent)
