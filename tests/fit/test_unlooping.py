import pytest
import torch

from hf_icv import SteeredModelForCausalLM, SteeringConfig
from hf_icv.fit import unlooping
from hf_icv.fit.prompts import NEUTRAL_PROMPTS
from hf_icv.fit.unlooping import unloop
from hf_icv.interventions.shifts import Add
from hf_icv.passes.runner import Runner
from hf_icv.runtime.settings import Settings
from tests.support.tiny import PAIRS, make_model

PROMPTS = [(1, 10 + n, 30 + n) for n in range(8)]


@pytest.fixture
def model():
    return make_model(initializer_range=0.4)  # whose own greedy text is varied


def distinct_runs(model, edit, strength):
    """The mean number of them, in what transformers generates."""
    steered = SteeredModelForCausalLM(model, SteeringConfig(strength, rule="add"), edit)
    texts = steered.generate(torch.tensor(PROMPTS), max_new_tokens=64, do_sample=False)[:, 3:]
    return sum(len(text.unfold(0, 4, 1).unique(dim=0)) for text in texts) / len(texts)


def towards_a_token(model, size):
    return Add([2], directions=size * model.lm_head.weight[[50]].detach())


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.heavy
def test_a_vector_that_loops_at_either_end_is_trained_out_of_it(model, sign):
    before = towards_a_token(model, 45 * sign)
    after = unloop(Runner(model), PROMPTS, Settings(rule="add"), before, seed=0)
    assert distinct_runs(model, before, sign) < 10
    assert min(distinct_runs(model, after, strength) for strength in (1, -1)) > 50
    assert torch.cosine_similarity(after.tensors["directions"], before.tensors["directions"]) > 0.7


@pytest.mark.heavy
def test_steps_that_only_make_it_worse_are_not_kept(model, monkeypatch):
    monkeypatch.setattr(unlooping._Trainer, "train", lambda self, start, written: 2 * start)
    before = towards_a_token(model, 45)
    assert unloop(Runner(model), PROMPTS, Settings(rule="add"), before, seed=0) is before


def test_a_vector_that_does_not_loop_is_left_as_it_is(model):
    weak = towards_a_token(model, 1)
    assert unloop(Runner(model), PROMPTS, Settings(rule="add"), weak, seed=0) is weak


@pytest.mark.heavy
def test_a_target_kl_holds_after_the_vector_has_changed(model, tokenizer, monkeypatch):
    monkeypatch.setattr("hf_icv.fit.methods.preference.unloop", lambda *given: given[3].map(lambda rows: 3 * rows))
    steered = SteeredModelForCausalLM.from_demonstrations(model, tokenizer, PAIRS, target_kl=0.05)
    scale = steered.steering_config["default"].scale
    assert steered.calibrate(tokenizer, NEUTRAL_PROMPTS, target_kl=0.05).scale == pytest.approx(scale, rel=0.2)
