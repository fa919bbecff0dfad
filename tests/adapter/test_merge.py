import copy
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from hf_icv import SteeringConfig, StepDecay
from tests.support.tiny import assert_close, assert_differs, make_model, make_vector, steer

RELOAD = """
import sys, torch
from pathlib import Path
from transformers import AutoModelForCausalLM
for folder in Path(sys.argv[1]).iterdir():
    ids, expected = torch.load(folder / "expected.pt")
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder)(ids).logits, expected, atol=1e-4, rtol=0)
    print(folder.name)
assert "hf_icv" not in sys.modules
"""


@pytest.mark.heavy
def test_the_merged_model_loads_in_stock_transformers_with_equal_logits(prompt, tmp_path):
    model_types = ["gpt2", "gpt_neox", "llama", "opt", "phi"]
    for model_type in model_types:
        model = make_model(model_type)
        steered, plain = steer(model, rule="add", strength=0.5, scale=-0.6, layers=[0, -1]), model(**prompt).logits
        steered.add_adapter("other", SteeringConfig(0.2, rule="add"), make_vector(1))
        steered.set_adapter(["default", "other"])
        expected = steered(**prompt).logits.detach()
        assert_differs(expected, plain)
        assert steered.merge_and_unload() is model
        assert not any(module._forward_hooks for module in model.modules())
        model.save_pretrained(tmp_path / model_type)
        torch.save((prompt.input_ids, expected), tmp_path / model_type / "expected.pt")
    done = subprocess.run([sys.executable, "-c", RELOAD, tmp_path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.split()) == model_types


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (make_model, {"rule": "norm"}, "rule='norm'"),
        (make_model, {"decay": StepDecay(2)}, "--decay none"),
        (lambda: make_model("qwen2"), {}, "no MLP output bias that a saved config can bring back"),
        (lambda: make_model("gemma2"), {}, "a norm"),
        (lambda: make_model("granite", residual_multiplier=0.8).bfloat16(), {"strength": 0.01}, "a scale"),
        (lambda: get_peft_model(make_model(), LoraConfig(task_type="CAUSAL_LM")), {}, "LoRA"),
    ],
)
def test_what_would_not_be_exact_is_refused_and_changes_nothing(prompt, make, settings, message):
    steered = steer(make(), **{"rule": "add"} | settings)
    state, config, logits = copy.deepcopy(steered.state_dict()), steered.config.to_dict(), steered(**prompt).logits
    with pytest.raises(ValueError, match=message):
        steered.merge_and_unload()
    assert_close(steered.state_dict(), state, 0)
    assert steered.config.to_dict() == config
    assert torch.equal(steered(**prompt).logits, logits)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_an_adapter_is_refused_on_the_model_that_it_was_merged_into(model_type, tmp_path):
    steered = steer(make_model(model_type), rule="add", layers=[1])
    steered.save_pretrained(tmp_path / "adapter")
    steered.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    with pytest.raises(ValueError, match="would act twice"):
        steered.from_pretrained(merged, tmp_path / "adapter")
    assert steer(merged, seed=1).active_adapters == ["default"]
