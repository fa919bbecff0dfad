"""`Gate`: the part of a concept probe that an adapter carries, to decide on which prompts it acts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from hf_icv.models.runner import Runner
from hf_icv.probes.tokens import Detector
from hf_icv.records import Count, Name, Record


class StoredGate(Record):
    name: Name
    threshold: Annotated[float, Field(ge=0, le=1)]
    layer: Count
    intercept: float
    lead: Count | None


@dataclass(frozen=True, eq=False, repr=False)
class Gate:
    stored: StoredGate
    scorer: Tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Gate) and self.to_bytes() == other.to_bytes()

    def __repr__(self) -> str:
        return f"Gate({self.stored.name!r}, threshold={self.stored.threshold:g})"

    def to_bytes(self) -> bytes:
        return self.stored.model_dump_json().encode() + self.scorer.numpy().tobytes()

    def opens(self, runner: Runner, prompts: Sequence[tuple[int, ...]]) -> Tensor:
        """A bool for each prompt. One with no text has no concept in it."""
        rows, stored = [row for row, ids in enumerate(prompts) if ids], self.stored
        scores = torch.zeros(len(prompts), dtype=torch.float32, device="cpu")
        detector = Detector(stored.layer, self.scorer, stored.intercept, stored.lead)
        scores[rows] = detector.peaks(runner, [prompts[row] for row in rows])
        return scores >= stored.threshold
