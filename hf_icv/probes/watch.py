"""`Watch`: follow replies with probes, one token at a time, from the passes that write them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from hf_icv.probes.concept.detector import Detector


@dataclass
class Watch:
    """Whoever runs the model calls `see` at each of the `layers`, and `advance` after a pass that fed a new token."""

    detectors: list[Detector]
    newest: Tensor = field(init=False)
    """[rows, detectors]: the probabilities of the latest token alone."""
    _hidden: dict[int, Tensor] = field(default_factory=dict)
    _so_far: Tensor | None = None

    @classmethod
    def of(cls, detectors: Iterable[Detector], device: torch.device) -> Self:
        return cls([detector.to(device) for detector in detectors])

    @property
    def layers(self) -> set[int]:
        return {detector.layer for detector in self.detectors}

    def see(self, layer: int, hidden: Tensor) -> None:
        """Of a block's output [rows, tokens, hidden], only the last token is new."""
        self._hidden[layer] = hidden[:, -1].detach().to(torch.float32, copy=True)

    def advance(self) -> Tensor:
        """[rows, detectors]: the probabilities for the replies so far."""
        self.newest = torch.stack([each.log_odds(self._hidden[each.layer]) for each in self.detectors], dim=1).sigmoid()
        self._so_far = self.newest if self._so_far is None else torch.maximum(self._so_far, self.newest)
        self._hidden.clear()
        return self._so_far
