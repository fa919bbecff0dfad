"""Fit probes for truth or for a concept, and score texts with them.

Example: hf-icv probe fit statements.csv --model HuggingFaceTB/SmolLM2-360M-Instruct --out truth
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from hf_icv.cli import options as o
from hf_icv.cli.choices import MethodOrAuto

if TYPE_CHECKING:
    from hf_icv.probes.truth.templates import Template

Templates = Annotated[
    list[str] | None,
    Option(help="random, standardized, or your own text with {statement} in it. Repeat it for several."),
]
Answers = Annotated[
    tuple[str, str] | None, Option(metavar="NEGATIVE POSITIVE", help="For your own templates: false true.")
]
Chat = Annotated[bool, Option("--chat", help="Ask under the model's chat template.")]


def fit(
    file: o.StatementFile,
    *,
    model: o.Model,
    out: o.Out,
    concept: Annotated[
        str | None, Option(metavar="NAME", help="Detect this property, which the texts labelled 1 have, and not truth.")
    ] = None,
    false_alarms: Annotated[
        float | None,
        Option(
            metavar="SHARE",
            help="For --concept: the share of other texts that may reach its threshold. 0.05 by default.",
        ),
    ] = None,
    method: Annotated[MethodOrAuto, Option(help="The kind of truth probe.")] = "auto",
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
    batch_size: o.BatchSize = None,
    blocks: o.Blocks = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Fit a probe on statements, with or without labels, and save it.

    Example: hf-icv probe fit statements.csv --model HuggingFaceTB/SmolLM2-360M-Instruct --out truth
    """
    weights = variance, invariance, covariance, supervision
    if concept is not None and (method != "auto" or template or answers or chat or set(weights) != {None}):
        raise BadParameter("--concept takes no method, weights, templates or --chat, which are for truth probes.")
    if concept is None and false_alarms is not None:
        raise BadParameter("--false-alarms sets a concept probe's threshold, so it needs --concept.")

    from hf_icv.cli.inputs import Reader, as_texts
    from hf_icv.cli.output import note, show, show_json
    from hf_icv.probes.concept.fit import check_name, fit_concept_probe
    from hf_icv.probes.concept.probe import ConceptProbe
    from hf_icv.probes.truth.config import ProbeConfig
    from hf_icv.probes.truth.fit import fit_probe
    from hf_icv.probes.truth.probe import Probe
    from hf_icv.store.loading import load_model
    from hf_icv.store.save import check_destination, check_writable

    config = ProbeConfig(
        method,
        *weights,
        templates=_templates(template, answers),
        layers=o.parse_layers(layers),
        chat=chat,
        seed=seed,
        chat_template_kwargs=o.parse_template_kwargs(chat_template_kwargs),
    )
    if concept is not None:
        check_name(concept)
    statements, labels = Reader(no_header, encoding, delimiter, sheet, split, subset).statements(
        file, text, label, question
    )
    what, yes, no = ("statements", "true", "false") if concept is None else ("texts", "with the concept", "without")
    note(
        f"Read {len(statements)} {what}: {labels.count(1)} {yes}, {labels.count(0)} {no}, "
        f"{labels.count(None)} unlabelled."
    )
    if concept is not None and None in labels:
        raise ValueError("A concept probe needs a label for every text: 1 if it has the concept, and 0 if not.")
    check_destination(out, "probe" if concept is None else "concept")
    check_writable(out)

    base, tokenizer, commit = load_model(model, revision, device, dtype)
    options: dict[str, Any] = {"batch_size": batch_size, "blocks": blocks}
    probe: Probe | ConceptProbe
    if concept is None:
        probe = fit_probe(base, tokenizer, statements, labels, config=config, **options)
    else:
        options |= {"layers": config.layers, "seed": seed, "chat_template_kwargs": config.chat_template_kwargs}
        options |= {} if false_alarms is None else {"false_alarms": false_alarms}
        probe = fit_concept_probe(base, tokenizer, as_texts(statements), labels, name=concept, **options)
    probe.save_pretrained(out, base_revision=commit)
    threshold = {"threshold": probe.threshold} if isinstance(probe, ConceptProbe) else {}
    if as_json:
        validation = probe.validation.model_dump(mode="json") | {"beats_chance": probe.validation.beats_chance}
        show_json({"out": str(out), "layer": probe.layer, **threshold, "validation": validation})
    else:
        show(f"{probe.validation}\n\nChose block {probe.layer}, and saved the probe in {out}.")
        if isinstance(probe, ConceptProbe):
            show(f"Its threshold is {probe.threshold:.3g}, which finds {probe.stored.found:.0%} in cross-validation.")


def sweep(
    file: o.StatementFile,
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
    batch_size: o.BatchSize = None,
    blocks: o.Blocks = None,
    seed: o.Seed = 0,
    as_json: o.Json = False,
) -> None:
    """Try 45 settings of α, β, γ and σ on labelled statements, and plot them. Each style named is swept apart.

    Example: hf-icv probe sweep statements.csv --model HuggingFaceTB/SmolLM2-360M-Instruct --out sweep
    """
    names = template or ["default"]

    from hf_icv.cli.inputs import Reader
    from hf_icv.cli.weight_sweep import check_sweep_folder, report_sweeps
    from hf_icv.passes.runner import Runner
    from hf_icv.probes.truth.config import ProbeConfig
    from hf_icv.probes.truth.templates import STYLES
    from hf_icv.research.sweep import sweep_weights
    from hf_icv.store.loading import load_model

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
    statements, labels = Reader(no_header, encoding, delimiter, sheet, split, subset).statements(
        file, text, label, question
    )
    check_sweep_folder(out)
    base, tokenizer, _ = load_model(model, revision, device, dtype)
    runner = Runner(base, batch_size=batch_size, blocks=blocks)
    sweeps = {style: sweep_weights(runner, tokenizer, statements, labels, configs[style]) for style in configs}
    report_sweeps(sweeps, out, as_json)


def _templates(given: list[str] | None, answers: tuple[str, str] | None) -> list[Template]:
    given = given or ["default"]

    from hf_icv.probes.truth.templates import STYLES, check_templates

    if answers and not STYLES.keys().isdisjoint(given):
        raise BadParameter("--answers belong to templates of your own. Give them with --template.")
    return [template for text in given for template in check_templates([(text, *answers)] if answers else text)]
