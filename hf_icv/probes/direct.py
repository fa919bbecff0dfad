"""The `"direct"` method: read a statement before any answer is given, and regress the label on that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from hf_icv.linalg.ridge import fit_ridge, spread_of
from hf_icv.models.core import Tokenizer
from hf_icv.models.devices import send
from hf_icv.models.encoding import Encoded, check_fits, encode_many, shared_length
from hf_icv.probes.readout import Readout, platt
from hf_icv.probes.templates import Template
from hf_icv.text.sentences import is_closed

# For each standardised coordinate. Less fits the statements' own kind better, and more carries over better to others.
_PENALTY = 2.0
_MARK = " HFICVMARK"


def encode_direct(
    tokenizer: Tokenizer, statements: Sequence[str], templates: Sequence[Template], chat: bool, context: int | None
) -> list[tuple[Encoded, ...]]:
    """For each statement, pairs of texts to be read at their last tokens.

    The first is the bare statement, without and with its full stop. Then, for each template, the question up to the
    statement's end and up to where the answer would begin.
    """
    # A statement scores the same with a full stop and without.
    closed = [text if is_closed(text) else f"{text}." for text in map(str.strip, statements)]
    columns = [encode_many(tokenizer, texts, chat=False) for texts in ([text[:-1] or text for text in closed], closed)]
    for template in templates:
        wholes, longer = (
            encode_many(tokenizer, [template.fill(text + more) for text in closed], chat=chat) for more in ("", _MARK)
        )
        columns += [
            [whole[: max(shared_length(whole, other), 1)] for whole, other in zip(wholes, longer, strict=True)],
            wholes,
        ]
    for index, texts in enumerate(rows := list(zip(*columns, strict=True))):
        if not all(texts):
            raise ValueError(
                f"statements[{index}] gives no tokens. Remove it, or check that the tokenizer belongs to the model."
            )
        check_fits(max(map(len, texts)), context, f"statements[{index}]")
    return [tuple(Encoded(ids, 0) for ids in texts) for texts in rows]


@dataclass(frozen=True)
class DirectReadout(Readout):
    """Its `scorer` is as long as all of a statement's activations [1 + templates, 2, hidden] together."""

    @classmethod
    def regress(cls, x: Tensor, labels: Tensor) -> tuple[Self, Tensor]:
        """The readout, and each example's log-odds under a fit that left it out."""
        rows, targets = x.flatten(1).double(), send(labels, x.device)
        centre, spread = rows.mean(dim=0), spread_of(rows)
        weights, unseen = fit_ridge((rows - centre) / spread, targets - targets.mean(), _PENALTY * rows.shape[1])
        shares = targets / targets.sum() - (1 - targets) / (1 - targets).sum()
        gap, scorer = shares.float() @ x.mean(dim=(1, 2)), (weights / spread).float()
        # All that is left is small, and comes to the host in one copy.
        parts = (unseen, scorer, gap, (scorer.double() @ centre)[None])
        unseen, scorer, gap, offset = torch.cat([part.double() for part in parts]).cpu().split(list(map(len, parts)))
        slope, intercept = platt(unseen, labels)
        direction = torch.nn.functional.normalize(gap, dim=0).float()
        readout = cls(direction, scorer.float(), float(offset), float(gap.norm()), slope, intercept)
        return readout, slope * unseen + intercept

    def project(self, x: Tensor) -> Tensor:
        """No answer was read, so each gets half the margin."""
        margins = (x.flatten(1).double() @ send(self.scorer, x.device).double()).cpu() - self.offset
        return margins[:, None, None] * margins.new_tensor([-0.5, 0.5])
