"""The `"direct"` method: read a statement before any answer is given, and regress the label on that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from hf_icv.linalg.ridge import fit_ridge, spread_of
from hf_icv.models.core import Tokenizer
from hf_icv.models.encoding import Encoded, check_fits, encode_prompt, shared_length
from hf_icv.probes.readout import Readout, platt
from hf_icv.probes.templates import Template
from hf_icv.text.sentences import is_closed

# For each standardised coordinate. Less fits the statements' own kind better, and more carries over better to others.
_PENALTY = 2.0
_CONFIDENT = math.log(0.8 / 0.2)
_CONFIDENTLY_WRONG = 0.01  # of all the statements, so that the hardest kind among them stays under a twentieth
_MARK = " HFICVMARK"


def encode_direct(
    tokenizer: Tokenizer, statement: str, templates: Sequence[Template], chat: bool, context: int | None, where: str
) -> tuple[Encoded, ...]:
    """Pairs of texts, to be read at their last tokens.

    The first is the bare statement, without and with its full stop. Then, for each template, the question up to the
    statement's end and up to where the answer would begin.
    """
    statement = statement.strip()
    if not is_closed(statement):
        statement += "."  # so that a statement scores the same with a full stop and without
    texts = [encode_prompt(tokenizer, text, chat=False) for text in (statement[:-1] or statement, statement)]
    for template in templates:
        whole, longer = (encode_prompt(tokenizer, template.fill(statement + more), chat=chat) for more in ("", _MARK))
        texts += [whole[: max(shared_length(whole, longer), 1)], whole]
    if not all(texts):
        raise ValueError(f"{where} gives no tokens. Remove it, or check that the tokenizer belongs to the model.")
    check_fits(max(map(len, texts)), context, where)
    return tuple(Encoded(ids, 0) for ids in texts)


@dataclass(frozen=True)
class DirectReadout(Readout):
    """Its `scorer` is as long as all of a statement's activations [1 + templates, 2, hidden] together."""

    @classmethod
    def regress(cls, x: Tensor, labels: Tensor) -> tuple[Self, Tensor]:
        """The readout, and each example's log-odds under a fit that left it out."""
        rows = x.flatten(1).double()
        centre, spread = rows.mean(dim=0), spread_of(rows)
        weights, unseen = fit_ridge((rows - centre) / spread, labels - labels.mean(), _PENALTY * rows.shape[1])
        slope, intercept = platt(unseen, labels)
        log_odds = slope * unseen + intercept
        damping, scorer = _damping(log_odds, labels), (weights / spread).float()
        gap = (x[labels == 1].mean(dim=0) - x[labels == 0].mean(dim=0)).mean(dim=(0, 1))
        direction, offset = torch.nn.functional.normalize(gap, dim=0), float(scorer.double() @ centre)
        return cls(direction, scorer, offset, float(gap.norm()), damping * slope, damping * intercept), log_odds

    def project(self, x: Tensor) -> Tensor:
        """No answer was read, so each gets half the margin."""
        margins = x.flatten(1).double() @ self.scorer.double() - self.offset
        return margins[:, None, None] * margins.new_tensor([-0.5, 0.5])


def _damping(log_odds: Tensor, labels: Tensor) -> float:
    """The factor, at most 1, under which few examples are on the wrong side of 0.2 or 0.8."""
    errors = (log_odds * (1 - 2 * labels)).sort(descending=True).values
    return _CONFIDENT / max(float(errors[math.ceil(_CONFIDENTLY_WRONG * len(labels))]), _CONFIDENT)
