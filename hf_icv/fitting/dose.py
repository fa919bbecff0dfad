"""Find the scale at which a vector does a given amount of change, measured as KL from the base model."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, TypeVar

from hf_icv.fitting.baseline import find_ceilings
from hf_icv.fitting.examples import Examples
from hf_icv.linalg.roots import solve_increasing
from hf_icv.models.encoding import Encoded
from hf_icv.models.runner import Runner
from hf_icv.models.sampling import continue_prompts
from hf_icv.progress import progress
from hf_icv.steering.plan import Edit
from hf_icv.steering.predictor import Divergence, Predictor, VerdictDivergence
from hf_icv.steering.rules import RULES
from hf_icv.steering.settings import Settings
from hf_icv.steering.vector import SteeringVector

Item = TypeVar("Item")

CONTINUATION_TOKENS = 12
MAX_PROMPTS = 32
MAX_TARGETS = 12

_RAISE = 1.15
_MOST_RAISES = 16
_LEAST_GAIN = 0.08  # as a share of the targets' loss


@dataclass(frozen=True)
class DoseCurve:
    """What calibration chose, and every point that it measured on the way, in order of scale."""

    scale: float
    kl: float
    scales: tuple[float, ...]
    kls: tuple[float, ...]


def spaced(items: Sequence[Item], most: int) -> Sequence[Item]:
    """Up to `most` of the items, evenly spaced."""
    return items[:: math.ceil(len(items) / most)]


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


def calibrate(
    predictor: Predictor,
    settings: Settings,
    vector: SteeringVector,
    prompts: Sequence[tuple[int, ...]],
    target_kl: float | None,
    examples: Examples | None = None,
) -> tuple[Settings, DoseCurve]:
    """`find_dose` along the base model's continuations of some of the prompts, and with some of the targets."""
    targets = [] if examples is None else [target.closed for target in spaced(examples.targets, MAX_TARGETS)]
    texts = sample_continuations(predictor.runner, spaced(prompts, MAX_PROMPTS))
    return find_dose(Divergence(predictor, texts), texts, settings, vector, target_kl, targets)


def find_dose(
    divergence: Divergence | VerdictDivergence,
    texts: Sequence[Encoded],
    settings: Settings,
    vector: SteeringVector,
    target_kl: float | None,
    targets: Sequence[Encoded] = (),
) -> tuple[Settings, DoseCurve]:
    """The settings with their scale, and for `"cap"` with the ceilings that `texts` reach."""
    predictor = divergence.predictor
    if settings.rule == "cap":
        directions = predictor.edit(
            replace(settings, ceilings=None) if settings.layers else settings, vector
        ).directions
        settings = replace(settings, ceilings=find_ceilings(predictor.runner, directions, texts))
    edit = predictor.edit(settings, vector)
    if RULES[settings.rule].takes_away and target_kl is None:
        kl = divergence(edit.with_settings(strength=1.0, scale=1.0, decay=None)).kl
        curve = DoseCurve(1.0, kl, (1.0,), (kl,))
    else:
        curve = find_scale(divergence, edit, target_kl, targets)
    return replace(settings, scale=curve.scale), curve


def find_scale(
    divergence: Divergence | VerdictDivergence, edit: Edit, target_kl: float | None, targets: Sequence[Encoded] = ()
) -> DoseCurve:
    """Search for the scale of `edit` that gives `target_kl` at strength 1 with no decay, or else spends the budget.

    Then go on raising it if that makes the `targets` much likelier: a drastic manner, such as another language,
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
                f"No scale gives {f'a KL of {target_kl}' if target_kl else 'the usual dose'}: those from "
                f"{min(measured):.2g} to {max(measured):.2g} gave a KL of {min(finite):.3g} to {max(finite):.3g}. "
                "Ask for a target_kl in that range, "
                "steer more layers, or check that the vector is not zero and the model's logits are finite."
            )
        if targets:
            scale = _climb(likelihood, scale)
        if scale not in measured:
            cost(scale)
    scales = tuple(sorted(measured))
    return DoseCurve(scale, measured[scale], scales, tuple(measured[point] for point in scales))


def _climb(log_likelihood: Callable[[float], float], start: float) -> float:
    """The nearest peak above `start`, unless it is hardly higher: that gain is in a detail, such as punctuation."""
    scale, best = start, (first := log_likelihood(start))
    for _ in range(_MOST_RAISES):
        if not (value := log_likelihood(scale * _RAISE)) > best:
            break
        scale, best = scale * _RAISE, value
    return scale if best - first >= _LEAST_GAIN * -first else start
