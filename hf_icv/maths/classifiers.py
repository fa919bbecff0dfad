"""Probes that are trained and not solved for: CCS and logistic regression.

Both take erased activations [examples, templates, 2, hidden] and return a unit direction in that space.
"""

import warnings

import torch
from torch import Tensor

CCS_RESTARTS = 10
_CCS_STEPS = 300
_CCS_LEARNING_RATE = 0.01


def ccs_loss(probabilities: Tensor) -> Tensor:
    """(p₊ + p₋ − 1)² + min(p₊, p₋)², averaged over the pairs of [pairs, 2, restarts]."""
    return ((probabilities.sum(dim=1) - 1).square() + probabilities.amin(dim=1).square()).mean(dim=0)


def fit_ccs(x: Tensor, seed: int = 0) -> Tensor:
    """Contrast-consistent search (Burns et al., 2022). The restarts train side by side; the best is kept."""
    with torch.inference_mode(False), torch.enable_grad():
        pairs, scale = _standardize(x.flatten(0, 1))
        size = x.shape[-1]
        start = torch.randn(size, CCS_RESTARTS, generator=torch.Generator().manual_seed(seed)) / size**0.5
        weights = start.to(pairs).requires_grad_()
        biases = pairs.new_zeros(CCS_RESTARTS).requires_grad_()
        optimizer = torch.optim.AdamW([weights, biases], lr=_CCS_LEARNING_RATE)
        for _ in range(_CCS_STEPS):
            optimizer.zero_grad()
            ccs_loss(torch.sigmoid(pairs @ weights + biases)).sum().backward()
            optimizer.step()
    with torch.no_grad():
        best = ccs_loss(torch.sigmoid(pairs @ weights + biases)).argmin()
        return torch.nn.functional.normalize(weights[:, best] / scale, dim=0)


def fit_logistic(x: Tensor, labels: Tensor) -> Tensor:
    """L2-regularised logistic regression on whether each labelled row is the true one of its pair."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    known = ~labels.isnan()
    pairs, scale = _standardize(x[known].flatten(0, 1))
    truth = torch.stack([1 - labels[known], labels[known]], dim=1).repeat_interleave(x.shape[1], dim=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the validation figures judge the result
        fitted = LogisticRegression(max_iter=1000).fit(pairs.flatten(0, 1).cpu().numpy(), truth.flatten().numpy())
    return torch.nn.functional.normalize(torch.from_numpy(fitted.coef_[0]).to(scale) / scale, dim=0)


def _standardize(pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Unit variance for each coordinate, so that a few huge ones do not take over."""
    scale, mean = torch.std_mean(pairs, dim=(0, 1))
    scale = scale.clamp_min(max(1e-6 * float(scale.max()), 1e-12))
    return ((pairs - mean) / scale).float(), scale.float()
