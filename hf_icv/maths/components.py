"""Describe many wide rows by their main axes, or by the groups that they fall into."""

import warnings

import torch
from torch import Tensor

from hf_icv.maths.solvers import spread_of

_CLUSTERING_AXES = 32


def main_axes(x: Tensor, count: int) -> Tensor:
    """[size, up to count]: reads `x` [examples, ..., size] along axes that span most of how its examples differ.

    Each coordinate is standardised first, so that a few huge ones do not take over. The axes come from a randomised
    range finder, in time linear in the examples.
    """
    spread = spread_of((x - x.mean(dim=0)).flatten(0, -2))
    rows = x.flatten(0, -2)
    rows = (rows - rows.mean(dim=0)) / spread
    start = torch.randn(len(rows), min(count, *rows.shape), generator=torch.Generator().manual_seed(0))
    rough = torch.linalg.qr(rows.T @ start.to(rows)).Q
    axes = torch.linalg.qr(rows.T @ (rows @ rough)).Q
    # Turned at random, they all vary alike. Otherwise a method that standardises them would blow up the least.
    turned: Tensor = axes @ torch.linalg.qr(start[: start.shape[1]]).Q.to(rows)
    return turned / spread[:, None]


def cluster(rows: Tensor, count: int, seed: int) -> Tensor:
    """The number of each row's group, by k-means."""
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    reduced = ((rows - rows.mean(dim=0)) @ main_axes(rows, _CLUSTERING_AXES)).cpu().numpy()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # fewer groups will do, if rows are alike
        return torch.from_numpy(KMeans(count, n_init=4, random_state=seed).fit_predict(reduced)).long()


def centred_in_groups(values: Tensor, groups: Tensor) -> Tensor:
    """`values` [examples, ...], each less the mean of its group."""
    means = values.new_zeros(int(groups.max()) + 1, *values.shape[1:])
    places = groups.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    return values - means.scatter_reduce(0, places, values, "mean", include_self=False)[groups]


def correlation(first: Tensor, second: Tensor) -> float:
    """Pearson's, or 0 if either is constant."""
    return float(torch.corrcoef(torch.stack([first, second]).double())[0, 1].nan_to_num())
