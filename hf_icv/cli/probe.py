"""Fit truth probes, and score statements with them.

Example: hf-icv probe fit statements.csv --model HuggingFaceTB/SmolLM2-360M-Instruct --out truth
"""

from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from hf_icv.cli import options as o
from hf_icv.cli.inputs import Reader
from hf_icv.cli.output import note, show, show_json, show_table, write_csv
from hf_icv.cli.weight_sweep import check_sweep_folder, report_sweeps
from hf_icv.hub.fetch import Source
from hf_icv.hub.loading import load_base, load_model
from hf_icv.hub.save import check_destination, check_new_file
from hf_icv.models.runner import Runner
from hf_icv.probes.config import Method, ProbeConfig
from hf_icv.probes.fit import fit_probe
from hf_icv.probes.probe import Probe
from hf_icv.probes.storage import read_probe
from hf_icv.probes.templates import STYLES, Template, check_templates
from hf_icv.research.weight_sweep.statements import sweep_weights

File = Annotated[str, Argument(help="Statements: a file, or a Hub data set's id.")]
Templates = Annotated[
    list[str] | None,
    Option(help="random, standardized, or your own text with {statement} in it. Repeat it for several."),
]
Answers = Annotated[
    tuple[str, str] | None, Option(metavar="NEGATIVE POSITIVE", help="For your own templates: false true.")
]
Chat = Annotated[bool, Option("--chat", help="Ask under the model's chat template.")]


def fit(
    file: File,
    *,
    model: o.Model,
    out: o.Out,
    method: Annotated[Method, Option(help="The kind of probe.")] = "vincs",
    variance: Annotated[float | None, Option(help="α of vincs.")] = None,
    invariance: Annotated[float | None, Option(help="β of vincs.")] = None,
    covariance: Annotated[float | None, Option(help="γ of vincs.")] = None,
    supervision: Annotated[float | None, Option(help="σ of vincs.")] = None,
    template: Templates = None,
    answers: Answers = None,
    chat: Chat = False,
    chat_template_kwargs: o.TemplateKwargs = None,
    layers: o.Layers = None,
    text: o.TextColumn = None,
    label: o.LabelColumn = None,
    no_header: o.NoHeader = False,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    sheet: o.Sheet = None,
    split: o.Split = "train",
    subset: o.Subset = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "auto",
    revision: o.Revision = None,
    batch_size: o.BatchSize = None,
    blocks: o.Blocks = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Fit a probe on statements, with or without labels, and save it.

    Example: hf-icv probe fit statements.csv --model HuggingFaceTB/SmolLM2-360M-Instruct --out truth
    """
    weights, templates = (variance, invariance, covariance, supervision), _templates(template, answers)
    config = ProbeConfig(
        method,
        *weights,
        templates=templates,
        layers=o.parse_layers(layers),
        chat=chat,
        seed=seed,
        chat_template_kwargs=o.parse_template_kwargs(chat_template_kwargs),
    )
    statements, labels = Reader(no_header, encoding, delimiter, sheet, split, subset).statements(file, text, label)
    note(
        f"Read {len(statements)} statements: {labels.count(1)} true, {labels.count(0)} false, "
        f"{labels.count(None)} unlabelled."
    )
    check_destination(out, "probe")

    base, tokenizer, commit = load_model(model, revision, device, dtype)
    probe = fit_probe(base, tokenizer, statements, labels, config=config, batch_size=batch_size, blocks=blocks)
    probe.save_pretrained(out, base_revision=commit)
    if as_json:
        validation = probe.validation.model_dump(mode="json") | {"beats_chance": probe.validation.beats_chance}
        show_json({"out": str(out), "layer": probe.layer, "validation": validation})
    else:
        show(f"{probe.validation}\n\nChose block {probe.layer}, and saved the probe in {out}.")


def score(
    probe: Annotated[str, Argument(metavar="ID", help="The probe: a folder or a Hub id.")],
    file: File,
    *,
    layer: Annotated[int | None, Option(help="Score at this fitted block instead of the chosen one.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the scores to a new CSV file.")] = None,
    text: o.TextColumn = None,
    label: o.LabelColumn = None,
    no_header: o.NoHeader = False,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    sheet: o.Sheet = None,
    split: o.Split = "train",
    subset: o.Subset = None,
    model: o.OtherModel = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "auto",
    revision: o.Revision = None,
    batch_size: o.BatchSize = None,
    as_json: o.Json = False,
) -> None:
    """Print P(true) for each statement.

    Example: hf-icv probe score truth claims.txt
    """
    if out is not None:
        check_new_file(out)
    statements, labels = Reader(no_header, encoding, delimiter, sheet, split, subset).statements(file, text, label)
    source = Source(probe, revision=revision)
    stored, readouts = read_probe(source)
    if not stored.validation.beats_chance:
        note("This probe did not beat chance when it was fitted. Do not trust its scores.", "Warning: ", "bold yellow")
    base, tokenizer = load_base(stored, source, model, device, dtype)
    scores = Probe(stored, readouts).score(base, tokenizer, statements, layer=layer, batch_size=batch_size).tolist()

    columns = ("statement", "p_true", "label")[: 2 if set(labels) == {None} else 3]
    rows = [row[: len(columns)] for row in zip(statements, scores, labels, strict=True)]
    if out is not None:
        write_csv(out, columns, rows)
        note(f"Wrote {len(rows)} scores to {out}.")
    if as_json:
        show_json([dict(zip(columns, row, strict=True)) for row in rows])
    elif out is None:
        show_table(
            columns, [(row[0], f"{row[1]:.3f}", *("" if cell is None else cell for cell in row[2:])) for row in rows]
        )


def sweep(
    file: File,
    *,
    model: o.Model,
    out: o.Out,
    template: Templates = None,
    answers: Answers = None,
    chat: Chat = False,
    chat_template_kwargs: o.TemplateKwargs = None,
    layers: o.Layers = None,
    text: o.TextColumn = None,
    label: o.LabelColumn = None,
    no_header: o.NoHeader = False,
    encoding: o.Encoding = None,
    delimiter: o.Delimiter = None,
    sheet: o.Sheet = None,
    split: o.Split = "train",
    subset: o.Subset = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "auto",
    revision: o.Revision = None,
    batch_size: o.BatchSize = None,
    blocks: o.Blocks = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Try 45 settings of α, β, γ and σ on labelled statements, and plot them. Each style named is swept apart.

    Example: hf-icv probe sweep statements.csv --model HuggingFaceTB/SmolLM2-360M-Instruct --out sweep
    """
    names = template or ["default"]
    styles = {name: [name] for name in names} if set(names) <= STYLES.keys() else {"your own": names}
    configs = {
        style: ProbeConfig(
            templates=_templates(given, answers),
            layers=o.parse_layers(layers),
            chat=chat,
            seed=seed,
            chat_template_kwargs=o.parse_template_kwargs(chat_template_kwargs),
        )
        for style, given in styles.items()
    }
    statements, labels = Reader(no_header, encoding, delimiter, sheet, split, subset).statements(file, text, label)
    check_sweep_folder(out)
    base, tokenizer, _ = load_model(model, revision, device, dtype)
    runner = Runner(base, batch_size=batch_size, blocks=blocks)
    sweeps = {style: sweep_weights(runner, tokenizer, statements, labels, configs[style]) for style in configs}
    report_sweeps(sweeps, out, as_json)


def _templates(given: list[str] | None, answers: tuple[str, str] | None) -> list[Template]:
    given = given or ["default"]
    if answers and not STYLES.keys().isdisjoint(given):
        raise BadParameter("--answers belong to templates of your own. Give them with --template.")
    return [template for text in given for template in check_templates([(text, *answers)] if answers else text)]
