import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_icv.registry import RULES
from hf_icv.runtime.frame import Frame
from hf_icv.runtime.plan import Edit, Plan
from hf_icv.runtime.settings import Settings
from tests.support.oracles import apply_rule
from tests.support.tiny import assert_close

pytestmark = pytest.mark.parametrize("rule", [rule for rule in RULES if rule != "low-rank"])


def apply(rule, hidden, terms):
    """One block of a pass, with an adapter for each (λ, direction). A cap's ceiling is 0.5."""
    settings = Settings(rule=rule, ceilings={0: 0.5} if rule == "cap" else None)
    plan = Plan([Edit(settings, settings.rule_class([0], directions=v[None]), [0], weight) for weight, v in terms])
    lambdas = plan.lambdas(Frame.of_one_request(torch.zeros(1, 1, dtype=torch.long)))
    return plan.apply((settings.rule_class.part, 0), hidden[None], lambdas)[0]


@given(seed=st.integers(0, 1000), strengths=st.lists(st.floats(-3, 3, width=32), min_size=1, max_size=3))
def test_each_rule_matches_its_formula(rule, seed, strengths):
    torch.manual_seed(seed)
    hidden, directions = 3 * torch.randn(4, 16), torch.randn(len(strengths), 16)
    ceiling = [0.5] if rule == "cap" else []
    actual = apply(rule, hidden, [(torch.tensor([x]), v) for x, v in zip(strengths, directions, strict=True)])
    terms = [(x, v, *ceiling) for x, v in zip(strengths, directions.double().numpy(), strict=True)]
    for row, h in zip(actual, hidden.double().numpy(), strict=True):
        assert_close(row, torch.tensor(apply_rule(rule, h, terms)), 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_zero_strength_or_direction_returns_the_activation_exactly(rule, dtype):
    torch.manual_seed(0)
    hidden = (torch.randn(50, 64) * torch.logspace(-3, 4, 50)[:, None]).to(dtype)
    for terms in ([(torch.zeros(1), torch.randn(64))], [(torch.ones(1), torch.zeros(64))]):
        result = apply(rule, hidden, terms)
        assert result.dtype == dtype
        assert torch.equal(result, hidden)


@pytest.mark.parametrize("strength", [0.0, 1.0])
def test_zero_activations_and_shifts_that_cancel_stay_finite(rule, strength):
    direction = torch.tensor([3.0, 4.0])
    hidden = torch.stack([torch.zeros(2), -direction])
    assert apply(rule, hidden, [(torch.tensor([strength]), direction)]).isfinite().all()


def test_norms_do_not_overflow_in_float16(rule):
    hidden = torch.full((1, 64), 20_000.0, dtype=torch.float16)
    assert apply(rule, hidden, [(torch.ones(1), torch.ones(64))]).isfinite().all()
