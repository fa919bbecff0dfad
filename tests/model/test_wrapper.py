import copy
import gc

import pytest
import torch
from transformers import GenerationConfig

from hf_icv import ExponentialDecay, SteeringConfig
from tests.support.oracles import steered_logits
from tests.support.tiny import assert_close, assert_differs, make_model, make_vector, steer


def traces(model):
    """Everything that steering attaches to a model."""
    return [
        name
        for name, module in model.named_modules()
        if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    ]


@pytest.mark.parametrize("rule", ["norm", "add", "mlp"])
def test_active_adapters_add_their_shifts_in_any_order(model, prompt, rule):
    first, second = make_vector(0).directions, make_vector(1).directions

    def terms_at(block, position):
        faded = -0.4 * 0.5 ** max(0, position - 8) if block == 1 else 0
        return [(0.7, first[block].numpy()), (faded, second[block].numpy())]

    expected = steered_logits(model, prompt.input_ids[0], rule, terms_at)
    steered = steer(model, strength=0.7, rule=rule)
    steered.add_adapter("b", SteeringConfig(-0.4, rule=rule, layers=[1], decay=ExponentialDecay(0.5)), make_vector(1))
    steered.set_adapter(["default", "b"])
    logits = steered(**prompt, prompt_length=9).logits
    assert_close(logits[0], expected)
    steered.set_adapter(["b", "default"])
    assert torch.equal(steered(**prompt, prompt_length=9).logits, logits)


def test_the_verbs_mean_what_they_mean_in_peft(model, prompt):
    base, first, second = (runner(**prompt).logits for runner in (model, steer(model), steer(model, 1)))
    steered = steer(model)
    steered.add_adapter("train", SteeringConfig(), make_vector(1))
    assert steered.active_adapters == ["default"]
    assert torch.equal(steered(**prompt).logits, first)

    steered.set_adapter("train")
    with steered.disable_adapter():
        with steered.disable_adapter():
            pass
        assert torch.equal(steered(**prompt).logits, base)
    assert torch.equal(steered(**prompt).logits, second)

    steered.delete_adapter("train")
    assert steered.active_adapters == list(steered.steering_config) == ["default"]
    assert steered.steering_vector["default"] == make_vector()
    assert steered.get_base_model() is model


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda s: s.add_weighted_adapter(["default", "adds"], [1, 1], "sum"), "share a rule"),
        (lambda s: s.add_weighted_adapter(["default", "adds"], [1], "sum"), "one weight for each"),
        (lambda s: s.delete_adapter(["adds", "nope"]), "no adapter 'nope'"),
        (lambda s: s.set_adapter("nope"), "no adapter 'nope'"),
        (lambda s: s.delete_adapter("nope"), "no adapter 'nope'"),
        (lambda s: s.add_adapter("adds", SteeringConfig(), make_vector()), "already"),
        (lambda s: s.add_adapter("../up", SteeringConfig(), make_vector()), "cannot name"),
        (lambda s: s.add_adapter("__base__", SteeringConfig(), make_vector()), "cannot name"),
        (lambda s: s.add_adapter("thin", SteeringConfig(), make_vector(width=2)), "width 2"),
    ],
)
def test_a_refused_verb_changes_nothing(model, act, message):
    steered = steer(model)
    steered.add_adapter("adds", SteeringConfig(rule="add"), make_vector())
    with pytest.raises(ValueError, match=message):
        act(steered)
    assert (steered.active_adapters, list(steered.steering_config)) == (["default"], ["default", "adds"])


def test_unloading_or_dropping_leaves_no_hook_and_spares_other_wrappers(model, prompt):
    kept, unloaded = steer(model), steer(model, 1)
    expected = kept(**prompt).logits
    assert unloaded.unload() is model
    with pytest.raises(RuntimeError, match="unloaded"):
        unloaded(**prompt)
    assert torch.equal(kept(**prompt).logits, expected)
    assert traces(model)
    del kept
    assert not traces(model)


def test_a_deep_copy_is_independent(model, prompt):
    steered = steer(model, decay=ExponentialDecay(0.5))
    expected, twin = steered(**prompt).logits, copy.deepcopy(steered)
    steered.steering_config["default"].strength = 0
    steered.unload().model.layers[0].mlp.down_proj.weight.data.zero_()

    assert torch.equal(twin(**prompt).logits, expected)
    twin_base = twin.get_base_model()
    assert torch.equal(twin_base(**prompt).logits, make_model()(**prompt).logits)
    del twin
    gc.collect()
    assert not traces(twin_base)


def test_casting_reaches_the_base_and_spares_the_vector(model, prompt):
    steered = steer(model).to(torch.bfloat16)
    assert steered.dtype == model.dtype == steered(**prompt).logits.dtype == torch.bfloat16
    assert steered.steering_vector["default"] == make_vector()
    assert all(buffer.is_meta for buffer in steered.to("meta").buffers())


def test_state_dict_holds_base_and_vectors_and_the_bases_own_is_unchanged(model, prompt):
    keys = list(model.state_dict())
    steered, other = steer(model), steer(make_model(seed=1), 1)
    assert_differs(other(**prompt).logits, steered(**prompt).logits)
    other.load_state_dict(steered.state_dict())
    assert torch.equal(other(**prompt).logits, steered(**prompt).logits)
    assert list(model.state_dict()) == keys


def test_assigning_generation_config_reaches_the_base(model, prompt):
    steered = steer(model)
    steered.generation_config = GenerationConfig(max_new_tokens=2)
    assert steered.generate(**prompt).shape == (1, 16)
    assert steered.config is model.config


def test_a_steered_model_is_not_wrapped_again(model):
    with pytest.raises(TypeError, match="add_adapter"):
        steer(steer(model))


@pytest.mark.parametrize(
    "act",
    [
        lambda steered, prompt: setattr(steered, "steering_strength", 0),
        lambda steered, prompt: setattr(steered.steering_config["default"], "strenght", 0),
        lambda steered, prompt: setattr(steered.steering_config["default"], "normalize", True),
        lambda steered, prompt: steered(**prompt, strength=0),
        lambda steered, prompt: steered(**prompt, steering_strenght=0),
        lambda steered, prompt: steered(**prompt, steering=0),
        lambda steered, prompt: steered(**prompt, scale=0),
        lambda steered, prompt: steered.generate(**prompt, steer_strength=0),
        lambda steered, prompt: steered.generate(**prompt, generation_config=GenerationConfig(steering_strength=0)),
    ],
)
def test_a_strength_in_the_wrong_place_is_not_ignored(model, prompt, act):
    with pytest.raises((AttributeError, TypeError, ValueError), match="strength"):
        act(steer(model), prompt)
