"""Find the direction of truth at one block, from the activations of pairs."""

from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_icv.maths.components import centred_in_groups, correlation, main_axes
from hf_icv.probes.readout import Readout, platt
from hf_icv.probes.truth.config import ProbeConfig
from hf_icv.probes.truth.contrast import Contrast, ContrastPairs
from hf_icv.probes.truth.negation.evidence import Evidence
from hf_icv.registry import TRUTH_METHODS

FOLDS = 4
AXES = 384  # More find nothing further, and with so few a fit takes the same time on a model of any width.


class BlockFit(NamedTuple):
    readout: Readout
    evidence: Evidence
    leanings: Tensor
    """For each pair, by a fit without it: above 0 if the affirmed text is the true one."""


@dataclass(frozen=True)
class Guides:
    """What is known of each fitted pair besides its activations."""

    groups: Tensor
    folds: Tensor
    labels: Tensor
    """They supervise, where they are not NaN."""
    reference: Tensor
    """It orients and calibrates, where it is not NaN: above 0 if the affirmed text is taken for the true one."""


def fit_block(x: Tensor, guides: Guides, config: ProbeConfig) -> BlockFit:
    """From `x` [pairs, wordings, 2, places, hidden]."""
    flat, method = x.flatten(-2), cast(type[Contrast], TRUTH_METHODS.find(config.method, "method"))
    centre, axes = flat[:, 0].mean(dim=(0, 1)), main_axes(flat, AXES)
    reduced = ((flat - centre) @ axes).cpu().double()

    def fit(rows: Tensor) -> tuple[Tensor, Tensor]:
        """A scorer in units of the fitted scores' spread, and its scores [pairs, 2] of every pair's own wording."""
        labels, groups = guides.labels[rows], guides.groups[rows]
        supervised = method.fixed_weights is not None or len(labels[~labels.isnan()].unique()) == 2
        pairs = ContrastPairs(
            reduced[rows], labels, config.erase or (), supervised=supervised, groups=groups, whiten=config.whiten
        )
        scorer = pairs.fitter.eraser.pull_back(method.direction(pairs, config).double())
        scorer /= (reduced[rows, 0] @ scorer).std().clamp_min(1e-12)
        return scorer, reduced[:, 0] @ scorer

    def leaning(scores: Tensor) -> Tensor:
        return centred_in_groups(scores.diff()[:, 0], guides.groups)

    scorer, seen = fit(torch.ones(len(x), dtype=torch.bool))
    unseen, known = torch.empty_like(seen), ~guides.reference.isnan()
    for fold in guides.folds.unique():
        _, scores = fit(rest := guides.folds != fold)
        is_flipped = correlation(leaning(scores)[rest], leaning(seen)[rest]) < 0
        unseen[~rest] = (scores - scores[rest].mean())[~rest] * (-1 if is_flipped else 1)
    if (agreement := correlation(leaning(unseen)[known], guides.reference[known])) < 0:
        scorer, seen, unseen = -scorer, -seen, -unseen
    evidence = Evidence(consistency=-correlation(*centred_in_groups(unseen, guides.groups).T), agreement=abs(agreement))

    shares = centred_in_groups(leaning(seen).sign(), guides.groups) / len(x)
    gap = (shares.to(x) @ (x[:, 0, 1] - x[:, 0, 0]).mean(dim=1)).cpu()
    weights, affirmed = (axes @ scorer.to(axes)).cpu(), (guides.reference[known] > 0).double()
    singles, truths = unseen[known].flatten(), torch.stack([1 - affirmed, affirmed], dim=1).flatten()
    offset = float(weights.double() @ centre.cpu().double())
    readout = Readout(normalize(gap, dim=0), weights, offset, float(gap.norm()), *platt(singles, truths))
    if known.equal(~guides.labels.isnan()):  # The model's own answers err more than the probe, which is caution enough.
        readout = readout.cautious(readout.log_odds(singles), truths)
    return BlockFit(readout, evidence, leaning(unseen))
