"""The `"mean"` method: the targets' mean activation minus the sources'."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hf_icv.fit.examples import Examples
from hf_icv.fit.icv import VectorMethod
from hf_icv.passes.capture import Read, capture
from hf_icv.tokens.encoding import Encoded

_ROUNDING = 1e-6


class Mean(VectorMethod):
    needs_pairs = False

    def directions(self, examples: Examples, layers: list[int], read: Read) -> Tensor:
        runner, workers = self.runner, self.request.workers

        def mean(groups: Sequence[Sequence[Encoded]]) -> Tensor:
            """[texts in a group, layers, hidden] in float64, from a running sum in each process."""

            def total() -> Tensor:
                chunks = capture(runner, workers.share(groups), layers, read)
                return sum((chunk.sum(dim=0, dtype=torch.float64) for chunk in chunks), torch.zeros(())).cpu()

            return sum(workers.gather(total), torch.zeros(())) / len(groups)

        if examples.paired:  # read together, so that a pair's prompt is computed once
            source, target = mean(examples.pairs(closed=False))
        else:
            source, target = (mean([[each.text] for each in side])[0] for side in (examples.sources, examples.targets))
        if (difference := torch.sub(target, source)).norm() <= _ROUNDING * source.norm():
            raise ValueError("The examples cancel out, so they show no change. Check that they all go the same way.")
        return difference
