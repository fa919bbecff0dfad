"""Where ordinary text lies along a vector, which the `"remove"` and `"cap"` rules must leave alone."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_icv.models.batches import Batch
from hf_icv.models.capture import capture
from hf_icv.models.encoding import Encoded
from hf_icv.models.modes import evaluating
from hf_icv.models.runner import Runner
from hf_icv.steering.vector import SteeringVector

_QUANTILE = 0.9  # a few tokens reach far along any direction, and would leave the cap nothing to do


def find_ceilings(runner: Runner, directions: Mapping[int, Tensor], texts: Sequence[Encoded]) -> dict[int, float]:
    """For each block, the projection on its direction that most of the texts' tokens stay under."""
    layers = sorted(directions)

    def project(batch: Batch) -> Tensor:
        # A first token's activations are huge in many models.
        slots = [slot for path in batch.slots for slot in path[1:]]
        units = (normalize(directions[layer], dim=0) for layer in layers)
        rows = runner.read_blocks(batch, layers, lambda hidden: hidden[slots].float() @ next(units).to(hidden.device))
        return torch.stack([row.cpu() for row in rows])

    with evaluating(runner.model):
        reached = torch.cat([part for _, part in runner.map(project, texts)], dim=1)
    return dict(zip(layers, reached.quantile(_QUANTILE, dim=1).tolist(), strict=True))


def without_baseline(runner: Runner, vector: SteeringVector, texts: Sequence[Encoded]) -> SteeringVector:
    """The vector at right angles to the texts' mean activation, and to that of their first tokens.

    `"remove"` brings a projection to zero, which is then where these texts are. Otherwise zero can be far from
    any text.
    """
    layers = list(vector.directions)
    groups = [[text, Encoded(text.ids[:1], 0)] for text in texts]
    means = sum((chunk.sum(dim=0) for chunk in capture(runner, groups, layers, "mean")), torch.zeros(())).cpu()
    basis = torch.linalg.qr(means.double().permute(1, 2, 0)).Q  # [layers, hidden, 2]
    directions = torch.stack(list(vector.directions.values())).double()[..., None]
    return SteeringVector(dict(zip(layers, (directions - basis @ (basis.mT @ directions))[..., 0], strict=True)))
