"""How a gate has its say in a call: from a pass of its own over the prompts, or from the call's own passes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hf_icv.backbone.devices import send
from hf_icv.model.gating import Prompts
from hf_icv.probes.concept.detector import Detector, Gate
from hf_icv.runtime.frame import Frame
from hf_icv.runtime.plan import Edit, Latch

Read = Callable[[Gate, Sequence[tuple[int, ...]]], list[int | None]]
"""Runs the model over prompts, and gives the place in each of the first token at which the gate fires."""


@dataclass(eq=False)
class FixedLatch(Latch):
    opened: Tensor
    """[rows, tokens]"""

    def is_open(self, frame: Frame) -> Tensor:
        return self.opened


@dataclass(eq=False)
class PromptLatch(Latch):
    """Decides in the first pass, which must hold the whole prompts, at a block below all that are steered."""

    detector: Detector
    threshold: float
    counted: Tensor
    """[prompts, tokens]"""
    opened: Tensor | None = None

    @property
    def layer(self) -> int:
        return self.detector.layer

    def see(self, hidden: Tensor, frame: Frame) -> None:
        if self.opened is None:
            counted = self.counted.repeat_interleave(len(hidden) // len(self.counted), dim=0)  # for beams and samples
            peaks = self.detector.log_odds(hidden).sigmoid().where(counted, 0).amax(dim=1)
            self.opened = (peaks >= self.threshold)[:, None]

    def is_open(self, frame: Frame) -> Tensor:
        return self.counted.new_zeros(1, 1) if self.opened is None else self.opened


@dataclass(eq=False)
class LiveLatch(Latch):
    """Opens, in each request, at the token after the first one at which the probe fires."""

    gate: Gate
    detector: Detector
    starts: Tensor
    """[requests]: the offset from which it is open, or infinity."""

    positional = True

    @property
    def layer(self) -> int:
        return self.detector.layer

    def see(self, hidden: Tensor, frame: Frame) -> None:
        scores = self.detector.log_odds(hidden).sigmoid()
        fires = (scores >= self.gate.stored.threshold) & (frame.offsets > 0)  # the prompts were read before
        starts = torch.where(fires, frame.offsets + 1, math.inf).to(self.starts)
        self.starts.scatter_reduce_(0, frame.requests.expand_as(starts).flatten(), starts.flatten(), "amin")

    def is_open(self, frame: Frame) -> Tensor:
        return frame.offsets >= self.starts[frame.requests]


def for_each_sample(edit: Edit, samples: int) -> Edit:
    """With each request repeated in place, and with a live gate's state copied for each."""
    multiplier, latch = edit.multiplier, edit.latch
    if isinstance(latch, LiveLatch):
        latch = replace(latch, starts=latch.starts.repeat_interleave(samples))
    return replace(edit, multiplier=multiplier.repeat_interleave(samples if len(multiplier) > 1 else 1), latch=latch)


def gate_of_forward(gate: Gate, prompts: Prompts, read: Read) -> Tensor | Latch:
    """A bool for each row, or for a live gate a latch."""
    starts = _starts(gate, prompts, read)
    if not gate.stored.live:
        return starts.isfinite()
    return FixedLatch(send(torch.arange(prompts.width) >= starts[:, None], prompts.device))


def gate_of_generation(gate: Gate, prompts: Prompts, read: Read, *, in_first_pass: bool) -> Tensor | Latch:
    """The same. `in_first_pass` says that the first pass holds the whole prompts, and is unsteered up to the gate."""
    detector = gate.detector.to(prompts.device)
    if gate.stored.live:
        return LiveLatch(gate, detector, send(_starts(gate, prompts, read) - (prompts.width - 1), prompts.device))
    readings = list(map(gate.reading, prompts.texts))
    if in_first_pass and not any(text.lead(detector.lead) for text in readings):
        counted = torch.zeros(len(readings), prompts.width, dtype=torch.bool)
        for row, columns, text in zip(counted, prompts.columns, readings, strict=True):
            row[[columns[place] for place in text.places]] = True
        return PromptLatch(detector, gate.stored.threshold, send(counted, prompts.device))
    return _starts(gate, prompts, read).isfinite()


def _starts(gate: Gate, prompts: Prompts, read: Read) -> Tensor:
    """For each row, the column after that of the first token at which the gate fires, or infinity."""
    fired = zip(read(gate, prompts.texts), prompts.columns, strict=True)
    starts = [math.inf if place is None else columns[place] + 1 for place, columns in fired]
    return torch.tensor(starts, dtype=torch.float32, device="cpu")
