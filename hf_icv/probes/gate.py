"""`Gate`: the part of a concept probe that an adapter carries, to decide on which prompts it acts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor

from hf_icv.models.runner import Runner
from hf_icv.probes.tokens import Detector
from hf_icv.probes.turns import Reading, TemplateTokens
from hf_icv.records import Count, Name, Record, optional


class StoredGate(Record):
    name: Name
    threshold: Annotated[float, Field(ge=0, le=1)]
    layer: Count
    intercept: float
    lead: Count | None
    template: TemplateTokens | None = optional()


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
        stored, template = self.stored, self.stored.template
        texts = [template.read(ids) if template else Reading(ids, tuple(range(len(ids)))) for ids in prompts]
        return (
            Detector(stored.layer, self.scorer, stored.intercept, stored.lead).peaks(runner, texts) >= stored.threshold
        )
