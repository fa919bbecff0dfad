"""Fit any of the methods to one layer's activations."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hf_icv.probes.baselines import fit_ccs, fit_logistic
from hf_icv.probes.config import Method
from hf_icv.probes.readout import Readout
from hf_icv.probes.vincs import VincsFitter, Weights


class LayerFit:
    """Training activations [examples, templates, 2, hidden], with statistics that every method shares.

    Unless `supervised`, the labels only orient and calibrate a direction that was found without them.
    """

    def __init__(
        self,
        x: Tensor,
        labels: Tensor,
        erase: Iterable[str],
        *,
        supervised: bool = True,
        device: torch.device | None = None,
    ) -> None:
        self.x, self.labels = x, labels
        self.fitter = VincsFitter(x.shape[-1], erase=erase).update(x.to(device), labels if supervised else None)

    def readout(self, method: Method, weights: Weights | None = None, seed: int = 0) -> Readout:
        """Fit by VINC-S if there are `weights`, and otherwise by CCS or logistic regression."""
        if weights is not None:
            return self.along(self.fitter.direction(**weights._asdict()))
        eraser = self.fitter.eraser
        erased = eraser(self.x.to(eraser.mean))
        return self.along(fit_ccs(erased, seed) if method == "ccs" else fit_logistic(erased, self.labels))

    def along(self, direction: Tensor) -> Readout:
        """Orient and calibrate a `direction` [hidden]."""
        known = ~self.labels.isnan()
        return Readout.fit(direction, self.fitter.eraser, self.x[known], self.labels[known])
