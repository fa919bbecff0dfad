"""The `"direct"` method: read a statement before any answer is given, and regress the label on that."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_icv.backbone.devices import send
from hf_icv.backbone.layout import Layout
from hf_icv.maths.solvers import fit_ridge, spread_of
from hf_icv.probes.readout import Readout, best_predicting, platt
from hf_icv.probes.truth.config import ProbeConfig
from hf_icv.probes.truth.familiarity import Familiarity
from hf_icv.probes.truth.method import LayerFit, Rows, TruthMethod, select
from hf_icv.probes.truth.statements import Statement, Texts
from hf_icv.probes.truth.templates import CHAT_QUESTION, PLAIN_QUESTION, STYLES, Template
from hf_icv.text.sentences import is_closed
from hf_icv.tokens.chat import MARK, has_chat_template
from hf_icv.tokens.encoding import Encoded, check_fits, encode_many, shared_length
from hf_icv.tokens.tokenizing import Tokenizer, as_text

# For each standardised coordinate. Less fits the statements' own kind better, and more carries over better to others.
_PENALTY = 2.0


class Direct(TruthMethod):
    """It reads the bare statement, without and with its full stop. Then, for each template, it reads the question up to
    the statement's end, and up to where the answer would begin. A cluster's texts are each scored as a statement."""

    reads_answers = False

    @classmethod
    def for_fit(cls, templates: tuple[Template, ...], chat: bool, tokenizer: Tokenizer) -> Self:
        if not templates:
            raise ValueError("method='direct' reads statements, not clusters. Use method='vincs' for those.")
        if templates != STYLES["default"]:
            return cls(templates, chat)
        return cls((CHAT_QUESTION,), True) if has_chat_template(tokenizer) else cls((PLAIN_QUESTION,), False)

    @property
    def activations_per_score(self) -> int:
        return 2 + 2 * len(self.templates)

    def encode(self, tokenizer: Tokenizer, statements: Sequence[Statement], layout: Layout) -> Texts:
        groups = [[each] if isinstance(each, str) else [*chain.from_iterable(each)] for each in statements]
        texts = (as_text(tokenizer, text).strip() for group in groups for text in group)
        # A statement scores the same with a full stop and without.
        closed = [text if is_closed(text) else f"{text}." for text in texts]
        columns = [
            encode_many(tokenizer, bare, chat=False) for bare in ([text[:-1] or text for text in closed], closed)
        ]
        for template in self.templates:
            wholes, longer = (
                encode_many(tokenizer, [template.fill(text + more) for text in closed], chat=self.chat)
                for more in ("", f" {MARK}")
            )
            ends = (max(shared_length(*both), 1) for both in zip(wholes, longer, strict=True))
            columns += [[whole[:end] for whole, end in zip(wholes, ends, strict=True)], wholes]
        rows = zip(*columns, strict=True)
        encoded = [tuple(Encoded(ids, 0) for _ in group for ids in next(rows)) for group in groups]
        for index, example in enumerate(encoded):
            if not all(text.ids for text in example):
                raise ValueError(
                    f"statements[{index}] gives no tokens. Remove it, or check that the tokenizer belongs to the model."
                )
            check_fits(max(len(text.ids) for text in example), layout.context, f"statements[{index}]")
        return encoded

    def fit_layer(self, x: Tensor, rows: Rows, config: ProbeConfig) -> LayerFit:
        x, labels = select(x, ~rows.held_out), rows.labels[~rows.held_out]
        flat, targets = x.flatten(1).double(), send(labels, x.device)
        centre, spread = flat.mean(dim=0), spread_of(flat)
        weights, unseen = fit_ridge((flat - centre) / spread, targets - targets.mean(), _PENALTY * flat.shape[1])
        shares = targets / targets.sum() - (1 - targets) / (1 - targets).sum()
        gap, scorer = shares.float() @ x.mean(dim=1), (weights / spread).float()
        # All that is left is small, and comes to the host in one copy.
        parts = (unseen, scorer, gap, (scorer.double() @ centre)[None])
        unseen, scorer, gap, offset = torch.cat([part.double() for part in parts]).cpu().split(list(map(len, parts)))
        direction = normalize(gap, dim=0).float()
        readout = Readout(direction, scorer.float(), float(offset), float(gap.norm()), *platt(unseen, labels))
        return LayerFit(readout, readout.log_odds(unseen), labels)

    def choose_layer(self, unseen: Mapping[int, Tensor], labels: Tensor) -> int:
        return best_predicting(unseen, labels)

    def project(self, readout: Readout, x: Tensor) -> Tensor:
        """[examples] for statements, and [examples, pairs, 2] for clusters."""
        found = readout.project(self._by_statement(x).flatten(2))
        return found[:, 0] if found.shape[1] == 1 else found.unflatten(1, (-1, 2))

    def log_odds(self, readout: Readout, x: Tensor) -> Tensor:
        found = readout.log_odds(self.project(readout, x))
        return found if found.ndim == 1 else found.diff().mean(dim=(1, 2)) / 2

    def unfamiliar(self, familiarity: Familiarity, x: Tensor) -> Tensor:
        return torch.stack([familiarity.unfamiliar(each) for each in self._by_statement(x).unbind(1)]).any(dim=0)

    def _by_statement(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (-1, self.activations_per_score))
