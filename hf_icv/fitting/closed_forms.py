"""Objectives that one pass over the examples solves."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hf_icv.fitting.examples import Examples
from hf_icv.fitting.fit import Learner, Solution
from hf_icv.linalg.eigen import principal_shift
from hf_icv.models.capture import Read, capture
from hf_icv.models.encoding import Encoded
from hf_icv.models.store import by_layer


@dataclass(frozen=True)
class MeanShift:
    """The targets' mean activation minus the sources'."""

    read: Read

    def solve(self, examples: Examples, learner: Learner) -> Solution:
        if examples.paired:  # read together, so that a pair's prompt is computed once
            source, target = self._mean(examples.pairs(closed=False), learner)
        else:
            sides = (examples.sources, examples.targets)
            source, target = (self._mean([[reply.text] for reply in side], learner)[0] for side in sides)
        return Solution(target - source)

    def _mean(self, groups: Sequence[Sequence[Encoded]], learner: Learner) -> Tensor:
        """[texts in a group, layers, hidden] in float64, from a running sum in each process."""
        runner, layers, workers = learner

        def total() -> Tensor:
            chunks = capture(runner, workers.share(groups), layers, self.read)
            return sum((chunk.sum(dim=0, dtype=torch.float64) for chunk in chunks), torch.zeros(())).cpu()

        return sum(workers.gather(total), torch.zeros(())) / len(groups)


@dataclass(frozen=True)
class PrincipalShift:
    """The top singular vector of the pairs' differences."""

    read: Read

    def solve(self, examples: Examples, learner: Learner) -> Solution:
        (runner, layers, workers), pairs = learner, examples.pairs(closed=False)
        differences = (chunk.diff(dim=1) for chunk in capture(runner, pairs, layers, self.read, workers))
        with by_layer(differences, (len(pairs), 1, len(layers), runner.layout.width), runner.home) as stored:
            return Solution(principal_shift(stored).cpu())
