"""Fit a truth probe on statements alone, which are first tokenized, labelled and split."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from hf_icv.backbone.core import require_head
from hf_icv.backbone.workers import ALONE, Workers
from hf_icv.maths.vincs import check_labels
from hf_icv.passes.runner import Runner
from hf_icv.probes.readout import Figures, measure
from hf_icv.probes.truth.config import ProbeConfig, settle_method
from hf_icv.probes.truth.familiarity import Familiarity
from hf_icv.probes.truth.layers import Activations, Fitted, Result, map_layers, read_layers
from hf_icv.probes.truth.method import LayerFit, Rows, TruthMethod, check_readable, select
from hf_icv.probes.truth.statements import Statement, Texts, answer_log_odds, check_statements, encode_contrasts
from hf_icv.probes.truth.templates import CHAT_QUESTION, STYLES, Template, check_templates
from hf_icv.probes.validation import hold_out, set_aside, validate
from hf_icv.registry import TRUTH_METHODS
from hf_icv.text.copies import families
from hf_icv.tokens.chat import has_chat_template, text_tokenizer
from hf_icv.tokens.tokenizing import Tokenizer

_FEWEST_EXAMPLES = 4


def fit_on_statements(data: "ProbeData") -> Fitted:
    method, config, rows = data.method, data.config, data.rows

    def fit_layer(x: Tensor) -> tuple[LayerFit, Tensor]:
        """With the log-odds of the held-out examples."""
        readout, unseen, known = method.fit_layer(x, rows, config)
        readout = readout.cautious(unseen, known)
        return LayerFit(readout, unseen, known), method.log_odds(readout, select(x, rows.checked))

    with data.activations() as activations:
        results = data.map_layers(activations, fit_layer)
        fits = {layer: fit for layer, (fit, _) in results.items()}
        chosen = method.choose_layer({layer: fit.unseen for layer, fit in fits.items()}, fits[data.layers[0]].labels)
        x = activations(chosen)
        familiarity = Familiarity.fit(select(x, ~rows.held_out & ~rows.labels.isnan()), select(x, rows.checked))
    validation = validate(
        {layer: log_odds for layer, (_, log_odds) in results.items()},
        rows.labels[rows.checked],
        int((~rows.held_out).sum()),
        labelled=rows.labelled,
        zero_shot=data.zero_shot,
    )
    readouts = {layer: fit.readout for layer, fit in fits.items()}
    return Fitted(config, method, readouts, chosen, validation, familiarity, rows.labelled)


@dataclass(frozen=True)
class ProbeData:
    runner: Runner
    workers: Workers
    config: ProbeConfig
    """The user's, with its `method` and `erase` settled."""
    method: TruthMethod
    texts: Texts
    layers: list[int]
    rows: Rows
    zero_shot: Figures | None

    def activations(self) -> AbstractContextManager[Activations]:
        return read_layers(self.runner, self.texts, self.layers, self.workers)

    def map_layers(self, activations: Activations, work: Callable[[Tensor], Result]) -> dict[int, Result]:
        return map_layers(lambda layer: work(activations(layer)), self.layers, self.workers)


def prepare(
    runner: Runner,
    tokenizer: Tokenizer,
    statements: Iterable[Statement],
    labels: Iterable[object] | None,
    config: ProbeConfig,
    workers: Workers = ALONE,
) -> ProbeData:
    """Check, tokenize and split the statements. With no labels, the model's own answers stand in."""
    tokenizer, layout = text_tokenizer(tokenizer, asked=config.chat_template_kwargs), runner.layout
    examples = check_statements(statements)
    known = check_labels(labels, len(examples))
    if len(examples) < _FEWEST_EXAMPLES:
        raise ValueError(
            f"Too few examples: there are {len(examples)} statements. A probe needs at least "
            f"{_FEWEST_EXAMPLES}, and some dozens to be of use."
        )
    layers, labelled = layout.resolve(config.layers), not known.isnan().all()
    templates = check_templates(config.templates) if isinstance(examples[0], str) else ()
    config = settle_method(config, labelled=labelled, clusters=not templates)
    method = TRUTH_METHODS.find(config.method, "method").for_fit(templates, config.chat, tokenizer)
    check_readable(method, tokenizer, layout)
    if not labelled:
        require_head(runner.model, "A probe without labels")
    texts = workers.same_in_all(lambda: method.encode(tokenizer, examples, layout), known.tolist(), config)

    def own_answers(asked: Sequence[Statement], under: Sequence[Template], chat: bool) -> Tensor:
        return answer_log_odds(runner, encode_contrasts(tokenizer, asked, under, chat, layout), workers)

    # Chat models answer better when asked in chat. Users' templates may ask about something else than truth.
    in_chat = has_chat_template(tokenizer) and templates in STYLES.values()
    ways_to_ask = [(templates, config.chat), *[((CHAT_QUESTION,), True)] * in_chat]
    if not labelled:
        known = _split_at_median(own_answers(examples, *ways_to_ask[-1]), texts)

    kin = families([text if isinstance(text, str) else " ".join(text[0]) for text in examples])
    held_out, checked = hold_out(texts, known, config.validation, config.seed, kin)
    choosing, zero_shot = set_aside(texts, known, ~held_out, config.seed, kin), None
    if labelled and runner.generates:
        figures = (measure(own_answers([*compress(examples, checked)], *way), known[checked]) for way in ways_to_ask)
        zero_shot = max(figures, key=lambda found: found.auroc)
    used = ~known.isnan() | method.reads_answers
    rows = Rows(known[used], labelled, held_out[used], checked[used], choosing[used])
    return ProbeData(runner, workers, config, method, list(compress(texts, used)), layers, rows, zero_shot)


def _split_at_median(log_odds: Tensor, texts: Texts) -> Tensor:
    """Models lean towards one answer, so the sign of the log-odds says little. This assumes balanced classes."""
    # Rounding differs between batches, and must not give two copies of a statement different labels.
    by_example = dict(zip(texts, log_odds.tolist(), strict=True))
    values = torch.tensor([by_example[example] for example in texts])
    return (values > values.median()).double()
