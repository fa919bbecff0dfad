"""The LoRA, as PEFT alone loads it."""

import json
from functools import partial

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from hf_icv import SteeredModelForCausalLM, SteeringConfig, StepDecay, export_adapter
from hf_icv.cli.app import main
from tests.support.tiny import assert_close, make_model, make_tokenizer, make_vector, steer

PROMPTS = [f"Text {number}:" for number in range(48)]


def with_a_steady_neuron(model):
    """A random model has no input of its last maps that is nearly constant, where a trained one has many."""
    for name, bias in model.named_parameters():
        if name.endswith(("gate_proj.bias", "up_proj.bias", "c_fc.bias")):
            bias.data[0] = 5
            model.get_parameter(name.replace("bias", "weight")).data.select(int("c_fc" in name), 0).mul_(0.05)
    return model


def kl(first, second, ids):
    p, q = (model(ids).logits.log_softmax(dim=-1) for model in (first, second))
    return float((p.exp() * (p - q)).sum(dim=-1).mean())


@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "changes", "targets"), [("llama", {"mlp_bias": True}, ["down_proj"]), ("gpt2", {}, ["mlp.c_proj"])]
)
def test_peft_alone_comes_close_to_the_adapter(tmp_path, tokenizer, kind, changes, targets):
    def base():
        return with_a_steady_neuron(make_model(kind, **changes))

    steered = SteeredModelForCausalLM(
        base(), SteeringConfig(2, rule="add", description="<b>Odd</b>"), make_vector(layers=[0, 2])
    )
    fidelity = export_adapter(steered, tmp_path / "lora", format="lora", tokenizer=tokenizer, prompts=PROMPTS)
    lora, ids = PeftModel.from_pretrained(base(), tmp_path / "lora"), torch.arange(10, 90).view(2, 40)
    assert kl(steered, lora, ids) < 0.02 * kl(steered, base(), ids)
    assert 0 < fidelity.share < 0.02
    assert_close(steered.get_base_model()(ids).logits, base()(ids).logits, 0)

    config = json.loads((tmp_path / "lora/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], config["target_modules"], config["bias"]) == (1, 1, targets, "none")
    assert len(load_file(tmp_path / "lora/adapter_model.safetensors")) == 2 * 3  # the block that is not steered too
    card = (tmp_path / "lora/README.md").read_text()
    assert all(part in card for part in ("library_name: peft", str(fidelity), "&lt;b&gt;Odd"))


@torch.no_grad()
def test_a_lora_for_each_strength(tmp_path, tokenizer):
    def base():
        return with_a_steady_neuron(make_model(mlp_bias=True))

    steered, ids = steer(base(), rule="add"), torch.arange(10, 90).view(2, 40)
    found = export_adapter(
        steered, tmp_path / "dial", format="lora", tokenizer=tokenizer, prompts=PROMPTS, strengths=[-1, 0.5]
    )
    assert list(found) == [-1, 0.5]
    for strength in found:
        wanted = partial(steered, steering_strength=strength)
        lora = PeftModel.from_pretrained(base(), tmp_path / f"dial/strength_{strength:g}")
        assert kl(wanted, lora, ids) < 0.02 * kl(wanted, base(), ids)


def test_the_command_exports_a_saved_adapter_and_warns_of_a_poor_one(tmp_path, saved_model, capsys):
    steer(saved_model, rule="add").save_pretrained(tmp_path / "a")
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS[:8]))
    command = f"export {tmp_path}/a --format lora --out {tmp_path}/lora --prompts {tmp_path}/prompts.txt"
    with pytest.raises(SystemExit) as stopped:
        main([*command.split(), "--strengths=-1", "--json"])
    output = capsys.readouterr()
    assert stopped.value.code == 0, output.err
    found = json.loads(output.out)
    (lora,) = found["loras"]
    assert ("poor stand-in" in output.err) == (lora["kl"] > 0.1 * lora["base_kl"]) is True
    assert found["vllm"].endswith(f"--lora-modules lora@-1={tmp_path}/lora/strength_-1")


@pytest.mark.parametrize(
    ("kind", "settings", "options", "cause"),
    [
        ("gemma2", {}, {}, "a norm, a scale or a mixture of experts"),
        ("mixtral", {}, {}, "a norm, a scale or a mixture of experts"),
        ("llama", {"decay": StepDecay(2)}, {}, "can only add a constant vector"),
        ("llama", {}, {"prompts": ["Hi"] * 20}, "at least 8 different prompts"),
        ("llama", {}, {"strengths": [1, 0]}, "other than 0"),
    ],
)
def test_what_no_lora_can_stand_in_for_is_refused(tmp_path, kind, settings, options, cause):
    steered = steer(make_model(kind, head_dim=8), rule="add", **settings)
    with pytest.raises(ValueError, match=cause):
        export_adapter(steered, tmp_path / "lora", format="lora", tokenizer=make_tokenizer(), **options)
    assert list(tmp_path.iterdir()) == []
