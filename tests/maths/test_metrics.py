import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom
from sklearn.metrics import roc_auc_score

from hf_icv.maths.metrics import auroc, auroc_interval, best_of_p_value, calibration_error, rarely_passed

LABELS = (torch.arange(40) % 2).double()


@given(seed=st.integers(0, 1000), levels=st.integers(1, 50))
def test_auroc_matches_scikit_learn_with_ties(seed, levels):
    torch.manual_seed(seed)
    scores = torch.randint(levels, (40,)).float()
    assert float(auroc(scores, LABELS)) == pytest.approx(roc_auc_score(LABELS, scores))


def test_the_auroc_interval_covers_the_truth_and_keeps_its_width_at_one():
    torch.manual_seed(0)
    truth = float(torch.special.ndtr(torch.tensor(1.5 / 2**0.5)))
    intervals = [auroc_interval(area, 20, 20) for area in auroc(torch.randn(500, 40) + 1.5 * LABELS, LABELS).tolist()]
    assert 0.93 <= sum(low <= truth <= high for low, high in intervals) / 500 <= 0.99
    assert auroc_interval(1.0, 20, 20)[0] < 0.95


def test_the_best_of_many_noise_layers_is_not_significant():
    torch.manual_seed(0)
    trials = torch.randn(60, 32, 40)
    naive = sum(best_of_p_value(rows[auroc(rows, LABELS).argmax()][None], LABELS) <= 0.05 for rows in trials)
    assert sum(best_of_p_value(rows, LABELS) <= 0.05 for rows in trials) <= 7 < 30 < naive
    trials[0, 5] += 2 * LABELS
    assert best_of_p_value(trials[0], LABELS) < 0.01


def test_calibration_error_weights_each_bins_gap():
    probabilities, labels = torch.tensor([0.25, 0.25, 0.25, 1.0]), torch.tensor([1.0, 1, 0, 0])
    assert calibration_error(probabilities, labels) == pytest.approx(0.75 * (2 / 3 - 0.25) + 0.25 * 1)


@pytest.mark.parametrize(("count", "rate"), [(19, 0.05), (40, 0.05), (100, 0.05), (500, 0.01), (60, 0.3)])
def test_the_limit_is_the_lowest_score_that_keeps_the_rate_four_times_in_five(count, rate):
    def keeps(above):  # of uniform scores, more than `above` must lie in the top `rate`
        return binom.sf(above, count, rate) >= 0.8

    above = count - 1 - int(rarely_passed(torch.arange(count), rate))
    assert (keeps(above) or above == 0, keeps(above + 1)) == (True, False)
