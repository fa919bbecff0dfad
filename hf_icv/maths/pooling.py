"""Attention pooling: a span of tokens scores the mean of its tokens' scores, under a softmax of their attention.

Each token is a pair (score, attention) in the last dimension.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from hf_icv.maths.solvers import spread_of

ABSENT = -1e30
"""Fills the places of a span that have no token. Unlike −∞, it leaves no NaN."""

_STEPS, _RATE = 40, 0.3
_PENALTIES = (1e-4, 1e-3)  # for the scores, and for the attention
_EARLY_ALARMS = 0.3  # the weight of a span labelled 0 staying low at every token, as a monitor reads it


def with_absent(tokens: Tensor) -> Tensor:
    """[..., tokens + 1, 2], in which the index −1 gives no token."""
    return pad(tokens, (0, 0, 0, 1), value=ABSENT)


def pooled(spans: Tensor) -> Tensor:
    """[...] from [..., length, 2]."""
    return contributions(spans).sum(dim=-1)


def discounted(scores: Tensor, discount: float, ranks: Tensor | None = None) -> Tensor:
    """The `scores` [..., spans] less `discount` × the log of each span's rank in its text, which counts from 1."""
    ranks = torch.arange(1, scores.shape[-1] + 1, device=scores.device) if ranks is None else ranks
    return scores - discount * ranks.clamp_min(1).log()


def contributions(spans: Tensor) -> Tensor:
    """[..., length]: each token's part of its span's score."""
    return spans[..., 0] * spans[..., 1].softmax(dim=-1)


def pooled_so_far(spans: Tensor) -> Tensor:
    """[..., length]: the score of each span if it ended at each token."""
    places = torch.arange(spans.shape[-2], device=spans.device)
    scores, attention = spans.unbind(dim=-1)
    weights = attention[..., None, :].where(places <= places[:, None], ABSENT).softmax(dim=-1)
    return (weights * scores[..., None, :]).sum(dim=-1)


def fit_pooling(rows: Tensor, spans: Tensor, labels: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """Several logistic regressions of pooled scores, side by side: weights [d, fits, 2] and intercepts [fits].

    Args:
        rows: [tokens, d].
        spans: [spans, length] indices of the rows, with −1 after a span's end.
        labels: [spans].
        used: [fits, spans], which is 1 where a span is in a fit, and otherwise 0.
    """
    with torch.inference_mode(False), torch.enable_grad():
        centre, spread = rows.mean(dim=0), spread_of(rows) * rows.shape[1] ** 0.5
        standard, shares = (rows - centre) / spread, used / used.sum(dim=1, keepdim=True)
        spans, signs, early = spans.clone(), 1 - 2 * labels, _EARLY_ALARMS * (1 - labels)  # none from inference mode
        weights = torch.zeros(rows.shape[1], len(used), 2, device=rows.device, requires_grad=True)
        intercepts = torch.zeros(len(used), device=rows.device, requires_grad=True)
        optimizer = torch.optim.Adam([weights, intercepts], betas=(0.8, 0.95))
        for step in range(_STEPS):
            tokens = with_absent(torch.einsum("td,dfk->ftk", standard, weights))
            scores = pooled_so_far(tokens[:, spans]) + intercepts[:, None, None]
            losses = softplus(signs * scores[..., -1]) + early * softplus(scores.amax(dim=-1))
            penalty = sum(size * part.square().sum() for size, part in zip(_PENALTIES, weights.unbind(2), strict=True))
            optimizer.zero_grad()
            ((shares * losses).sum() + penalty).backward()
            optimizer.param_groups[0]["lr"] = _RATE * min(1, 2 * (1 - step / _STEPS))
            optimizer.step()
    raw = weights.detach() / spread[:, None, None]
    return raw, intercepts.detach() - centre @ raw[..., 0]
