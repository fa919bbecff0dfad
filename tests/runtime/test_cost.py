import pytest
import torch

from hf_icv import ExponentialDecay
from tests.support.operators import extra_operators
from tests.support.tiny import make_model, steer


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.heavy
def test_a_block_costs_one_operator_under_add_and_six_under_norm(dtype):
    checks = 3 * (dtype == torch.float16)  # for an overflow
    assert extra_operators(dtype, rule="add") == (1, checks)
    assert extra_operators(dtype, rule="norm", decay=ExponentialDecay(0.9))[0] == 6


@torch.no_grad()
@pytest.mark.parametrize("rule", ["add", "norm"])
def test_writing_over_a_blocks_output_changes_nothing_else(prompt, rule):
    model = make_model().to(torch.bfloat16)
    model.model.layers[1].forward = lambda hidden, **_: hidden  # its output is the block before's
    steered = steer(model, rule=rule)
    found = steered(**prompt, output_hidden_states=True).hidden_states
    with torch.enable_grad():  # under which nothing is written over
        expected = steered(**prompt, output_hidden_states=True).hidden_states
    assert all(map(torch.equal, found, expected))
