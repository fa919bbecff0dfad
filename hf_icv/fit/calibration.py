"""Find the scale at which an adapter changes the model by a given amount, measured as KL from the base model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_icv.backbone.batches import Batch
from hf_icv.backbone.devices import send
from hf_icv.backbone.modes import evaluating
from hf_icv.fit.examples import Examples
from hf_icv.interventions.base import Intervention
from hf_icv.interventions.projections import Cap, Remove
from hf_icv.interventions.vector import SteeringVector
from hf_icv.maths.solvers import solve_increasing
from hf_icv.passes.capture import capture
from hf_icv.passes.generation import continue_prompts
from hf_icv.passes.runner import Runner
from hf_icv.progress import progress
from hf_icv.runtime.plan import Edit
from hf_icv.runtime.predictor import Divergence, Predictor, VerdictDivergence
from hf_icv.runtime.settings import Settings
from hf_icv.tokens.encoding import Encoded

Item = TypeVar("Item")
AnyDivergence: TypeAlias = Divergence | VerdictDivergence

CONTINUATION_TOKENS = 12
MAX_PROMPTS = 32
MAX_TARGETS = 12

_MEASURED_PROMPTS = 12
_RAISE = 1.15
_MOST_RAISES = 16
_LEAST_GAIN = 0.08  # as a share of the targets' loss
_QUANTILE = 0.9  # a few tokens reach far along any direction, and would leave the cap nothing to do


@dataclass(frozen=True)
class Calibration:
    """The result of `calibrate`: the chosen `scale`, and the KL divergence `kl` that it gives.

    `scales` holds every scale that was tried, in rising order, and `kls` holds the divergence at each.
    """

    scale: float
    kl: float
    scales: tuple[float, ...]
    kls: tuple[float, ...]


def spaced(items: Sequence[Item], most: int) -> Sequence[Item]:
    """Up to `most` of the items, evenly spaced."""
    count = min(len(items), most)
    return [items[place * len(items) // count] for place in range(count)]


def sample_continuations(runner: Runner, prompts: Sequence[tuple[int, ...]]) -> list[Encoded]:
    """Samples from the model's own distribution, with a fixed seed."""
    unshaped: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    return continue_prompts(
        runner.model,
        prompts,
        max_new_tokens=CONTINUATION_TOKENS,
        batch_size=runner.batch_size,
        do_sample=True,
        **unshaped,
    )


def check_target_kl(target_kl: float | None) -> None:
    if target_kl is not None and not (isinstance(target_kl, Real) and 0 < target_kl < math.inf):
        raise ValueError(f"target_kl must be a positive number of nats, such as 0.3, not {target_kl!r}.")


def divergence_on(predictor: Predictor, prompts: Sequence[tuple[int, ...]], *, generates: bool = True) -> AnyDivergence:
    """Measures an edit on some of the prompts: along their continuations, or in a classifier's verdicts."""
    prompts = spaced(prompts, MAX_PROMPTS)
    if generates:
        return Divergence(predictor, sample_continuations(predictor.runner, prompts))
    return VerdictDivergence(predictor, prompts)


def calibrate(
    divergence: AnyDivergence,
    settings: Settings,
    intervention: Intervention,
    target_kl: float | None,
    examples: Examples | None = None,
) -> tuple[Settings, Calibration]:
    """The settings with their scale, and for `"cap"` with its ceilings. The `examples` may raise the scale."""
    predictor = divergence.predictor
    if isinstance(intervention, Cap):
        layers = predictor.edit(replace(settings, ceilings=None) if settings.layers else settings, intervention).layers
        ceilings = _find_ceilings(predictor.runner, intervention.vector, layers, divergence.texts)
        settings = replace(settings, ceilings=ceilings)
    edit = predictor.edit(settings, intervention)
    if intervention.takes_away and target_kl is None:
        kl = divergence(edit.with_settings(strength=1.0, scale=1.0, decay=None)).kl
        found = Calibration(1.0, kl, (1.0,), (kl,))
    else:
        targets = [] if examples is None else [target.closed for target in spaced(examples.targets, MAX_TARGETS)]
        found = find_scale(divergence, edit, target_kl, targets)
    return replace(settings, scale=found.scale), found


def measure(
    predictor: Predictor,
    prompts: Sequence[tuple[int, ...]],
    settings: Settings,
    trained: Intervention,
    target_kl: float | None,
) -> tuple[Settings, float]:
    """The settings and their KL. Training has set the edit's size, so only a `target_kl` changes the scale."""
    divergence = divergence_on(predictor, spaced(prompts, _MEASURED_PROMPTS))
    if target_kl is None:
        return settings, divergence(predictor.edit(replace(settings, decay=None), trained)).kl
    settings, found = calibrate(divergence, settings, trained, target_kl)
    return settings, found.kl


def find_scale(
    divergence: AnyDivergence, edit: Edit, target_kl: float | None, targets: Sequence[Encoded] = ()
) -> Calibration:
    """Search for the scale of `edit` that gives `target_kl` at strength 1 with no decay, or else spends the budget.

    Then go on raising it if that makes the `targets` much likelier: a drastic style, such as another language,
    needs more than a subtle one, and the demonstrations show which they are.
    """
    measured: dict[float, float] = {}
    bar = progress(desc="Calibrating", unit="pass")

    def at(scale: float) -> Edit:
        bar.update()
        return edit.with_settings(strength=1.0, scale=scale, decay=None)

    def cost(scale: float) -> float:
        change = divergence(at(scale))
        measured[scale] = change.kl
        return change.cost if target_kl is None else change.kl

    def likelihood(scale: float) -> float:
        return float(divergence.predictor.log_likelihoods(targets, at(scale)).sum())

    with bar:
        scale = solve_increasing(cost, target_kl or divergence.budget, start=0.5)
        if scale is None:
            finite = [kl for kl in measured.values() if math.isfinite(kl)] or [math.nan]
            raise ValueError(
                f"No scale gives {f'a KL of {target_kl}' if target_kl else 'the usual change'}: those from "
                f"{min(measured):.2g} to {max(measured):.2g} gave a KL of {min(finite):.3g} to {max(finite):.3g}. "
                "Ask for a target_kl in that range, "
                "steer more layers, or check that the vector is not zero and the model's logits are finite."
            )
        if targets:
            scale = _climb(likelihood, scale)
        if scale not in measured:
            cost(scale)
    scales = tuple(sorted(measured))
    return Calibration(scale, measured[scale], scales, tuple(measured[point] for point in scales))


def _climb(log_likelihood: Callable[[float], float], start: float) -> float:
    """The nearest peak above `start`, unless it is hardly higher: that gain is in a detail, such as punctuation."""
    scale, best = start, (first := log_likelihood(start))
    for _ in range(_MOST_RAISES):
        if not (value := log_likelihood(scale * _RAISE)) > best:
            break
        scale, best = scale * _RAISE, value
    return scale if best - first >= _LEAST_GAIN * -first else start


def _find_ceilings(
    runner: Runner, vector: SteeringVector, layers: Sequence[int], texts: Sequence[Encoded]
) -> dict[int, float]:
    """For each block, the projection on its direction that most of the texts' tokens stay under."""
    directions = {layer: send(row, runner.device) for layer, row in vector.directions.items()}

    def project(batch: Batch) -> Tensor:
        # A first token's activations are huge in many models.
        slots = [slot for path in batch.slots for slot in path[1:]]
        units = (normalize(directions[layer], dim=0) for layer in layers)
        rows = runner.read_blocks(batch, layers, lambda hidden: hidden[slots].float() @ next(units).to(hidden.device))
        return torch.stack([row.cpu() for row in rows])

    with evaluating(runner.model):
        reached = torch.cat([part for _, part in runner.map(project, texts)], dim=1)
    return dict(zip(layers, reached.quantile(_QUANTILE, dim=1).tolist(), strict=True))


def sparing_ordinary_text(runner: Runner, intervention: Intervention, texts: Sequence[Encoded]) -> Intervention:
    """A `"remove"` at right angles to the texts' mean activation, and to that of their first tokens. Others stay.

    Removing brings a projection to zero, which is then where these texts are. Otherwise zero can be far from any text.
    """
    if not isinstance(intervention, Remove):
        return intervention
    groups = [[text if text.own else Encoded(text.ids, 0), Encoded(text.ids[:1], 0)] for text in texts]
    chunks = capture(runner, groups, intervention.layers, "mean")
    return intervention.sparing(sum((chunk.sum(dim=0) for chunk in chunks), torch.zeros(())).cpu())
