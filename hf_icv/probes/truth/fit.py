"""`fit_probe`: from statements to a validated probe."""

from collections.abc import Iterable
from dataclasses import astuple

from torch import Tensor

from hf_icv.backbone.core import Model, refuse_steered
from hf_icv.backbone.workers import Workers
from hf_icv.passes.runner import Runner
from hf_icv.probes.truth.config import ProbeConfig
from hf_icv.probes.truth.dataset import prepare
from hf_icv.probes.truth.familiarity import Familiarity
from hf_icv.probes.truth.method import LayerFit, select
from hf_icv.probes.truth.probe import Probe, StoredTruth
from hf_icv.probes.truth.statements import Statement
from hf_icv.probes.validation import validate
from hf_icv.tokens.tokenizing import Tokenizer


def fit_probe(
    model: Model,
    tokenizer: Tokenizer,
    statements: Iterable[Statement],
    labels: Iterable[object] | None = None,
    *,
    config: ProbeConfig | None = None,
    batch_size: int | None = None,
    blocks: str | None = None,
    distributed: bool = True,
) -> Probe:
    """Fit a truth probe at every candidate block, choose one block, and test it on held-out statements.

    Args:
        statements: Texts or `(question, answer)` pairs. Or clusters, which are equally long lists of `(negative,
            positive)` texts.
        labels: 1 (true), 0 (false) or `None` for each statement. If there are none at all, the model's own answers take
            their place, and the validation measures only agreement with the model.
    """
    config = ProbeConfig() if config is None else config
    if not isinstance(config, ProbeConfig):
        raise TypeError(f"config must be a ProbeConfig, not {type(config).__name__}.")
    refuse_steered(model)
    runner = Runner(model, batch_size=batch_size, blocks=blocks)
    data = prepare(runner, tokenizer, statements, labels, config, Workers.of_job(distributed))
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
    weights = config.weights
    stored = StoredTruth.of_model(
        runner,
        blocks,
        method=config.method,
        term_weights=weights if rows.labelled or weights is None else weights._replace(supervision=0.0),
        erase=config.erase,
        templates=tuple(map(astuple, method.templates)),
        chat=method.chat,
        chat_template_kwargs=config.chat_template_kwargs,
        validation_share=config.validation,
        seed=config.seed,
        layer=chosen,
        validation=validation,
        familiarity_limit=familiarity.limit,
    )
    return Probe(stored, {layer: fit.readout for layer, fit in fits.items()}, familiarity)
