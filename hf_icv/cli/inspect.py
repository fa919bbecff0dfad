"""`hf-icv inspect`"""

from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from hf_icv import cli
from hf_icv.cli import options as o
from hf_icv.cli.output import show_json
from hf_icv.data.shapes import SUFFIXES


def inspect(
    names: Annotated[
        list[str], Argument(metavar="FILE | ID...", help="One file of data, or adapters: folders or Hub ids.")
    ],
    *,
    kind: Annotated[
        Literal["pairs", "statements"] | None,
        Option("--as", help="What to read it as. A Hub data set needs this. By default, a file's contents decide."),
    ] = None,
    rows: Annotated[int, Option(min=1, help="How many of a file's rows to show.")] = 3,
    model: Annotated[
        str | None,
        Option(metavar="ID", help="Show which tokens of the first row a fit on this model reads and steers."),
    ] = None,
    read: Annotated[o.Read, Option(help="With --model: as in fit.")] = "mean",
    tokens: Annotated[o.Tokens, Option(help="With --model: as in fit.")] = "all",
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the adapters in a PNG, SVG or PDF file.")] = None,
    pair_columns: o.PairColumns,
    statement_columns: o.StatementColumns,
    reader: o.Reader,
    loading: o.Loading,
    chat_template_kwargs: o.TemplateKwargs = None,
    as_json: o.Json = False,
) -> None:
    """Show how a file is read, or what is in adapters and how alike they are.

    For a file, it shows the columns that are used and the first rows. For adapters, it shows their settings, the
    length of their vectors at each block, and the cosines between those of one base model. A probe counts as the
    adapter that steers along its direction.

    Example: hf-icv inspect pairs.csv --model HuggingFaceTB/SmolLM2-135M-Instruct
    """
    columns = {"pairs": pair_columns, "statements": statement_columns}
    kinds = {name for name, named in columns.items() if name == kind or set(named) != {None}}
    if len(kinds) > 1:
        raise BadParameter("Some of these flags are for pairs, and some for statements. Keep to one kind.")

    if not kinds and not any(map(_is_data_file, map(Path, names))):
        if model is not None:
            raise BadParameter("--model is for a file of data. An adapter names its own model.")
        o.check_plot(plot)
        adapters = cli.adapter_view.describe(names, loading.revision)
        (show_json if as_json else cli.adapter_view.show_adapters)(adapters)
        if plot is not None:
            cli.adapter_view.draw(adapters, plot)
        return

    if len(names) > 1 or plot is not None:
        raise BadParameter("Inspect one file at a time, and without --plot, which is for adapters.")
    ways = {
        "pairs": partial(reader.pairs, names[0], pair_columns),
        "statements": partial(reader.statements, names[0], statement_columns),
    }
    found = cli.file_view.describe({name: ways[name] for name in kinds or ways}, rows)
    if model is not None:
        base, tokenizer, _ = cli.lib.load_model(model, *loading)
        tokenizer = cli.lib.text_tokenizer(tokenizer, asked=o.parse_template_kwargs(chat_template_kwargs))
        found["tokens"] = cli.file_view.first_tokens(found, base, tokenizer, read, tokens)
    (show_json if as_json else cli.file_view.show_file)(found)


def _is_data_file(path: Path) -> bool:
    return path.is_file() or (path.suffix.lower() in SUFFIXES and not path.is_dir())
