"""How a gate has its say in a call: from a pass of its own over the prompts, or from the call's own passes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from hf_icv.backbone.devices import send
from hf_icv.maths.pooling import ABSENT, pooled, pooled_so_far, with_absent
from hf_icv.model.gating import Prompts
from hf_icv.probes.concept.detector import Detector, Gate, span_table
from hf_icv.probes.concept.turns import Reading
from hf_icv.runtime.frame import Frame
from hf_icv.runtime.plan import Edit, Latch

Read = Callable[[Gate, Sequence[Reading]], list[Tensor]]
"""Runs the unsteered model over prompts, and gives the detector's `spans` of each."""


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
    columns: Tensor
    """[prompts, spans, span], filled up with −1."""
    opened: Tensor | None = None

    @property
    def layer(self) -> int:
        return self.detector.layer

    def see(self, hidden: Tensor, frame: Frame) -> None:
        if self.opened is None:
            columns = self.columns.repeat_interleave(len(hidden) // len(self.columns), dim=0)  # for beams and samples
            rows = torch.arange(len(hidden), device=columns.device)[:, None, None]
            spans = with_absent(self.detector.read(hidden))[rows, columns]
            self.opened = (self.detector.peak(spans) >= self.threshold)[:, None]

    def is_open(self, frame: Frame) -> Tensor:
        return self.columns.new_zeros(1, 1, dtype=torch.bool) if self.opened is None else self.opened


class LiveState(NamedTuple):
    """Each tensor has an entry for each request, and is changed in place."""

    starts: Tensor
    """The offset from which it is open, or infinity."""
    span: Tensor
    """[requests, span, 2]: what it has read of the latest span."""
    rank: Tensor
    """That span's, among the spans of the prompt and the reply."""
    place: Tensor
    """Where the next token goes in that."""
    offset: Tensor
    """Of the next token."""


@dataclass(eq=False)
class LiveLatch(Latch):
    """Opens, in each request, at the token after the first one at which the probe fires."""

    gate: Gate
    detector: Detector
    state: LiveState

    positional = True

    @property
    def layer(self) -> int:
        return self.detector.layer

    def see(self, hidden: Tensor, frame: Frame) -> None:
        """A pass has at most one new token of each request, though it may hold earlier ones again."""
        starts, span, rank, place, offset = self.state
        requests = frame.requests.expand(hidden.shape[:2])
        is_new = frame.offsets == offset[requests]
        has_new = torch.zeros_like(offset).index_add(0, requests.flatten(), is_new.flatten().long())
        read = self.detector.read(hidden).where(is_new[..., None], 0)
        new = torch.zeros_like(span[:, 0]).index_add(0, requests.flatten(), read.flatten(0, 1))
        ahead = (torch.arange(self.detector.span, device=place.device) - place[:, None])[..., None]
        span.copy_(torch.where(ahead == 0, new[:, None], span.where(ahead < 0, ABSENT)))
        rank.add_(has_new * (place == 0))
        fires = (self.detector.probability(pooled(span), rank) >= self.gate.stored.threshold) & (has_new > 0)
        starts.clamp_(max=torch.where(fires, offset + 1, math.inf))
        place.add_(has_new).remainder_(self.detector.span)
        offset.add_(has_new)

    def is_open(self, frame: Frame) -> Tensor:
        return frame.offsets >= self.state.starts[frame.requests]


def for_each_sample(edit: Edit, samples: int) -> Edit:
    """With each request repeated in place, and with a live gate's state copied for each."""
    multiplier, latch = edit.multiplier, edit.latch
    if isinstance(latch, LiveLatch):
        latch = replace(latch, state=LiveState(*(each.repeat_interleave(samples, dim=0) for each in latch.state)))
    return replace(edit, multiplier=multiplier.repeat_interleave(samples if len(multiplier) > 1 else 1), latch=latch)


def gate_of_forward(gate: Gate, prompts: Prompts, read: Read) -> Tensor | Latch:
    """A bool for each row, or for a live gate a latch."""
    texts = list(map(gate.reading, prompts.texts))
    if not gate.stored.live:
        return _opens(gate, read(gate, texts))
    starts = _starts(gate, prompts, texts, read(gate, texts))
    return FixedLatch(send(torch.arange(prompts.width) >= starts[:, None], prompts.device))


def gate_of_generation(gate: Gate, prompts: Prompts, read: Read, *, in_first_pass: bool) -> Tensor | Latch:
    """The same. `in_first_pass` says that the first pass holds the whole prompts, and is unsteered up to the gate."""
    detector, texts = gate.detector.to(prompts.device), list(map(gate.reading, prompts.texts))
    if gate.stored.live:
        found = read(gate, texts)
        starts = _starts(gate, prompts, texts, found) - (prompts.width - 1)
        # A reply goes on in the span of a plain text's last tokens, and begins a span of its own in a chat.
        used = [len(text.spans(detector.span)[-1]) if len(text.ids) - 1 in text.places else 0 for text in texts]
        place, last = torch.tensor(used) % detector.span, torch.stack([spans[-1] for spans in found])
        rank = torch.tensor([len(text.spans(detector.span)) for text in texts])
        state = (send(each, prompts.device) for each in (starts, last, rank, place, torch.ones_like(place)))
        return LiveLatch(gate, detector, LiveState(*state))
    if in_first_pass and not any(text.lead(detector.lead) for text in texts):
        tables = [
            span_table([[columns[text.places[at]] for at in span] for span in text.spans(detector.span)], detector.span)
            for columns, text in zip(prompts.columns, texts, strict=True)
        ]
        columns = pad_sequence(tables, batch_first=True, padding_value=-1)
        return PromptLatch(detector, gate.stored.threshold, send(columns, prompts.device))
    return _opens(gate, read(gate, texts))


def _opens(gate: Gate, found: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(map(gate.detector.peak, found))) >= gate.stored.threshold


def _starts(gate: Gate, prompts: Prompts, texts: Sequence[Reading], found: Sequence[Tensor]) -> Tensor:
    """For each row, the column after that of the first token at which a live gate fires, or infinity."""
    starts = []
    for columns, text, spans in zip(prompts.columns, texts, found, strict=True):
        so_far = gate.detector.probability(pooled_so_far(spans).T).T[spans[..., 0] > ABSENT]
        fired = (so_far >= gate.stored.threshold).nonzero()
        starts.append(columns[text.places[int(fired[0])]] + 1 if len(fired) else math.inf)
    return torch.tensor(starts, dtype=torch.float32, device="cpu")
