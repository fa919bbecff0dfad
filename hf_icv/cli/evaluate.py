"""`hf-icv evaluate`"""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from hf_icv.cli import options as o
from hf_icv.cli.choices import TOPIC_MODEL


def evaluate(
    adapter: o.Adapter,
    *,
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="Prompts, one a line. A neutral set by default.")
    ] = None,
    expected: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of --prompts with a regular expression for each answer.")
    ] = None,
    judge: Annotated[str | None, Option(metavar="ID", help="A text-classification model.")] = None,
    label: Annotated[str | None, Option(help="The judge's label for the attribute.")] = None,
    pairs: Annotated[str | None, Option(metavar="FILE", help="Held-out pairs, which need no judge.")] = None,
    demonstrations: Annotated[str | None, Option(metavar="FILE", help="Pairs for the few-shot baseline.")] = None,
    instruction: Annotated[str | None, Option(help="A request in words, as a baseline.")] = None,
    strength: Annotated[
        list[float] | None, Option("--strength", "-s", help="Repeat it for several. 0.5, 1 and 1.5 by default.")
    ] = None,
    chat: Annotated[
        bool | None, Option("--chat/--no-chat", help="Use the chat template. By default, if fitted on replies.")
    ] = None,
    topic: Annotated[str, Option(metavar="ID", help="The embedding model that checks replies, or none.")] = TOPIC_MODEL,
    max_new_tokens: Annotated[int | None, Option(min=1, help="24 by default, and 64 for chat.")] = None,
    temperature: Annotated[float | None, Option(min=0, help="1 by default, and 0 for chat.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the sweep in a PNG, SVG or PDF file.")] = None,
    update_card: Annotated[bool, Option("--update-card", help="Save the figures with the adapter.")] = False,
    samples: Annotated[bool, Option("--samples", help="Put sample outputs on the card too.")] = False,
    source: o.SourceColumn = None,
    target: o.TargetColumn = None,
    prompt: o.PromptColumn = None,
    no_header: o.NoHeader = False,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    sheet: o.Sheet = None,
    split: o.Split = "train",
    subset: o.Subset = None,
    model: o.OtherModel = None,
    allow_other_model: o.AllowOtherModel = False,
    device: o.Device = "auto",
    dtype: o.Dtype = "auto",
    revision: o.Revision = None,
    batch_size: o.BatchSize = None,
    chat_template_kwargs: o.TemplateKwargs = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Measure an adapter at several strengths, beside prompting and a random vector.

    Example: hf-icv evaluate cheerful --pairs held_out.csv --plot sweep.png
    """
    if update_card and not Path(adapter).is_dir():
        raise BadParameter("--update-card writes to the adapter's folder, so ID must be one.")
    if update_card and model is not None:
        raise BadParameter("The card names the stored base model, so --update-card cannot go with --model.")
    if samples and not update_card:
        raise BadParameter("--samples puts outputs on the card, so it needs --update-card.")
    if expected is not None and prompts is None:
        raise BadParameter("--expected names a column of the --prompts file, so it needs that.")
    o.check_plot(plot)

    from hf_icv.cli.inputs import Reader
    from hf_icv.cli.output import note, show, show_json, show_table
    from hf_icv.evaluation.evaluate import STRENGTHS
    from hf_icv.evaluation.evaluate import evaluate as evaluate_adapter
    from hf_icv.model.kinds import load_adapter
    from hf_icv.store.save import check_writable

    if update_card:
        check_writable(Path(adapter))
    reader = Reader(no_header, encoding, delimiter, sheet, split, subset)
    held_out, shots = (reader.pairs(name, source, target, prompt) if name else None for name in (pairs, demonstrations))
    reader = Reader(no_header and not (pairs or demonstrations), encoding)  # the other flags describe the pairs
    texts = None if prompts is None else reader.texts(prompts, "prompt")
    answers = reader.texts(prompts, "expected", expected) if prompts and expected else None
    variables = o.parse_template_kwargs(chat_template_kwargs)
    if judge is None and pairs is None:
        note("With neither --judge nor --pairs, this measures the side effects and not the attribute.")

    steered, tokenizer = load_adapter(adapter, revision, model, device, dtype, allow_other_model=allow_other_model)
    report = evaluate_adapter(
        steered,
        tokenizer,
        texts,
        judge=judge,
        label=label,
        pairs=held_out,
        demonstrations=shots,
        instruction=instruction,
        strengths=strength or STRENGTHS,
        chat=chat,
        topic=False if topic == "none" else topic,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        batch_size=batch_size,
        seed=seed,
        expected=answers,
        chat_template_kwargs=variables,
    )
    if as_json:
        show_json(report.model_dump(mode="json"))
    else:
        columns, rows = report.table()
        by_figure = list(zip(columns, *rows, strict=True))  # conditions across, which fits a terminal
        show_table(by_figure[0], by_figure[1:])
        show(report.method())
        show_table(("Prompt", "Unsteered", "Steered"), report.sample_table(), lines=True)
    if update_card:
        steered.attach_evaluation(report, samples=samples)
        steered.save_pretrained(adapter)
    if plot is not None:
        report.plot(plot)
