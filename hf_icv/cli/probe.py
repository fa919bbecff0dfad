"""Fit probes for truth, for a concept or for the model's own answers, and score texts with them.

Example: hf-icv probe fit statements.csv --model HuggingFaceTB/SmolLM2-360M-Instruct --out truth
"""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from typer import Argument, BadParameter, Option

from hf_icv import cli
from hf_icv.cli import options as o
from hf_icv.cli.output import note, report_sweeps, show, show_json
from hf_icv.probes.truth.templates import STYLES, check_templates
from hf_icv.registry import TRUTH_METHODS

MethodName: Any = Literal[("auto", *TRUTH_METHODS)]


class Asking(NamedTuple):
    """How a truth probe puts a statement to the model, and at which blocks it is tried."""

    template: Annotated[
        list[str] | None,
        Option(help=f"{', '.join(STYLES)}, or your own text with {{statement}} in it. Repeat it for several."),
    ] = None
    answers: Annotated[
        tuple[str, str] | None,
        Option(metavar="NEGATIVE POSITIVE", help="The two answers to your own templates. By default, false and true."),
    ] = None
    chat: Annotated[bool, Option("--chat", help="Ask under the model's chat template.")] = False
    chat_template_kwargs: o.TemplateKwargs = None
    layers: o.Layers = None
    seed: o.Seed = 0

    def config(self, method: str = "auto", **settings: Any) -> "cli.lib.ProbeConfig":
        given, layers = self.template or ["default"], o.parse_layers(self.layers)
        if self.answers and not STYLES.keys().isdisjoint(given):
            raise BadParameter("--answers belong to templates of your own. Give them with --template.")
        templates = [check_templates([(text, *self.answers)] if self.answers else text) for text in given]
        return cli.lib.ProbeConfig(
            method,
            templates=[template for group in templates for template in group],
            layers=layers,
            chat=self.chat,
            seed=self.seed,
            chat_template_kwargs=o.parse_template_kwargs(self.chat_template_kwargs),
            **settings,
        )


class Weights(NamedTuple):
    variance: Annotated[float | None, Option(help="α of vincs: vary between statements. 1 by default.")] = None
    invariance: Annotated[float | None, Option(help="β of vincs: agree across templates. 2 by default.")] = None
    covariance: Annotated[float | None, Option(help="γ of vincs: oppose the two answers. 1 by default.")] = None
    supervision: Annotated[
        float | None, Option(help="σ of vincs: separate the labels. 256 by default, or 4 on negations.")
    ] = None


class Teaching(NamedTuple):
    """How a truth probe with few labels or none gets its negations."""

    teacher: Annotated[
        str | None, Option(metavar="ID", help="A chat model to write negations. By default, the model itself.")
    ] = None
    negations_file: Annotated[
        str | None, Option(metavar="FILE", help="Keeps what the teacher writes, so that you can resume or edit it.")
    ] = None
    contrast: Annotated[Literal["auto", "negations", "answers"], Option(help="What to compare a statement with.")] = (
        "auto"
    )


def fit(
    file: o.Statements,
    *,
    model: o.Model,
    out: o.Out,
    concept: Annotated[
        str | None, Option(metavar="NAME", help="Detect this property, which the texts labelled 1 have, and not truth.")
    ] = None,
    false_alarms: Annotated[
        float | None,
        Option(metavar="SHARE", help="For --concept: the share of other texts that it may flag. 0.05 by default."),
    ] = None,
    own_answers: Annotated[
        bool,
        Option(
            "--own-answers", help="Learn when the model answers rightly, from questions and their accepted answers."
        ),
    ] = False,
    method: Annotated[
        MethodName, Option(help="auto means direct, or vincs with few labels, negations or options of its own.")
    ] = "auto",
    teaching: Teaching,
    weights: Weights,
    asking: Asking,
    columns: o.StatementColumns,
    reader: o.Reader,
    loading: o.Loading,
    batch_size: o.BatchSize = None,
    blocks: o.Blocks = None,
    as_json: o.Json = False,
) -> None:
    """Fit a probe on statements, with or without labels, and save it.

    With few labels or none, each statement is compared with its negation, from the column negation or from a teacher.
    A column called group may name the subjects. The methods direct, mean_diff and logistic need labels.
    With --concept, every text needs a label. That and --own-answers have no method, weight or template to choose.

    Example: hf-icv probe fit statements.csv --model HuggingFaceTB/SmolLM2-360M-Instruct --out truth
    """
    for_truth = method != "auto" or asking.template or asking.answers or asking.chat or set(weights) != {None}
    for_truth = for_truth or teaching != Teaching()
    if concept is not None and own_answers:
        raise BadParameter("--concept and --own-answers make different probes. Choose one.")
    if (concept is not None or own_answers) and for_truth:
        flag = "--own-answers" if own_answers else "--concept"
        raise BadParameter(
            f"{flag} takes no method, weights, templates, teacher or --chat, which are for truth probes."
        )
    if concept is None and false_alarms is not None:
        raise BadParameter("--false-alarms sets a concept probe's threshold, so it needs --concept.")
    config = asking.config(method, contrast=teaching.contrast, **weights._asdict())
    if concept is not None:
        cli.lib.check_name(concept)
    options: dict[str, Any] = {"batch_size": batch_size, "blocks": blocks}
    if own_answers:
        given = reader.questions(file, columns)
    else:
        given = _labelled(reading := reader.statements(file, columns), concept)
        if concept is None and teaching.contrast != "answers":
            options |= cli.lib.negations_in(reading)
    cli.lib.check_destination(out, "answer" if own_answers else "probe" if concept is None else "concept")
    cli.lib.check_writable(out)

    base, tokenizer, commit = cli.lib.load_model(model, *loading)
    asked: dict[str, Any] = {
        "layers": config.layers,
        "seed": config.seed,
        "chat_template_kwargs": config.chat_template_kwargs,
    }
    probe: cli.lib.BaseProbe[Any]
    if own_answers:
        probe = cli.lib.fit_answer_probe(base, tokenizer, *given, **options | asked)
    elif concept is None:
        if teaching.teacher is not None:
            options["teacher"] = cli.lib.load_model(teaching.teacher, None, loading.device, loading.dtype)[:2]
        probe = cli.lib.fit_probe(
            base, tokenizer, *given, negations_file=teaching.negations_file, config=config, **options
        )
    else:
        options |= {} if false_alarms is None else {"false_alarms": false_alarms}
        probe = cli.lib.fit_concept_probe(base, tokenizer, *given, name=concept, **options | asked)
    probe.save_pretrained(out, base_revision=commit)
    _report(probe, out, as_json)


def _report(probe: "cli.lib.BaseProbe[Any]", out: Path, as_json: bool) -> None:
    negations = probe.negations if isinstance(probe, cli.lib.Probe) else None
    if as_json:
        own: dict[str, Any] = {"threshold": probe.threshold} if isinstance(probe, cli.lib.ConceptProbe) else {}
        own |= {"negations": negations.model_dump(mode="json")} if negations else {}
        validation = probe.validation.model_dump(mode="json") | {"beats_chance": probe.validation.beats_chance}
        show_json({"out": str(out), "layer": probe.layer, **own, "validation": validation})
    else:
        show(f"{probe.validation}\n\nChose block {probe.layer}, and saved the probe in {out}.")
        if negations:
            show(str(negations))
        if isinstance(probe, cli.lib.ConceptProbe):
            show(f"Its threshold is {probe.threshold:.3g}. In cross-validation:\n\n{probe.detection}")


def _labelled(reading: "cli.lib.Reading", concept: str | None) -> tuple[list[Any], list[Any]]:
    texts, labels = reading.items, reading.labels
    what, yes, no = ("statements", "true", "false") if concept is None else ("texts", "with the concept", "without")
    note(f"Read {len(texts)} {what}: {labels.count(1)} {yes}, {labels.count(0)} {no}, {labels.count(None)} unlabelled.")
    if concept is not None and None in labels:
        raise ValueError("A concept probe needs a label for every text: 1 if it has the concept, and 0 if not.")
    return texts if concept is None else o.as_prompts(texts), labels


def examples(
    description: Annotated[str, Argument(help="What the texts with the concept are about.")],
    *,
    model: Annotated[str, Option(metavar="ID", help="The chat model that writes them: a Hub id or a folder.")],
    out: Annotated[Path, Option(metavar="FILE", help="A new .jsonl file.")],
    loading: o.Loading,
) -> None:
    """Have a model write labelled texts for a concept probe, which you can edit and then give to probe fit.

    Example: hf-icv probe examples "health and illness" --model HuggingFaceTB/SmolLM2-1.7B-Instruct --out health.jsonl
    """
    if out.suffix.lower() != ".jsonl":
        raise BadParameter("The examples are written as JSON Lines, so end the name in .jsonl.", param_hint="--out")
    cli.lib.check_new_file(out)
    _, labels = cli.lib.write_concept_examples(description, cli.lib.load_model(model, *loading)[:2], file=out)
    note(f"Wrote {labels.count(1)} texts with the concept and {labels.count(0)} without to {out}. Check their labels.")


def sweep(
    file: o.Statements,
    *,
    model: o.Model,
    out: o.Out,
    asking: Asking,
    columns: o.StatementColumns,
    reader: o.Reader,
    loading: o.Loading,
    batch_size: o.BatchSize = None,
    blocks: o.Blocks = None,
    as_json: o.Json = False,
) -> None:
    """Compare 45 settings of the four weights of vincs on labelled statements, and plot them.

    It fits on 60% of the labelled statements and on all others, chooses blocks on 20%, and tests on the rest. Each
    built-in style of --template gets a sweep of its own.

    Example: hf-icv probe sweep statements.csv --model HuggingFaceTB/SmolLM2-360M-Instruct --out sweep
    """
    names = asking.template or ["default"]
    styles = {name: [name] for name in names} if set(names) <= STYLES.keys() else {"your own": names}
    configs = {style: asking._replace(template=given).config() for style, given in styles.items()}
    reading = reader.statements(file, columns)
    cli.lib.check_sweep_folder(out)

    base, tokenizer, _ = cli.lib.load_model(model, *loading)
    runner = cli.lib.Runner(base, batch_size=batch_size, blocks=blocks)
    sweeps = {
        style: cli.lib.sweep_weights(runner, tokenizer, reading.items, reading.labels, config)
        for style, config in configs.items()
    }
    report_sweeps(sweeps, out, as_json)
