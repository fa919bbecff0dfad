"""Options that several commands share, so that they are spelled alike."""

from __future__ import annotations

import json
import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Option

if TYPE_CHECKING:
    from hf_icv.runtime.decay import LambdaDecay

_model_option = partial(Option, rich_help_panel="Model")
_file_option = partial(Option, rich_help_panel="Reading the file")

Model = Annotated[str, Option(metavar="ID", help="The base model: a Hub id or a folder.")]
Adapter = Annotated[str, typer.Argument(metavar="ID", help="The adapter: a folder or a Hub id.")]
StatementFile = Annotated[str, typer.Argument(help="Statements: a file, or a Hub data set's id.")]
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
BatchSize = Annotated[int | None, _model_option(min=1, help="The most texts in one forward pass.")]
Blocks = Annotated[str | None, _model_option(help="The path of the model's list of blocks, if it is not found.")]
Seed = Annotated[int, Option(min=0, max=2**32 - 1, help="The random seed.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Layers = Annotated[str | None, Option(metavar="LIST", help="Zero-based blocks, such as 10-19 or 4,8,-1.")]
Decay = Annotated[
    str | None,
    Option(
        metavar="NAME:VALUE[:FLOOR]",
        help="exponential:RATE, linear:STEPS, cosine:STEPS or step:STEPS, such as exponential:0.9:0.3, or none.",
    ),
]
System = Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")]
TemplateKwargs = Annotated[
    str | None,
    _model_option(metavar="JSON", help="""Variables for the chat template, such as '{"enable_thinking": false}'."""),
]

NoHeader = Annotated[bool, _file_option("--no-header", help="The first row is data.")]
Encoding = Annotated[str | None, _file_option(help="The file's encoding, if it is not detected.")]
Delimiter = Annotated[str | None, _file_option(help="What separates the columns, if it is not detected.")]
Sheet = Annotated[str | None, _file_option(help="The sheet of a workbook that has several.")]
Split = Annotated[str, _file_option(help="The split of a JSON file or a Hub data set, such as train or train[:64].")]
Subset = Annotated[str | None, _file_option(help="The configuration of a Hub data set that has several.")]
SourceColumn = Annotated[str | None, _file_option(metavar="COLUMN", help="The texts to steer away from.")]
TargetColumn = Annotated[str | None, _file_option(metavar="COLUMN", help="The texts to steer towards.")]
PromptColumn = Annotated[
    str | None, _file_option(metavar="COLUMN", help='The prompts that both reply to, or "" for none.')
]
TextColumn = Annotated[str | None, _file_option(metavar="COLUMN", help="The statements.")]
QuestionColumn = Annotated[
    str | None, _file_option(metavar="COLUMN", help='The questions that they answer, or "" for none.')
]
LabelColumn = Annotated[str | None, _file_option(metavar="COLUMN", help='Their labels, or "" for none.')]


def parse_layers(text: str | None) -> list[int] | None:
    if text is None:
        return None
    layers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(-?\d{1,4})(?:-(-?\d{1,4}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise typer.BadParameter(
                f"{part!r} is not a block or a rising range, as in 10-19 or 4,8,-1.", param_hint="--layers"
            )
        layers += span
    return layers


def check_plot(path: Path | None) -> None:
    if path is None:
        return
    if path.is_dir() or not path.parent.is_dir() or path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter("Name a .png, .svg or .pdf file in a folder that exists.", param_hint="--plot")

    from hf_icv.extras import require
    from hf_icv.store.save import check_writable

    require("matplotlib", "plot", "Plotting")
    check_writable(path.parent)


def parse_template_kwargs(text: str | None) -> dict[str, Any] | None:
    from hf_icv.tokens.chat import check_template_kwargs

    try:
        return None if text is None else check_template_kwargs({**json.loads(text)})
    except (json.JSONDecodeError, TypeError):
        raise typer.BadParameter(
            f"""{text!r} is not a JSON object such as '{{"enable_thinking": false}}'.""",
            param_hint="--chat-template-kwargs",
        ) from None


def parse_decay(text: str | None) -> LambdaDecay | None:
    from hf_icv.runtime import decay

    try:
        return None if text is None else decay.parse_decay(text)
    except decay.Misspelt as error:
        raise typer.BadParameter(str(error), param_hint="--decay") from None
