"""`fit_probe`: from statements to a validated probe."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from hf_icv.models.chat import check_template_kwargs
from hf_icv.models.core import Model, Tokenizer, warn_if_steered
from hf_icv.models.identity import describe
from hf_icv.models.runner import Runner
from hf_icv.models.workers import ALONE, Workers
from hf_icv.probes.config import ProbeConfig
from hf_icv.probes.contrasts import Statement
from hf_icv.probes.dataset import prepare
from hf_icv.probes.layer import LayerFit
from hf_icv.probes.probe import Probe
from hf_icv.probes.readout import Readout, earliest_informative, measure
from hf_icv.probes.storage import StoredProbe, Validation
from hf_icv.stats.metrics import best_of_p_value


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
    """Fit a probe at every candidate layer, and choose the earliest informative one on held-out examples.

    Args:
        statements: Texts for the config's templates, or equally long lists of `(negative, positive)` texts.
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
    warn_if_steered(model)
    runner = Runner(model, batch_size=batch_size, blocks=blocks)
    data = prepare(runner, tokenizer, statements, labels, config, Workers.of_job() if distributed else ALONE)
    train, check = ~data.held_out, data.held_out & ~data.labels.isnan()

    def fit_layer(x: Tensor) -> tuple[Readout, Tensor]:
        fit = LayerFit(x[train], data.labels[train], data.erase, supervised=data.labelled, device=runner.device)
        readout = fit.readout(config.method, config.weights, config.seed)
        return readout, readout.log_odds(x[check])

    fitted = data.map_layers(fit_layer)
    log_odds = {layer: scores for layer, (_, scores) in fitted.items()}
    figures = {layer: measure(scores, data.labels[check]) for layer, scores in log_odds.items()}
    weights = config.weights
    stored = StoredProbe(
        **dict(describe(model, runner.layout, blocks)),
        weights="probe.safetensors",
        method=config.method,
        term_weights=weights if data.labelled or weights is None else weights._replace(supervision=0.0),
        erase=data.erase,
        templates=tuple((template.text, template.negative, template.positive) for template in data.templates),
        chat=config.chat,
        chat_template_kwargs=check_template_kwargs(config.chat_template_kwargs),
        validation_share=config.validation,
        seed=config.seed,
        layer=earliest_informative({layer: found.auroc for layer, found in figures.items()}),
        validation=Validation(
            against="labels" if data.labelled else "model",
            fitted_examples=int(train.sum()),
            examples=int(check.sum()),
            p_value=best_of_p_value(torch.stack(list(log_odds.values())), data.labels[check]),
            zero_shot=data.zero_shot,
            layers=figures,
        ),
    )
    if not stored.validation.beats_chance:
        warnings.warn(
            f"No layer beats chance: allowing for the pick of the best of {len(figures)}, p = "
            f"{stored.validation.p_value:.2f} on {stored.validation.examples} held-out examples. Do not trust "
            "this probe's scores. Try more labelled examples, other templates or a larger model.",
            stacklevel=2,
        )
    return Probe(stored, {layer: readout for layer, (readout, _) in fitted.items()})
