"""Hold out examples for validation."""

import random
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

_FEWEST_PER_CLASS = 2  # one to fit on and one to validate
_WANTED_PER_CLASS = 5  # with fewer held out, not even a perfect layer can be told from chance


def hold_out(examples: Sequence[Hashable], labels: Tensor, share: float, seed: int) -> Tensor:
    """A mask of validation examples, drawn from each class alike. Repeats of an example stay together."""
    label_of: dict[Hashable, float] = {}
    for index, (example, label) in enumerate(zip(examples, labels.tolist(), strict=True)):
        if label in (0, 1) and label_of.setdefault(example, label) != label:
            raise ValueError(f"statements[{index}] repeats an earlier one with the opposite label. Keep one.")
    classes = [[example for example in label_of if label_of[example] == label] for label in (0, 1)]
    counts = [len(members) for members in classes]
    if min(counts) < _FEWEST_PER_CLASS:
        problem = "The labels hold one class only" if min(counts) == 0 < max(counts) else "Too few examples"
        raise ValueError(
            f"{problem}: {counts[0]} false and {counts[1]} true. A probe needs at least {_FEWEST_PER_CLASS} "
            "distinct examples of both classes to fit and validate, and some dozens to be of use."
        )
    generator = random.Random(seed)
    held: set[Hashable] = set()
    for members in classes:
        count = max(round(share * len(members)), min(len(members) // 2, _WANTED_PER_CLASS))
        held.update(generator.sample(members, min(count, len(members) - 1)))
    return torch.tensor([example in held for example in examples])
