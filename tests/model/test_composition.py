"""Steering on top of half precision, offloading, quantization and LoRA."""

import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig

from hf_icv import ExponentialDecay, SteeredModelForCausalLM, SteeringConfig, fit_icv
from tests.support.oracles import cosine
from tests.support.tiny import PAIRS, assert_close, assert_differs, generate, make_model, make_vector, steer

DECAY = ExponentialDecay(0.7)


def with_lora(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)).eval()


def low_precision(name):
    if name == "nf4":
        return {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    if name == "int8":
        from torchao.quantization import Int8WeightOnlyConfig

        return {"quantization_config": TorchAoConfig(Int8WeightOnlyConfig())}
    return {"dtype": name}


def load_in_low_precision(name, folder):
    """At a width of 64, the least that the AVX-512 kernel of bitsandbytes takes."""
    make_model(hidden_size=64, intermediate_size=64).save_pretrained(folder / "base")
    base = AutoModelForCausalLM.from_pretrained(folder / "base")
    SteeredModelForCausalLM(base, SteeringConfig(rule="add"), make_vector(width=64)).save_pretrained(folder / "adapter")
    return SteeredModelForCausalLM.from_pretrained(folder / "adapter", device_map="cpu", **low_precision(name))


@pytest.mark.heavy
def test_four_bit_layers_are_refined_through_only_if_they_pass_gradients(tokenizer, prompt, tmp_path):
    base = load_in_low_precision("nf4", tmp_path).get_base_model()
    generate(base, prompt)
    x = torch.randn(1, 2, 64, requires_grad=True)
    with warnings.catch_warnings(action="ignore"):
        base.model.layers[0].mlp.up_proj(x).sum().backward()
    if x.grad is None:  # which depends on the CPU
        with pytest.raises(ValueError, match="passes no gradient"):
            fit_icv(base, tokenizer, PAIRS, method="preference")
    else:
        assert_differs(*(fit_icv(base, tokenizer, PAIRS, method=way).directions[1] for way in ("preference", "mean")))


@pytest.mark.parametrize("name", ["bfloat16", "float16", "nf4", "int8"])
@pytest.mark.heavy
def test_low_precision_fits_and_steers_as_plain_hooks_do(tokenizer, prompt, name, tmp_path):
    steered = load_in_low_precision(name, tmp_path)
    base = steered.get_base_model()
    assert type(base.model.layers[0].mlp.up_proj.weight) is not torch.nn.Parameter or base.dtype != torch.float32

    source, target = (
        base(**tokenizer([text], return_tensors="pt"), output_hidden_states=True).hidden_states[2][0, -1].float()
        for text in PAIRS[0]
    )
    assert cosine(fit_icv(base, tokenizer, PAIRS[:1], read="last").directions[1], (target - source).detach()) > 0.999

    logits, unsteered = generate(steered, prompt)[1], generate(base, prompt)[1]
    for block, direction in zip(base.model.layers, make_vector(width=64).directions.values(), strict=True):
        block.register_forward_hook(lambda _, __, h, v=direction: (h.float() + v).to(h.dtype))
    assert_close(logits, generate(base, prompt)[1])
    assert_differs(logits, unsteered)


def test_an_offloaded_model_equals_one_in_memory(saved_model, base_folder, tokenizer, prompt, tmp_path):
    device_map = {
        "model.embed_tokens": "disk",
        "model.layers.0": "disk",
        "model.layers.1": "cpu",
        "model.layers.2": "disk",
    }
    device_map |= {"model.norm": "cpu", "model.rotary_emb": "cpu", "lm_head": "disk"}
    offloaded = AutoModelForCausalLM.from_pretrained(base_folder, device_map=device_map, offload_folder=tmp_path)
    assert offloaded.model.layers[0].mlp.up_proj.weight.is_meta
    assert_close(*(fit_icv(model, tokenizer, PAIRS).directions[2] for model in (offloaded, saved_model)))
    assert_close(*(generate(steer(model, decay=DECAY), prompt)[1] for model in (offloaded, saved_model)))
    assert_close(offloaded(**prompt).logits, saved_model(**prompt).logits)


def test_a_lora_base_steers_like_the_merged_model(tokenizer, prompt):
    lora, merged = with_lora(make_model()), with_lora(make_model()).merge_and_unload()
    assert_close(*(fit_icv(model, tokenizer, PAIRS).directions[2] for model in (lora, merged)))
    assert_close(*(generate(steer(model, decay=DECAY), prompt)[1] for model in (lora, merged)))
    assert_close(*(steer(model, decay=DECAY)(**prompt, prompt_length=5).logits for model in (lora, merged)))


def test_a_lora_base_reloads_with_its_lora(base_folder, saved_model, prompt, tmp_path):
    with_lora(AutoModelForCausalLM.from_pretrained(base_folder)).save_pretrained(tmp_path / "lora")
    lora = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base_folder), tmp_path / "lora")
    steered = steer(lora, lora_name_or_path=tmp_path / "lora")
    steered.save_pretrained(tmp_path / "steering")

    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path / "steering")
    assert torch.equal(reloaded(**prompt).logits, steered(**prompt).logits)
    without = SteeredModelForCausalLM.from_pretrained(saved_model, tmp_path / "steering")
    assert_differs(without(**prompt).logits, steered(**prompt).logits)


def test_an_unnamed_lora_is_never_dropped_silently(saved_model, prompt, tmp_path):
    lora = with_lora(saved_model)
    steered = steer(lora)
    with pytest.raises(ValueError, match="lora_name_or_path"):
        steered.save_pretrained(tmp_path)
    steered.steering_config["default"].base_model_name_or_path = None
    steered.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"from_pretrained\(model, id\)"):
        SteeredModelForCausalLM.from_pretrained(tmp_path)
    attached = SteeredModelForCausalLM.from_pretrained(lora, tmp_path)
    assert torch.equal(attached(**prompt).logits, steer(lora)(**prompt).logits)


def test_prompt_tuning_is_refused(model):
    with pytest.raises(ValueError, match="virtual tokens"):
        steer(get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)))
