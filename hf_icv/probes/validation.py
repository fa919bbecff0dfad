"""Measure a probe on the examples that were held out from its fit."""

from collections.abc import Mapping
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from hf_icv.probes.readout import Figures, measure
from hf_icv.quality import warn_of_quality
from hf_icv.records import Count, Record
from hf_icv.stats.metrics import best_of_p_value

SIGNIFICANCE = 0.05


class Validation(Record):
    """A probe's figures on the examples that were held out from its fit."""

    against: Literal["labels", "model"]
    """`"model"` if there were no labels, and the figures are agreement with the model's own answers."""
    fitted_examples: Count
    examples: Count
    p_value: float
    """Of the best layer's AUROC against chance, allowing for its being the best of many."""
    zero_shot: Figures | None
    """The model's own answers on the same examples, asked in the way that did best."""
    layers: Annotated[dict[int, Figures], Field(min_length=1, max_length=4096)]

    @property
    def beats_chance(self) -> bool:
        return self.p_value <= SIGNIFICANCE

    def __str__(self) -> str:
        rows = {f"block {layer}": figures for layer, figures in self.layers.items()}
        rows |= {"zero-shot": self.zero_shot} if self.zero_shot else {}
        against = "labels" if self.against == "labels" else "the model's own answers"
        lines = [f"Against {against}, on {self.examples} held-out examples (p = {self.p_value:.3f})"]
        lines.append(f"{'':10} AUROC  95% interval  accuracy  calibration error")
        for name, row in rows.items():
            low, high = row.auroc_interval
            lines.append(
                f"{name:10} {row.auroc:.3f}  {low:.2f} to {high:.2f}  {row.accuracy:8.3f}  {row.calibration_error:.3f}"
            )
        return "\n".join(lines)


def validate(
    log_odds: Mapping[int, Tensor],
    labels: Tensor,
    fitted_examples: int,
    *,
    labelled: bool = True,
    zero_shot: Figures | None = None,
) -> Validation:
    """From each layer's `log_odds` for the held-out `labels`. It warns if none beats chance."""
    validation = Validation(
        against="labels" if labelled else "model",
        fitted_examples=fitted_examples,
        examples=len(labels),
        p_value=best_of_p_value(torch.stack(list(log_odds.values())), labels),
        zero_shot=zero_shot,
        layers={layer: measure(scores, labels) for layer, scores in log_odds.items()},
    )
    if not validation.beats_chance:
        warn_of_quality(
            f"No layer beats chance: allowing for the pick of the best of {len(log_odds)}, p = "
            f"{validation.p_value:.2f} on {validation.examples} held-out examples. Do not trust "
            "this probe's scores. Try more labelled examples or a larger model."
        )
    return validation
