"""`fit_probe`: from statements to a validated probe."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from hf_icv.models.chat import check_template_kwargs
from hf_icv.models.core import Model, Tokenizer, refuse_steered
from hf_icv.models.devices import send
from hf_icv.models.identity import describe
from hf_icv.models.runner import Runner
from hf_icv.models.workers import ALONE, Workers
from hf_icv.probes.config import ProbeConfig
from hf_icv.probes.contrasts import Statement
from hf_icv.probes.dataset import prepare
from hf_icv.probes.direct import DirectReadout
from hf_icv.probes.familiarity import Familiarity
from hf_icv.probes.layer import LayerFit
from hf_icv.probes.probe import Probe
from hf_icv.probes.readout import Readout, best_predicting, earliest_informative
from hf_icv.probes.storage import StoredProbe
from hf_icv.probes.validation import validate
from hf_icv.stats.metrics import auroc


class _Layer(NamedTuple):
    readout: Readout
    held_out: Tensor
    """The log-odds of the held-out examples."""
    left_out: Tensor
    """Those of the fitted examples that choose the block, each by a fit without it."""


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
    """Fit a probe at every candidate layer, choose one, and validate it on held-out examples.

    Args:
        statements: Texts or `(question, answer)` pairs, or equally long lists of `(negative, positive)` texts.
        labels: 0, 1 or `None` for each. With none at all, the model's own answers set the sign, the
            calibration and the layer, and the figures measure agreement with the model.
        batch_size: The most texts in one forward pass. By default a token budget decides.
        blocks: The dotted path of the model's list of blocks, where it is not found by itself.
        distributed: Under `accelerate launch` or `torchrun`, share the work out among the processes, which
            must then all make this call.
    """
    config = ProbeConfig() if config is None else config
    if not isinstance(config, ProbeConfig):
        raise TypeError(f"config must be a ProbeConfig, not {type(config).__name__}.")
    refuse_steered(model)
    runner = Runner(model, batch_size=batch_size, blocks=blocks)
    data = prepare(runner, tokenizer, statements, labels, config, Workers.of_job() if distributed else ALONE)
    train, check = ~data.held_out, data.checked
    weights = None if data.method == "direct" else config.weights
    trial = train if data.method == "direct" else train & ~data.choosing
    choosing = data.choosing if data.choosing.any() else train & ~data.labels.isnan()
    fitted_rows, checked_rows, trial_rows, choosing_rows = (
        send(mask.nonzero()[:, 0], runner.home) for mask in (train, check, trial, choosing)
    )

    def contrast_readout(x: Tensor, labels: Tensor) -> Readout:
        fit = LayerFit(x, labels, data.erase, supervised=data.labelled, device=runner.device)
        return fit.readout(data.method, weights, config.seed)

    def fit_layer(x: Tensor) -> _Layer:
        readout: Readout
        if data.method == "direct":
            readout, unseen = DirectReadout.regress(x[fitted_rows], data.labels[train])
        else:
            unseen = contrast_readout(x[trial_rows], data.labels[trial]).log_odds(x[choosing_rows])
            readout = contrast_readout(x[fitted_rows], data.labels[train])
        readout = readout.cautious(unseen, data.labels[choosing])
        return _Layer(readout, readout.log_odds(x[checked_rows]), unseen)

    with data.activations() as activations:
        fitted = data.map_layers(activations, fit_layer)
        log_odds = {layer: found.held_out for layer, found in fitted.items()}
        validation = validate(
            log_odds, data.labels[check], int(train.sum()), labelled=data.labelled, zero_shot=data.zero_shot
        )
        left_out, known = {layer: found.left_out for layer, found in fitted.items()}, data.labels[choosing]
        if data.method == "direct":
            chosen = best_predicting(left_out, known)
        else:
            chosen = earliest_informative({layer: float(auroc(each, known)) for layer, each in left_out.items()})
        x = activations(chosen)
        familiarity = Familiarity.fit(x[train & ~data.labels.isnan()], x[check])
    stored = StoredProbe(
        **dict(describe(model, runner.layout, blocks)),
        weights="probe.safetensors",
        method=data.method,
        term_weights=weights if data.labelled or weights is None else weights._replace(supervision=0.0),
        erase=data.erase,
        templates=tuple((template.text, template.negative, template.positive) for template in data.templates),
        chat=data.chat,
        chat_template_kwargs=check_template_kwargs(config.chat_template_kwargs),
        validation_share=config.validation,
        seed=config.seed,
        layer=chosen,
        validation=validation,
        familiarity_limit=familiarity.limit,
    )
    return Probe(stored, {layer: found.readout for layer, found in fitted.items()}, familiarity)
