"""The post's sweep over α, β, γ and σ, and which of its settings differ in one term alone."""

import itertools
from collections.abc import Iterator

from hf_icv.probes.vincs import Weights

_LEVELS = (0.0, 0.25, 1.0, 4.0)
_POINTS = list(itertools.product((0.0, 1.0), _LEVELS, (0.0, 1.0), _LEVELS))  # α is off or on


def _setting(point: tuple[float, ...]) -> Weights | None:
    """Scaled to β + γ + σ = 1, so that proportional settings are equal. `None` if there is nothing to find."""
    variance, *others = point
    if not sum(others) or not (variance or others[1] or others[2]):
        return None
    return Weights(variance, *(round(weight / sum(others), 9) for weight in others))


SWEPT_WEIGHTS = [setting for setting in dict.fromkeys(map(_setting, _POINTS)) if setting]


def with_and_without(term: str) -> Iterator[tuple[Weights, Weights]]:
    """Each distinct pair of a setting that has the term, and the same point of the grid without it."""
    place = Weights._fields.index(term)
    pairs = ((_setting(point), _setting((*point[:place], 0.0, *point[place + 1 :]))) for point in _POINTS)
    return ((on, off) for on, off in dict.fromkeys(pairs) if on and off and on != off)
