"""Hold examples out from a probe's fit, and measure the probe on them."""

import random
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from hf_icv.maths.metrics import best_of_p_value
from hf_icv.probes.readout import Figures, measure
from hf_icv.quality import warn_of_quality
from hf_icv.records import Count, Record, optional

SIGNIFICANCE = 0.05
_WANTED_PER_CLASS = 5  # with fewer held out, not even a perfect layer can be told from chance
_CHOOSING = 0.25  # of the fitted examples, which is as many as are held out by default


class Validation(Record):
    """A probe's figures on the examples that were held out from its fit."""

    against: Literal["labels", "model"]
    """`"model"` if there were no labels, so that the figures measure agreement with the model's own answers."""
    fitted_examples: Count
    """The number of examples that the probe was fitted on."""
    examples: Count
    """The number that were held out and scored. Near copies count once."""
    p_value: float
    """The best block's p-value against chance, corrected for the number of blocks that were tried."""
    zero_shot: Figures | None
    """The figures of the model's own answers on the same examples, when asked in the way that did best."""
    log_probability: Figures | None = optional()
    """For an answer probe, those of the replies' mean or least log-probability, whichever did better."""
    layers: Annotated[dict[int, Figures], Field(min_length=1, max_length=4096)]
    """Each block's figures, by its index."""

    @property
    def beats_chance(self) -> bool:
        """Whether `p_value` is at most 0.05."""
        return self.p_value <= SIGNIFICANCE

    def __str__(self) -> str:
        rows = {f"block {layer}": figures for layer, figures in self.layers.items()}
        rows |= {"zero-shot": self.zero_shot} if self.zero_shot else {}
        rows |= {"log-prob": self.log_probability} if self.log_probability else {}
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
    log_probability: Figures | None = None,
) -> Validation:
    """From each layer's `log_odds` for the held-out `labels`. It warns if none beats chance."""
    validation = Validation(
        against="labels" if labelled else "model",
        fitted_examples=fitted_examples,
        examples=len(labels),
        p_value=best_of_p_value(torch.stack(list(log_odds.values())), labels),
        zero_shot=zero_shot,
        log_probability=log_probability,
        layers={layer: measure(scores, labels) for layer, scores in log_odds.items()},
    )
    if not validation.beats_chance:
        warn_of_quality(
            f"No layer beats chance: allowing for the pick of the best of {len(log_odds)}, p = "
            f"{validation.p_value:.2f} on {validation.examples} held-out examples. Do not trust "
            "this probe's scores. Try more labelled examples or a larger model."
        )
    return validation


class Split(NamedTuple):
    """Two masks over the examples."""

    held_out: Tensor
    checked: Tensor
    """Among those, one labelled example of each family, since copies are no further evidence."""


def hold_out(
    examples: Sequence[Hashable],
    labels: Tensor,
    share: float,
    seed: int,
    families: Sequence[Hashable] | None = None,
    *,
    what: str = "statements",
    fewest: int = 2,
) -> Split:
    """Draw from each class alike. Repeats of an example stay together, as do those of one family and label.

    Each class needs `fewest` distinct examples. With two, one is fitted on and one validates.
    """
    first: dict[Hashable, int] = {}
    known = labels.tolist()
    for index, example in enumerate(examples):
        if known[index] in (0, 1) and known[first.setdefault(example, index)] != known[index]:
            raise ValueError(f"{what}[{index}] repeats an earlier one with the opposite label. Keep one.")
    kin = [((families or examples)[index], label) for index, label in enumerate(known)]
    leaders: dict[Hashable, int] = {}
    leader_of = {example: leaders.setdefault(kin[index], index) for example, index in first.items()}
    if min(sum(known[index] == label for index in leaders.values()) for label in (0, 1)) < fewest:
        leader_of = first  # So few families cannot beat chance, however they are split.
    classes = [[index for index in dict.fromkeys(leader_of.values()) if known[index] == label] for label in (0, 1)]
    counts = [len(members) for members in classes]
    if min(counts) < fewest:
        problem = "The labels hold one class only" if min(counts) == 0 < max(counts) else "Too few examples"
        raise ValueError(
            f"{problem}: {counts[0]} false and {counts[1]} true. A probe needs at least {fewest} "
            "distinct examples of both classes to fit and validate, and some dozens to be of use."
        )
    generator = random.Random(seed)
    held: set[int] = set()
    for members in classes:
        count = max(round(share * len(members)), min(len(members) // 2, _WANTED_PER_CLASS))
        held.update(generator.sample(members, min(count, len(members) - 1)))
    checked = set({kin[index]: index for index in sorted(held)}.values())
    return Split(
        torch.tensor([leader_of.get(example) in held for example in examples]),
        torch.tensor([index in checked for index in range(len(examples))]),
    )


def set_aside(
    examples: Sequence[Hashable], labels: Tensor, fitted: Tensor, seed: int, families: Sequence[Hashable]
) -> Tensor:
    """A mask of some of the `fitted` examples, on which to choose a block. It is empty if they are too few to split."""
    aside, rows = torch.zeros_like(fitted), fitted.nonzero()[:, 0].tolist()
    with suppress(ValueError):
        own, kin = ([each[row] for row in rows] for each in (examples, families))
        aside[rows] = hold_out(own, labels[rows], _CHOOSING, seed, kin).held_out
    return aside
