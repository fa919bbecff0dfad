"""What someone who knows PEFT, or transformers' own adapter methods, will try."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.tuners_utils import BaseTuner
from transformers.integrations import PeftAdapterMixin

from hf_icv import ExponentialDecay, SteeredModelForCausalLM, SteeringConfig
from tests.support import oracles
from tests.support.tiny import assert_close, assert_differs, generate, make_model, make_vector, steer


def with_two(model, first=(), second=()):
    steered = steer(model, **dict(first))
    steered.add_adapter("other", SteeringConfig(**dict(second)), make_vector(1))
    return steered


def test_a_mapping_gives_each_adapter_its_strength_in_each_row_and_leaves_the_others_out(model, tokenizer):
    steered = with_two(model, {"rule": "add"}, {"rule": "add", "scale": 2})
    steered.add_adapter("idle", SteeringConfig(), make_vector(2))
    steered.set_adapter("idle")
    inputs, strengths = tokenizer(["abc", "xyz"], return_tensors="pt"), {"default": [1.0, -0.5], "other": 0.25}
    logits = steered(**inputs, steering_strength=strengths).logits
    for row, first in enumerate(strengths["default"]):

        def terms(block, _, first=first):
            return [(first, make_vector(0).directions[block].numpy()), (0.5, make_vector(1).directions[block].numpy())]

        assert_close(logits[row], oracles.steered_logits(model, inputs.input_ids[row], "add", terms))
    assert_close(generate(steered, inputs, 1, steering_strength=strengths)[1][:, 0], logits[:, -1])
    assert torch.equal(steered(**inputs, steering_strength={}).logits, model(**inputs).logits)
    assert steered.active_adapters == ["idle"]
    with pytest.raises(ValueError, match="no adapter 'nope'"):
        steered(**inputs, steering_strength={"nope": 1})
    with pytest.raises(ValueError, match="leave adapter_names out"):
        steered(**inputs, steering_strength=strengths, adapter_names=["other"] * 2)


def test_add_acts_before_norm_whichever_was_activated_first(model, prompt):
    steered = with_two(model, {"rule": "norm"}, {"rule": "add"})
    steered.set_adapter(["default", "other"])
    plain = make_model()
    for layer, block in enumerate(plain.model.layers):

        def hook(module, args, h, layer=layer):
            h = h + make_vector(1).directions[layer]
            turned = h + make_vector(0).directions[layer]
            return turned * h.norm(dim=-1, keepdim=True) / turned.norm(dim=-1, keepdim=True)

        block.register_forward_hook(hook)
    assert_close(steered(**prompt).logits, plain(**prompt).logits)


@pytest.mark.parametrize("rule", ["add", "norm"])
def test_a_weighted_adapter_does_what_its_parts_do_together_and_saves(saved_model, prompt, rule, tmp_path):
    shared = {"rule": rule, "decay": ExponentialDecay(0.5)}
    steered = with_two(
        saved_model, shared | {"scale": 3, "layers": [0, 1]}, shared | {"strength": -2, "layers": [-2, -1]}
    )
    steered.add_weighted_adapter(["default", "other"], [0.5, 0.25], "both")
    steered.save_pretrained(tmp_path)
    together = generate(steered, prompt, steering_strength={"default": 0.5, "other": 0.25})[1]
    assert_close(generate(SteeredModelForCausalLM.from_pretrained(tmp_path / "both"), prompt)[1], together)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({}, {"decay": ExponentialDecay(0.5)}, "their decay"),
        ({"rule": "mlp"}, {"rule": "mlp"}, "ignores a vector's length"),
    ],
)
def test_a_sum_that_would_not_be_exact_is_refused(model, first, second, message):
    with pytest.raises(ValueError, match=f"{message}.*steering_strength"):
        with_two(model, first, second).add_weighted_adapter(["default", "other"], [1, 1], "both")


def test_transformers_own_verbs_mean_the_steering_adapters(model, prompt):
    steered = with_two(model)
    steered.disable_adapters()
    with steered.disable_adapter():
        pass
    assert torch.equal(steered(**prompt).logits, model(**prompt).logits)
    assert not steered.has_active_enabled_adapter
    steered.enable_adapters()
    assert_differs(steered(**prompt).logits, model(**prompt).logits)
    assert (steered.active_adapters(), steered.active_adapter) == (["default"], "default")
    assert torch.equal(steered.get_adapter_state_dict("other")["directions.2"], make_vector(1).directions[2])
    steered.delete_adapter(["default", "other"])
    assert steered.active_adapters == []


def public_names(kind):
    return {name for name in vars(kind) if not name.startswith("_") and not hasattr(torch.nn.Module, name)}


@pytest.mark.parametrize("trainable", [False, True])
def test_every_public_name_of_peft_is_ours_or_says_what_to_use(model, trainable):
    steered = steer(model)
    steered.set_requires_grad("default", trainable)
    tuner_verbs = {name for name in public_names(BaseTuner) if name.endswith(("_adapter", "_layers", "unload"))}
    for name in (public_names(PeftModel) | public_names(PeftAdapterMixin) | tuner_verbs) - set(
        dir(SteeredModelForCausalLM)
    ):
        with pytest.raises((AttributeError, NotImplementedError), match=f"A steered model has no {name}. \\w"):
            getattr(steered, name)()


def test_a_lora_base_keeps_its_own_verbs(model):
    assert steer(get_peft_model(model, LoraConfig(r=2))).peft_config["default"].r == 2


def test_the_parameters_are_counted_as_in_peft(model, capsys):
    steered, base = with_two(model), model.num_parameters()
    assert steered.get_nb_trainable_parameters() == (base, base + 192)
    steered.set_requires_grad("other")
    steered.print_trainable_parameters()
    assert capsys.readouterr().out.startswith(f"trainable params: 96 || all params: {base + 192:,} || trainable%: 0.")
