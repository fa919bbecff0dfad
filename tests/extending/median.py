"""A method of fitting."""

import torch

from hf_icv.fit.icv import VectorMethod
from hf_icv.passes.capture import capture


class Median(VectorMethod):
    """The median of the pairs' differences, which one odd pair cannot move."""

    def directions(self, examples, layers, read):
        chunks = capture(self.runner, examples.pairs(closed=False), layers, read)  # [pairs, 2, layers, hidden]
        return torch.cat([chunk[:, 1] - chunk[:, 0] for chunk in chunks]).median(dim=0).values
