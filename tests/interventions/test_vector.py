import copy

import numpy as np
import pytest
import torch

from hf_icv import SteeringVector


def vector(**directions):
    return SteeringVector({int(name[1:]): torch.tensor(values) for name, values in directions.items()})


def test_arithmetic_treats_a_missing_block_as_zero():
    first, second = vector(b0=[1, 2], b1=[3, 4]), vector(b1=[1, 1], b5=[0, 2])
    assert first + second == vector(b0=[1, 2], b1=[4, 5], b5=[0, 2])
    assert first - second == vector(b0=[1, 2], b1=[2, 3], b5=[0, -2])
    assert -second == vector(b1=[-1, -1], b5=[0, -2])
    assert 2 * second == second * 2 == np.float32(2) * second == vector(b1=[2, 2], b5=[0, 4])
    assert first != second


def test_nothing_changes_a_vector():
    source = torch.ones(2, dtype=torch.float64)
    original = SteeringVector({0: source})
    source += 1
    original.directions[0].zero_()
    with pytest.raises(TypeError):
        original.directions[1] = source
    with pytest.raises(AttributeError):
        original.directions = {}
    assert copy.deepcopy(original) == vector(b0=[1, 1])
    assert original.directions[0].dtype == torch.float32


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SteeringVector({}), "empty"),
        (lambda: SteeringVector({-1: torch.ones(2)}), "zero-based"),
        (lambda: vector(b0=[[1.0]]), "shape"),
        (lambda: vector(b3=[float("nan")]), "block 3 holds NaN"),
        (lambda: vector(b0=[1], b1=[1, 2]), "widths"),
        (lambda: vector(b0=[1]) + vector(b0=[1, 2]), "width 1 and 2"),
        (lambda: vector(b0=[1]) * float("inf"), "finite"),
    ],
)
def test_bad_vectors_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
