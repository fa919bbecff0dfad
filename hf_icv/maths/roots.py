"""Find where an expensive increasing function reaches a target."""

import math
from collections.abc import Callable

_MAX_EVALUATIONS = 40
_MAX_JUMP = math.log(16)


def solve_increasing(
    function: Callable[[float], float], target: float, *, start: float, tolerance: float = 0.02
) -> float | None:
    """An x > 0 with `function(x)` within `tolerance` of `target`, or `None` if it is never reached.

    Steps are secants in log-log space, which are exact for any power law, and stay inside the bracket once
    there is one. SciPy's solvers need the bracket up front and stop on x, which costs more evaluations.
    """
    below, above = -math.inf, math.inf
    x, slope = math.log(start), 2.0
    previous: tuple[float, float] | None = None
    for _ in range(_MAX_EVALUATIONS):
        value = function(math.exp(x))
        if abs(value - target) <= tolerance * target:
            return math.exp(x)
        miss = math.log(max(value, 1e-30) / target) if math.isfinite(value) else 100.0
        below, above = (x, above) if miss < 0 else (below, x)
        if above - below < 1e-3:  # a jump across the target, as rounding in half precision makes
            return math.exp(below)
        if previous is not None:
            slope = max((miss - previous[1]) / (x - previous[0]), 0.1)
        previous = x, miss
        x += max(-_MAX_JUMP, min(_MAX_JUMP, -miss / slope))
        if not below < x < above:
            x = (below + above) / 2
        if abs(x - math.log(start)) > 6 * _MAX_JUMP:
            break
    return None
