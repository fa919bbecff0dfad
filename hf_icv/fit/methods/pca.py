"""The `"pca"` method: the top singular vector of the pairs' differences."""

from torch import Tensor

from hf_icv.fit.examples import Examples
from hf_icv.fit.icv import VectorMethod
from hf_icv.maths.solvers import principal_shift
from hf_icv.passes.capture import Read, by_layer, capture


class Pca(VectorMethod):
    def directions(self, examples: Examples, layers: list[int], read: Read) -> Tensor:
        runner, pairs = self.runner, examples.pairs(closed=False)
        differences = (chunk.diff(dim=1) for chunk in capture(runner, pairs, layers, read, self.request.workers))
        with by_layer(differences, (len(pairs), 1, len(layers), self.layout.width), runner.home) as stored:
            return principal_shift(stored)
