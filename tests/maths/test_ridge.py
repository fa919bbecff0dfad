import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, cross_val_predict

from hf_icv.maths.solvers import constant_reader, discriminant, fit_ridge
from tests.support.oracles import cosine
from tests.support.tiny import assert_close


@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
def test_ridge_and_its_left_out_predictions_match_scikit_learn(shape):
    generator = np.random.default_rng(0)
    x, y = generator.normal(size=shape), generator.normal(size=shape[0])
    x, y = x - x.mean(0), y - y.mean()
    weights, unseen = fit_ridge(torch.tensor(x), torch.tensor(y), 3.0)
    assert_close(weights, torch.tensor(Ridge(3.0).fit(x, y).coef_), 1e-9)
    assert_close(unseen, torch.tensor(cross_val_predict(Ridge(3.0), x, y, cv=LeaveOneOut())), 1e-9)

    covariance, gap = np.cov(x.T), generator.normal(size=shape[1])
    expected = np.linalg.solve(covariance + 2 * covariance.diagonal().mean() * np.eye(shape[1]), gap)
    assert cosine(discriminant(torch.tensor(gap), torch.tensor(x), 2), torch.tensor(expected)) > 1 - 1e-9


@pytest.mark.parametrize("count", [6, 40])
def test_the_reader_is_the_ridge_solution(count):
    rows = torch.randn(count, 12, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 1
    penalty = 0.5 * count * rows.abs().mean(dim=0).square().diag()
    assert_close(constant_reader(rows, 0.5), torch.linalg.solve(rows.T @ rows + penalty, rows.sum(dim=0)), 1e-10)
