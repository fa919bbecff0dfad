"""Fit probes for truth or for a concept, and score texts with them.

Example: hf-icv probe fit statements.csv --model HuggingFaceTB/SmolLM2-360M-Instruct --out truth
"""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from typer import Argument, BadParameter, Option

from hf_icv import cli
from hf_icv.cli import options as o
from hf_icv.cli.output import note, report_scores, report_sweeps, show, show_json
from hf_icv.probes.truth.templates import STYLES, check_templates
from hf_icv.quality import warn_of_quality
from hf_icv.registry import TRUTH_METHODS

MethodName: Any = Literal[("auto", *TRUTH_METHODS)]
File = Annotated[str, Argument(help="Statements: a file, or a Hub data set's id.")]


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

    def config(self, method: str = "auto", **weights: Any) -> "cli.lib.ProbeConfig":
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
            **weights,
        )


class Weights(NamedTuple):
    variance: Annotated[float | None, Option(help="α of vincs: vary between statements. 1 by default.")] = None
    invariance: Annotated[float | None, Option(help="β of vincs: agree across templates. 2 by default.")] = None
    covariance: Annotated[float | None, Option(help="γ of vincs: oppose the two answers. 1 by default.")] = None
    supervision: Annotated[float | None, Option(help="σ of vincs: separate the labels. 256 by default.")] = None


def fit(
    file: File,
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
    method: Annotated[
        MethodName, Option(help="auto means direct, or vincs with no labels or with weights, templates or --chat.")
    ] = "auto",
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

    The methods direct, mean_diff and logistic need labels. vincs finds a direction by four weighted terms.
    With --concept, every text needs a label, and there is no method, weight or template to choose.

    Example: hf-icv probe fit statements.csv --model HuggingFaceTB/SmolLM2-360M-Instruct --out truth
    """
    for_truth = method != "auto" or asking.template or asking.answers or asking.chat or set(weights) != {None}
    if concept is not None and for_truth:
        raise BadParameter("--concept takes no method, weights, templates or --chat, which are for truth probes.")
    if concept is None and false_alarms is not None:
        raise BadParameter("--false-alarms sets a concept probe's threshold, so it needs --concept.")
    config = asking.config(method, **weights._asdict())
    if concept is not None:
        cli.lib.check_name(concept)
    reading = reader.statements(file, columns)
    texts, labels = reading.items, reading.labels
    what, yes, no = ("statements", "true", "false") if concept is None else ("texts", "with the concept", "without")
    note(f"Read {len(texts)} {what}: {labels.count(1)} {yes}, {labels.count(0)} {no}, {labels.count(None)} unlabelled.")
    if concept is not None and None in labels:
        raise ValueError("A concept probe needs a label for every text: 1 if it has the concept, and 0 if not.")
    cli.lib.check_destination(out, "probe" if concept is None else "concept")
    cli.lib.check_writable(out)

    base, tokenizer, commit = cli.lib.load_model(model, *loading)
    options: dict[str, Any] = {"batch_size": batch_size, "blocks": blocks}
    probe: cli.lib.Probe | cli.lib.ConceptProbe
    if concept is None:
        probe = cli.lib.fit_probe(base, tokenizer, texts, labels, config=config, **options)
    else:
        options |= {"layers": config.layers, "seed": config.seed, "chat_template_kwargs": config.chat_template_kwargs}
        options |= {} if false_alarms is None else {"false_alarms": false_alarms}
        probe = cli.lib.fit_concept_probe(base, tokenizer, _as_prompts(texts), labels, name=concept, **options)
    probe.save_pretrained(out, base_revision=commit)

    if as_json:
        threshold = {"threshold": probe.threshold} if isinstance(probe, cli.lib.ConceptProbe) else {}
        validation = probe.validation.model_dump(mode="json") | {"beats_chance": probe.validation.beats_chance}
        show_json({"out": str(out), "layer": probe.layer, **threshold, "validation": validation})
    else:
        show(f"{probe.validation}\n\nChose block {probe.layer}, and saved the probe in {out}.")
        if isinstance(probe, cli.lib.ConceptProbe):
            show(f"Its threshold is {probe.threshold:.3g}, which finds {probe.stored.found:.0%} in cross-validation.")


def score(
    probe: Annotated[str, Argument(metavar="ID", help="The probe: a folder or a Hub id.")],
    file: File,
    *,
    layer: Annotated[int | None, Option(help="Score at this fitted block instead of the chosen one.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the scores to a new CSV file.")] = None,
    tokens: Annotated[
        bool, Option("--tokens", help="Colour each text by a concept probe's score for each token.")
    ] = False,
    turns: Annotated[
        list[str] | None,
        Option(metavar="ROLE", help="Which turns of a chat count: last, or a role. Repeat it for several roles."),
    ] = None,
    columns: o.StatementColumns,
    reader: o.Reader,
    base: o.StoredBase,
    batch_size: o.BatchSize = None,
    as_json: o.Json = False,
) -> None:
    """Print a probe's probability for each text.

    A truth probe gives P(true), and marks the statements that are unlike those it was validated on. A concept probe
    flags the texts that reach its threshold.

    Example: hf-icv probe score truth claims.txt
    """
    if out is not None:
        cli.lib.check_new_file(out)
    reading, source = reader.statements(file, columns), cli.lib.Source(probe, revision=base.revision)
    loaded, texts = cli.lib.load_probe(source), reading.items
    loaded.allow_other_model = base.allow_other_model
    counted = cli.lib.check_turns("last" if turns == ["last"] else turns or None)
    if (tokens or turns) and not isinstance(loaded, cli.lib.ConceptProbe):
        raise BadParameter(f"--tokens and --turns are for concept probes. This {loaded.noun} scores whole texts.")
    if not isinstance(loaded, cli.lib.Probe | cli.lib.ConceptProbe) and not all(isinstance(t, str) for t in texts):
        raise ValueError(f"{file} has chats or questions, and this command gives a {loaded.noun} only plain texts.")
    if not loaded.validation.beats_chance:
        warn_of_quality("This probe did not beat chance when it was fitted. Do not trust its scores.")
    model, tokenizer = cli.lib.load_base(loaded.stored, source, base.model, base.device, base.dtype)

    options: dict[str, Any] = {"layer": layer, "batch_size": batch_size}
    marks: dict[str, list[Any]] = {}
    if isinstance(loaded, cli.lib.ConceptProbe):
        prompts = _as_prompts(texts)
        scores = loaded.score(model, tokenizer, prompts, turns=counted, **options).tolist()
        if layer is None:  # the threshold is the chosen block's
            marks["flagged"] = [each >= loaded.threshold for each in scores]
        if tokens:
            marks["tokens"] = [loaded.score_tokens(model, tokenizer, p, turns=counted, layer=layer) for p in prompts]
    elif isinstance(loaded, cli.lib.Probe) and loaded.stored.familiarity_limit is not None:
        found = loaded.assess(model, tokenizer, texts, **options)
        scores, marks["unfamiliar"] = found.probability.tolist(), found.unfamiliar.tolist()
        if count := sum(marks["unfamiliar"]):
            note(f"{count} of {len(texts)} statements are unfamiliar to the probe, so their scores are held near 0.5.")
    else:
        if isinstance(loaded, cli.lib.Probe):
            note(cli.lib.CANNOT_TELL)
        scores = loaded.score(model, tokenizer, texts, **options).tolist()

    noun, figure = ("statement", "p_true") if isinstance(loaded, cli.lib.Probe) else ("text", "probability")
    table: dict[str, Any] = {noun: texts}
    if all(isinstance(each, tuple) for each in texts):
        table = dict(zip(("question", "answer"), zip(*texts, strict=True), strict=True))
    labels = {} if set(reading.labels) == {None} else {"label": reading.labels}
    report_scores(table | {figure: scores} | labels | marks, out, as_json)


def sweep(
    file: File,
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


def _as_prompts(statements: list[Any]) -> list[Any]:
    """To a concept probe, a question with its answer is a chat."""
    return [cli.lib.as_turns(each) if isinstance(each, tuple) else each for each in statements]
