import copy

import pytest
import torch
from torch.nn.functional import normalize
from transformers import AutoModelForCausalLM

from hf_icv import LinearDecay, SteeredModelForCausalLM, SteeringConfig, SteeringVector
from tests.support.tiny import WIDTH, assert_close, assert_differs, make_model, make_vector

DIRECTIONS = torch.randn(2, WIDTH, generator=torch.Generator().manual_seed(0))


def removing(model, direction=DIRECTIONS[0], **settings):
    vector = SteeringVector(dict.fromkeys(range(model.config.num_hidden_layers), direction))
    return SteeredModelForCausalLM(model, SteeringConfig(rule="remove", **settings), vector)


def along(model, prompt, direction):
    """The largest cosine in the residual stream. The last of the hidden states is after a norm."""
    states = torch.stack(model(**prompt, output_hidden_states=True).hidden_states[:-1]).float()
    return (normalize(states, dim=-1) @ normalize(direction, dim=0)).abs().max().item()


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "gpt_neox", "granite"])
def test_nothing_is_left_along_the_direction_after_a_reload(family, prompt, tmp_path):
    model = make_model(family)
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.02)
    assert along(model, prompt, DIRECTIONS[0]) > 0.1
    merged = removing(model).merge_and_unload()
    merged.save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert along(reloaded, prompt, DIRECTIONS[0]) < 1e-5
    assert_close(reloaded(**prompt).logits, merged(**prompt).logits)


@pytest.mark.parametrize("tied", [False, True])
def test_it_equals_projecting_whatever_is_written_and_the_head_stays(prompt, tied, tmp_path):
    model, unit = make_model(tie_word_embeddings=tied), normalize(DIRECTIONS[0], dim=0)
    hooked = copy.deepcopy(model)
    for name, module in hooked.named_modules():
        if name.endswith(("embed_tokens", "o_proj", "down_proj")):
            module.register_forward_hook(lambda _, __, out: out - (out @ unit)[..., None] * unit)
    assert_differs(model(**prompt).logits, hooked(**prompt).logits)
    removing(model).merge_and_unload().save_pretrained(tmp_path)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(**prompt).logits, hooked(**prompt).logits)


def test_two_directions_both_go_in_half_precision(prompt):
    steered = removing(make_model().bfloat16())
    steered.add_adapter(
        "other", SteeringConfig(rule="remove"), removing(make_model(), DIRECTIONS[1]).steering_vector["default"]
    )
    merged = steered.merge_and_unload(adapter_names=["default", "other"])
    assert max(along(merged, prompt, direction) for direction in DIRECTIONS) < 0.01


@pytest.mark.parametrize(
    ("family", "wrap", "message"),
    [
        ("gemma2", removing, "a norm or a mixture"),
        ("mixtral", removing, "a norm or a mixture"),
        ("llama", lambda model: removing(model, strength=0.5), "wholly"),
        ("llama", lambda model: removing(model, decay=LinearDecay(3)), "no decay"),
        ("llama", lambda model: removing(model, layers=[1, 2]), "at every block"),
        (
            "llama",
            lambda model: SteeredModelForCausalLM(model, SteeringConfig(rule="remove"), make_vector()),
            "one dir",
        ),
    ],
)
def test_a_refusal_changes_nothing(family, wrap, message):
    before = copy.deepcopy((model := make_model(family)).state_dict())
    with pytest.raises(ValueError, match=message):
        wrap(model).merge_and_unload()
    assert_close(model.state_dict(), before, 0)
