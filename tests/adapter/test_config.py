import pytest
import torch

from hf_icv import SteeredModelForCausalLM, SteeringConfig
from tests.support.tiny import make_vector, steer


def test_an_edit_to_the_config_holds_from_the_next_call(model, prompt):
    steered = steer(model)
    config = steered.steering_config["default"]
    config.strength, config.rule, config.layers = 0.3, "mlp", [1]
    assert torch.equal(steered(**prompt).logits, steer(model, strength=0.3, rule="mlp", layers=[1])(**prompt).logits)


@pytest.mark.parametrize(
    ("settings", "vector", "message"),
    [
        ({"layers": [7]}, make_vector(), "Layer 7 is out of range"),
        ({}, make_vector(layers=[3]), "Layer 3 is out of range"),
        ({"layers": [1]}, make_vector(layers=[0]), r"steers layers \[1\], but the vector has only \[0\]"),
        ({}, make_vector(width=8), "width 8, but the model's hidden size is 32.*fit one on this model"),
        ({"strength": float("nan")}, make_vector(), "strength must be finite.*Use a number"),
        ({"scale": float("inf")}, make_vector(), "scale must be finite"),
        ({"rule": "sum"}, make_vector(), "rule must be one of"),
        ({"tokens": "new"}, make_vector(), "tokens must be one of"),
    ],
)
def test_a_bad_config_or_vector_is_named_and_leaves_no_hook(model, settings, vector, message):
    with pytest.raises(ValueError, match=message):
        SteeredModelForCausalLM(model, SteeringConfig(**settings), vector)
    assert not any(module._forward_hooks for module in model.modules())


def test_a_misspelt_setting_is_refused():
    with pytest.raises(TypeError, match="strenght"):
        SteeringConfig(strenght=2)


def test_naming_another_base_forgets_the_revision_of_the_old_one():
    config = SteeringConfig(base_model_name_or_path="tiny/base", base_revision="abc")
    config.base_model_name_or_path = "tiny/base"
    assert config.base_revision == "abc"
    config.base_model_name_or_path = "me/tuned"
    assert config.base_revision is None
