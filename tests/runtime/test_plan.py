import torch

from hf_icv import ExponentialDecay
from hf_icv.runtime.frame import Frame
from hf_icv.runtime.plan import Edit, Plan
from hf_icv.runtime.settings import Settings
from tests.support.oracles import apply_rule
from tests.support.tiny import assert_close


def test_lambda_follows_each_tokens_request_and_offset_in_a_packed_row():
    frame = Frame(requests=torch.tensor([[1, 1, 1, 0, 0]]), offsets=torch.tensor([[-1, 0, 1, 2, 3]]))
    edit = Edit(Settings(2, tokens="generated", decay=ExponentialDecay(0.5)), None, [], torch.tensor([1.0, -3.0]))
    assert edit.lambdas(frame).flatten().tolist() == [0, -6, -3, 0.5, 0.25]


def test_beams_belong_to_their_prompts():
    assert Frame.of_rows(6, 2, torch.zeros(1, 1)).requests.flatten().tolist() == [0, 0, 0, 1, 1, 1]


def test_at_one_site_each_edit_has_its_own_rule_and_those_that_share_one_add_up():
    h, *directions = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    rules = [Settings(rule=rule) for rule in ("add", "norm", "norm")]
    plan = Plan(
        [
            Edit(each, each.rule_class([0], directions=v[None]), [0], torch.ones(1))
            for each, v in zip(rules, directions, strict=True)
        ]
    )
    added, *normed = ((1, v.numpy()) for v in directions)
    expected = apply_rule("norm", apply_rule("add", h.numpy(), [added]), normed)
    lambdas = plan.lambdas(Frame.of_one_request(torch.zeros(1, 1, dtype=torch.long)))
    assert_close(plan.apply(("block", 0), h[None, None], lambdas)[0, 0], torch.tensor(expected))
