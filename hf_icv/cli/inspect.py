"""`hf-icv inspect`"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option

from hf_icv.cli import options as o
from hf_icv.cli.choices import Read, Tokens


def inspect(
    names: Annotated[
        list[str], Argument(metavar="FILE | ID...", help="One file of data, or adapters: folders or Hub ids.")
    ],
    *,
    kind: Annotated[
        Literal["pairs", "statements"] | None,
        Option("--as", help="Read it so, and it may be a Hub data set. By default, a file is read as what it holds."),
    ] = None,
    rows: Annotated[int, Option(min=1, help="How many of a file's rows to show.")] = 3,
    model: Annotated[str | None, Option(metavar="ID", help="Show which tokens this model reads and steers.")] = None,
    read: Annotated[Read, Option(help="As in fit.")] = "mean",
    tokens: Annotated[Tokens, Option(help="As in fit.")] = "all",
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the adapters in a PNG, SVG or PDF file.")] = None,
    source: o.SourceColumn = None,
    target: o.TargetColumn = None,
    prompt: o.PromptColumn = None,
    text: o.TextColumn = None,
    label: o.LabelColumn = None,
    question: o.QuestionColumn = None,
    no_header: o.NoHeader = False,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    sheet: o.Sheet = None,
    split: o.Split = "train",
    subset: o.Subset = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "auto",
    revision: o.Revision = None,
    chat_template_kwargs: o.TemplateKwargs = None,
    as_json: o.Json = False,
) -> None:
    """Show how a file is read, or what is in adapters and how alike they are.

    Example: hf-icv inspect pairs.csv --model HuggingFaceTB/SmolLM2-135M-Instruct
    """
    columns = {"pairs": (source, target, prompt), "statements": (text, label, question)}
    kinds = {name for name, named in columns.items() if name == kind or set(named) != {None}}
    if len(kinds) > 1:
        raise BadParameter("Some of these flags are for pairs, and some for statements. Keep to one kind.")

    from hf_icv.cli import adapter_view, file_view
    from hf_icv.cli.inputs import Reader, is_data_file
    from hf_icv.cli.output import show_json
    from hf_icv.store.loading import load_model
    from hf_icv.tokens.chat import text_tokenizer

    if not kinds and not any(map(is_data_file, names)):
        if model is not None:
            raise BadParameter("--model is for a file of data. An adapter names its own model.")
        o.check_plot(plot)
        adapters = adapter_view.describe(names, revision)
        (show_json if as_json else adapter_view.show_adapters)(adapters)
        if plot is not None:
            adapter_view.draw(adapters, plot)
        return
    if len(names) > 1 or plot is not None:
        raise BadParameter("Inspect one file at a time, and without --plot, which is for adapters.")
    reader = Reader(no_header, encoding, delimiter, sheet, split, subset)
    found = file_view.describe(reader, names[0], {name: columns[name] for name in kinds or columns}, rows)
    if model is not None:
        base, tokenizer, _ = load_model(model, revision, device, dtype)
        tokenizer = text_tokenizer(tokenizer, asked=o.parse_template_kwargs(chat_template_kwargs))
        found["tokens"] = file_view.first_tokens(found, base, tokenizer, read, tokens)
    (show_json if as_json else file_view.show_file)(found)
