"""Hold out examples for validation."""

import random
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

_WANTED_PER_CLASS = 5  # with fewer held out, not even a perfect layer can be told from chance
_CHOOSING = 0.25  # of the fitted examples, which is as many as are held out by default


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
