import pytest
import torch
from sklearn.calibration import _sigmoid_calibration
from sklearn.metrics import roc_auc_score

from hf_icv import ProbeConfig
from hf_icv.maths.classifiers import ccs_loss
from hf_icv.probes.readout import earliest_informative, platt
from hf_icv.probes.truth.contrast import ContrastPairs, margins
from hf_icv.probes.validation import hold_out


@pytest.mark.parametrize("method", ["vincs", "crc", "mean_diff", "ccs", "logistic"])
@pytest.mark.parametrize("sign", [1, -1])
def test_every_method_finds_orients_and_scales_a_planted_direction(method, sign):
    torch.manual_seed(0)
    labels, truth = torch.randint(2, (300,)).double(), sign * torch.ones(16) / 4
    x = torch.randn(300, 2, 2, 16) + 10 * torch.randn(2, 2, 16) + 100
    x += 4 * torch.stack([1 - labels, labels], dim=1).float()[:, None, :, None] * truth

    readout = ContrastPairs(x[:200], labels[:200], ["choice", "template"]).readout(ProbeConfig(method))
    assert roc_auc_score(labels[200:], readout.log_odds(margins(readout, x[200:]))) > 0.98
    assert ((readout.log_odds(margins(readout, x[200:])) > 0) == labels[200:]).double().mean() > 0.95
    assert readout.direction @ truth > 0.4
    assert readout.project(x[:200]).mean(dim=0).abs().max() < 1e-2, "choice and template are erased"


def test_the_ccs_loss_is_inconsistency_plus_doubt():
    assert float(ccs_loss(torch.tensor([[[0.2], [0.5]]]))) == pytest.approx(0.3**2 + 0.2**2)


@pytest.mark.parametrize("gap", [1, 100])
def test_platt_scaling_matches_scikit_learn(gap):
    torch.manual_seed(0)
    labels = (torch.arange(50) % 3 == 0).double()
    scores = 7 * (torch.randn(50) + gap * labels)
    slope, intercept = _sigmoid_calibration(scores.numpy(), labels.numpy())
    assert platt(scores, labels) == pytest.approx((-slope, -intercept), rel=1e-3)


def test_the_earliest_layer_within_95_percent_of_the_best_is_chosen():
    assert earliest_informative({2: 0.87, 4: 0.885, 6: 0.9}) == 4
    assert earliest_informative({2: 0.3, 4: 0.45, 6: 0.4}) == 4


def test_the_split_is_stratified_and_keeps_repeats_together():
    labels = torch.tensor([0.0] * 30 + [1.0] * 60 + [torch.nan] * 10).repeat(2)
    held, checked = hold_out([*range(100)] * 2, labels, 0.2, seed=0)
    assert torch.equal(held[:100], held[100:])
    assert torch.equal(checked, held & (torch.arange(200) < 100))
    assert [int(part.sum()) for part in held[:100].split([30, 60, 10])] == [6, 12, 0]
