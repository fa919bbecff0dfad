import math

import numpy as np
import pytest
import torch

from hf_icv.maths.solvers import principal_shift, solve_increasing


@pytest.mark.parametrize("count", [5, 1500])  # the Gram form, and Lanczos
def test_the_principal_shift_matches_a_dense_svd(count):
    torch.manual_seed(0)
    rows = torch.randn(count, 20) + torch.randn(20)
    top = np.linalg.svd(rows.double().numpy(), full_matrices=False)[2][0]
    np.testing.assert_allclose(
        principal_shift(rows.chunk(4, dim=1)).flatten(), top * (rows.numpy() @ top).mean(), atol=1e-4
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x**2,
        lambda x: (x / 300) ** 5,
        lambda x: math.tanh(1e4 * x),
        lambda x: x if x < 0.6 else math.nan,
    ],
)
def test_the_search_reaches_its_target_in_few_evaluations(function):
    calls = []
    found = solve_increasing(lambda x: calls.append(x) or function(x), 0.5, start=1.0)
    assert function(found) == pytest.approx(0.5, rel=0.02)
    assert len(calls) <= 15


@pytest.mark.parametrize("function", [lambda x: 0.0, lambda x: 0.4 * math.tanh(x), lambda x: math.nan])
def test_a_target_out_of_reach_is_reported(function):
    assert solve_increasing(function, 0.5, start=1.0) is None
