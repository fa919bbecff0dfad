"""`Watch`: follow replies with probes, one token at a time, from the passes that write them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from hf_icv.maths.pooling import pooled
from hf_icv.probes.concept.detector import Detector


@dataclass
class Watch:
    """Whoever runs the model calls `see` at each of the `layers`, and `advance` after a pass that fed a new token."""

    detectors: list[Detector]
    newest: Tensor = field(init=False)
    """[rows, detectors]: the probabilities of the latest span alone."""
    _tokens: int = 0
    _hidden: dict[int, Tensor] = field(default_factory=dict)
    _spans: dict[int, list[Tensor]] = field(default_factory=dict)
    """What each detector has read of its latest span."""
    _earlier: dict[int, Tensor] = field(default_factory=dict)
    """And the highest probability of its spans that are complete."""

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
        newest, so_far = [], []
        for at, detector in enumerate(self.detectors):
            (span := self._spans.setdefault(at, [])).append(detector.read(self._hidden[detector.layer]))
            rank = span[-1].new_full((), 1 + self._tokens // detector.span)
            newest.append(detector.probability(pooled(torch.stack(span, dim=1)), rank))
            so_far.append(torch.maximum(self._earlier.get(at, newest[-1]), newest[-1]))
            if len(span) == detector.span:
                self._earlier[at], self._spans[at] = so_far[-1], []
        self._hidden.clear()
        self._tokens += 1
        self.newest = torch.stack(newest, dim=1)
        return torch.stack(so_far, dim=1)
