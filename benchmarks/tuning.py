"""Give a peer's vector its best blocks and strength."""

import itertools
from collections.abc import Callable
from functools import cache

from hf_icv.adapter.config import SteeringConfig
from hf_icv.fit.calibration import find_scale
from hf_icv.interventions.vector import SteeringVector
from hf_icv.runtime.predictor import Divergence

DOSE_STEP = 1.6  # the peers' strengths are powers of this, times the scale that gives a KL of 0.5


def tune(
    divergence: Divergence, vector: SteeringVector, merit: Callable[[SteeringConfig], tuple[float, ...]]
) -> SteeringConfig:
    """The best of a grid by `merit`, and then further along its strengths for as long as the best is at an end."""
    predictor = divergence.predictor
    depth = predictor.runner.layout.depth
    scales = {
        layers: find_scale(
            divergence, predictor.edit(SteeringConfig(rule="add", layers=layers).settings, vector), 0.5
        ).scale
        for layers in (range(depth // 2, depth // 2 + 1), range(depth // 3, 2 * depth // 3))
    }

    def config(layers: range, step: int) -> SteeringConfig:
        return SteeringConfig(DOSE_STEP**step, scales[layers], "add", layers)

    merit_at = cache(lambda point: merit(config(*point)))
    layers, step = max(itertools.product(scales, (0, -1, 1)), key=merit_at)
    onwards = step
    while onwards and merit_at((layers, step + onwards)) > merit_at((layers, step)):
        step += onwards
    return config(layers, step)
