"""`Pairs`: the distinct pairs of a statement and its negation, each turned the same way round."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from hf_icv.probes.truth.negation.teaching import Wordings


@dataclass(frozen=True)
class Pairs:
    texts: list[list[tuple[str, str]]]
    """For each pair its wordings, as (negated, affirmed). A pair with no paraphrase has its own wording again."""
    labels: Tensor
    """Of the affirmed texts, with NaN for unknown."""
    groups: Tensor | None
    """Numbered from 0, if the user named them."""
    teacher: str | None
    left_out: int

    @classmethod
    def of(cls, rows: Sequence[Wordings], labels: Tensor, groups: Sequence[Hashable], teacher: str | None) -> Self:
        """A file may have both "A" and "not A", which make one pair. Rows with no negation are left out."""
        found: dict[tuple[str, str], tuple[list[tuple[str, str]], float, Hashable]] = {}
        for index, (row, label, group) in enumerate(zip(rows, labels.tolist(), groups, strict=True)):
            if not (negation := (row.negation or "").strip()):
                continue
            if negation == (statement := row.statement.strip()):
                raise ValueError(f"The negation of statements[{index}] is the statement itself. Mend it.")
            wordings = [(negation, statement)]
            if row.paraphrase and row.negated_paraphrase:
                wordings.append((row.negated_paraphrase, row.paraphrase))
            # The negated text is the longer one, in any language. Two antonyms always come in the same order, too.
            if (len(negation), negation) < (len(statement), statement):
                wordings, label = [(second, first) for first, second in wordings], 1 - label
            _, earlier, _ = found.setdefault(wordings[0], (wordings, label, group))
            if earlier + label == 1:
                raise ValueError(
                    f"The label of statements[{index}] contradicts that of an earlier copy of it, or of its negation."
                )
            if math.isnan(earlier):
                found[wordings[0]] = (max(found[wordings[0]][0], wordings, key=len), label, group)
        count = max((len(wordings) for wordings, _, _ in found.values()), default=1)
        numbers = {name: number for number, name in enumerate(dict.fromkeys(group for _, _, group in found.values()))}
        return cls(
            [(wordings * 2)[:count] for wordings, _, _ in found.values()],
            torch.tensor([label for _, label, _ in found.values()], dtype=torch.float64),
            None if set(numbers) <= {None} else torch.tensor([numbers[group] for _, _, group in found.values()]),
            teacher,
            sum(not (row.negation or "").strip() for row in rows),
        )

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def paraphrased(self) -> int:
        return sum(len(set(wordings)) > 1 for wordings in self.texts)
