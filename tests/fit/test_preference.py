import copy
import math

import pytest
import torch

from hf_icv import SteeredModelForCausalLM, SteeringConfig, fit_icv
from hf_icv.fit.examples import LEAD_IN
from hf_icv.fit.training import repetition
from tests.support.oracles import cosine
from tests.support.tiny import PAIRS, make_tokenizer


def margin(model, tokenizer, vector, strength, context):
    """The mean of log p(target) − log p(source), from transformers' own loss."""
    steered = SteeredModelForCausalLM(model, SteeringConfig(strength, scale=1, rule="add"), vector)

    def log_p(text):
        ids = tokenizer([context + text], return_tensors="pt").input_ids
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - len(text), -100)
        return -steered(ids, labels=labels).loss.item() * len(text)

    return sum(log_p(target) - log_p(source) for source, target in PAIRS) / len(PAIRS)


@pytest.mark.parametrize(("prompt", "context"), [(None, f"{LEAD_IN} "), ("Well?", "<s><user>Well?</s> <assistant>")])
@pytest.mark.heavy
def test_the_vector_raises_the_preference_its_negative_lowers_it_and_the_mean_does_less(model, prompt, context):
    tokenizer, pairs = make_tokenizer(chat=True), [(prompt, *pair) for pair in PAIRS]
    refined = fit_icv(model, tokenizer, pairs, method="preference")
    lowered, plain, raised = (margin(model, tokenizer, refined, strength, context) for strength in (-1, 0, 1))
    mean = fit_icv(model, tokenizer, pairs, lead_in=LEAD_IN)
    assert lowered < plain - 1
    assert raised > max(margin(model, tokenizer, mean, strength, context) for strength in (0, 1 / 3, 1)) + 1


def test_only_the_vector_is_trained(model, tokenizer):
    model.train()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fit_icv(model, tokenizer, PAIRS, method="preference")
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.heavy
def test_it_is_repeatable_whatever_the_batch_size_and_grad_mode(model, tokenizer):
    first = fit_icv(model, tokenizer, PAIRS, method="preference")
    with torch.inference_mode():
        assert fit_icv(model, tokenizer, PAIRS, method="preference") == first
    small = fit_icv(model, tokenizer, PAIRS, method="preference", batch_size=1)
    assert all(cosine(small.directions[layer], row) > 0.999 for layer, row in first.directions.items())


@pytest.mark.heavy
def test_the_tokens_in_a_backward_pass_do_not_grow_with_the_pairs(model, tokenizer):
    sizes = []
    model.model.embed_tokens.register_forward_hook(
        lambda _, args, out: sizes.append(args[0].numel()) if torch.is_grad_enabled() else None
    )
    fit_icv(model, tokenizer, [(f"{n} is bad", f"{n} is good") for n in range(100, 400)], method="preference")
    assert 0 < max(sizes) <= 768
    assert len(sizes) < 100


def test_the_repetition_loss_counts_each_earlier_wrong_token_once():
    torch.manual_seed(0)
    p, tokens = torch.randn(5, 4).softmax(dim=1), [0, 1, 0, 2, 1]
    terms = [-math.log(1 - p[t, other]) for t, token in enumerate(tokens) for other in set(tokens[:t]) - {token}]
    assert repetition(p.log(), torch.tensor(tokens)) == pytest.approx(sum(terms) / 5)


def test_on_replies_it_starts_from_the_sources_and_makes_the_targets_likelier(model):
    tokenizer, pairs = make_tokenizer(chat=True), [("Well?", "aaa.", "zzz."), ("So?", "aa.", "zz.")]
    vector = fit_icv(model, tokenizer, pairs, method="preference")
    assert vector != fit_icv(
        model, tokenizer, [(prompt, "No", target) for prompt, _, target in pairs], method="preference"
    )

    steered = SteeredModelForCausalLM(model, SteeringConfig(scale=1, rule="add"), vector)
    ids = tokenizer(["<s><user>New?</s> <assistant>zzz."], return_tensors="pt").input_ids
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 4, -100)
    assert steered(ids, labels=labels).loss < model(ids, labels=labels).loss - 0.5
