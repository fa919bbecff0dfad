"""What is saved names the base as it really is."""

import json
import time
import warnings
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from hf_icv import SteeredModel, SteeredModelForCausalLM, SteeringConfig
from tests.support.hub import Refusal, Repo
from tests.support.tiny import make_model, make_vector, steer

IDS = torch.tensor([[9, 10, 11]])
PEFT_CONFIGS = {
    "lora": lambda: peft.LoraConfig(init_lora_weights=False),
    "ia3": lambda: peft.IA3Config(init_ia3_weights=False),
    "lokr": lambda: peft.LoKrConfig(target_modules=["q_proj"], init_weights=False),
}


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.layers[1].mlp.up_proj.weight.data.mul_(1.0001),
        lambda model: model.lm_head.weight.data.add_(1e-4),
        lambda model: model.resize_token_embeddings(110, mean_resizing=False),
    ],
)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_base_that_changed_before_or_after_wrapping_is_refused(saved_model, tmp_path, change, when):
    steered = steer(saved_model)
    change(saved_model)
    with pytest.raises(ValueError, match=r"The base is not the model in.*nothing was saved"):
        (steered if when == "after" else steer(saved_model)).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_its_adapter_belongs_to_the_changed_base_and_a_cast_is_no_change(saved_model, base_folder, tmp_path):
    steered = steer(saved_model)
    with warnings.catch_warnings(action="error"):
        steered.bfloat16().save_pretrained(tmp_path / "adapter")
        saved_model.load_state_dict(make_model(seed=1).state_dict())
        saved_model.save_pretrained(tmp_path / "tuned")
        steered.steering_config["default"].base_model_name_or_path = tmp_path / "tuned"
        steered.save_pretrained(tmp_path / "adapter")
        SteeredModelForCausalLM.from_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="weights are unrelated"):
        SteeredModelForCausalLM.from_pretrained(tmp_path / "adapter", base_model_name_or_path=base_folder)


@pytest.mark.parametrize("kind", PEFT_CONFIGS)
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.heavy
def test_no_peft_adapter_on_the_base_is_dropped(saved_model, tmp_path, kind, when):
    steered = steer(saved_model)
    tuned = peft.get_peft_model(saved_model, PEFT_CONFIGS[kind]()).eval()
    steered = steer(tuned) if when == "before" else steered
    with pytest.raises(ValueError, match=r"would be lost.*lora_name_or_path"):
        steered.save_pretrained(tmp_path / "adapter")

    tuned.save_pretrained(tmp_path / "peft")
    steered.steering_config["default"].lora_name_or_path = tmp_path / "peft"
    steered.save_pretrained(tmp_path / "adapter")
    assert torch.equal(SteeredModelForCausalLM.from_pretrained(tmp_path / "adapter")(IDS).logits, steered(IDS).logits)
    next(weight for weight in tuned.parameters() if weight.requires_grad).data.add_(1)
    with pytest.raises(ValueError, match="whose weights are not those in"):
        steered.save_pretrained(tmp_path / "adapter")


def test_a_head_that_the_base_was_not_saved_with_is_not_lost_in_silence(base_folder, tmp_path):
    classifier = AutoModelForSequenceClassification.from_pretrained(base_folder)
    with pytest.raises(ValueError, match=r"its score\.weight is new"):
        SteeredModel(classifier, SteeringConfig(), make_vector()).save_pretrained(tmp_path)


def test_a_base_of_another_type_cannot_be_named(saved_model, tmp_path):
    make_model("qwen2").save_pretrained(tmp_path / "other")
    with pytest.raises(ValueError, match="is a qwen2, and this was made on a llama"):
        steer(saved_model, base_model_name_or_path=str(tmp_path / "other")).save_pretrained(tmp_path / "adapter")


def test_an_adapter_that_names_no_base_is_saved_whatever_has_become_of_it(saved_model, tmp_path):
    steered = steer(saved_model)
    saved_model.lm_head.weight.data.add_(0.01)
    steered.steering_config["default"].base_model_name_or_path = None
    steered.save_pretrained(tmp_path)
    assert torch.equal(SteeredModelForCausalLM.from_pretrained(saved_model, tmp_path)(IDS).logits, steered(IDS).logits)
    with pytest.raises(ValueError, match=r"from_pretrained\(model, id\)"):
        SteeredModelForCausalLM.from_pretrained(tmp_path)


def record_and_override_revisions(old, new):
    def recorded(model):
        return steer(model).steering_config["default"].base_revision

    first = AutoModelForCausalLM.from_pretrained("tiny/base", revision=old)
    second = AutoModelForCausalLM.from_pretrained("tiny/base", cache_dir="elsewhere")
    assert (recorded(first), recorded(second)) == (old, None)
    assert recorded(AutoModelForCausalLM.from_pretrained("tiny/base")) == new

    steer(first).save_pretrained("adapter")
    for load in (SteeredModelForCausalLM.from_pretrained, AutoModelForCausalLM.from_pretrained):
        assert torch.equal(load("adapter")(IDS).logits, steer(first)(IDS).logits)
        for latest in ("main", None):
            with pytest.raises(ValueError, match="weights are unrelated"):
                load("adapter", base_revision=latest)
            meant = load("adapter", base_revision=latest, allow_other_model=True)
            assert torch.equal(meant(IDS).logits, steer(second)(IDS).logits)


def push_what_nobody_could_load(base_folder):
    steered = steer(AutoModelForCausalLM.from_pretrained(base_folder))
    causes = {
        "tiny/bsae": "not found",
        "tiny/empty": "not a model",
        "tiny/bare": "no weights",
        "tiny/deep": "depth 5",
        "tiny/wide": "width 64",
    }
    for base, cause in causes.items():
        with pytest.raises(ValueError, match=f"Nobody could load.*{cause}"):
            steered.push_to_hub("me/refused", base_model=base)
    with pytest.raises(ValueError, match="exists and is public"):
        steered.push_to_hub("me/public", base_model="tiny/base", private=True)
    steered.push_to_hub("me/edited", base_model="tiny/base")


def check_revisions_and_pushes(old, new, base_folder):
    record_and_override_revisions(old, new)
    push_what_nobody_could_load(base_folder)


@pytest.mark.slow
def test_revisions_are_true_and_a_push_is_checked_and_keeps_an_edit_made_meanwhile(hub, base_folder, tmp_path):
    make_model(seed=1).save_pretrained(tmp_path / "new")
    old, new = hub.repos["tiny/base"].refs["main"], hub.host("tiny/base", tmp_path / "new")
    hub.repos |= {
        name: Repo() for name in ("tiny/empty", "tiny/bare", "tiny/deep", "tiny/wide", "me/public", "me/edited")
    }
    hub.repos["tiny/bare"].commit({"config.json": b'{"model_type": "llama"}'})
    hub.repos["tiny/deep"].commit({"config.json": b'{"model_type": "gpt2", "n_layer": 5}'})
    hub.repos["tiny/wide"].commit({"config.json": b'{"model_type": "llama", "hidden_size": 64}'})

    def edit_just_before_the_commit(method, path):
        if "me/edited/commit" in path and not hub.repos["me/edited"].files():
            hub.repos["me/edited"].commit({"README.md": b"Written meanwhile."})

    hub.meddle = edit_just_before_the_commit
    hub.run(check_revisions_and_pushes, old, new, str(base_folder), home=tmp_path / "home")
    assert ("me/refused" in hub.repos, hub.repos["me/public"].files()) == (False, {})
    assert b"Written meanwhile." in hub.repos["me/edited"].files()["README.md"]
    assert "config.json" in hub.repos["me/edited"].files()


def load_while_the_hub_fails(control):
    time.sleep = lambda seconds: None  # transformers waits 23 s for each file that an adapter does not have

    def logits():
        pipe = pipeline("text-generation", model="me/x")
        assert AutoTokenizer.from_pretrained("me/x")("a") == pipe.tokenizer("a")
        assert torch.equal(pipe.model(IDS).logits, SteeredModelForCausalLM.from_pretrained("me/x")(IDS).logits)
        return pipe.model(IDS).logits

    tuned = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("tiny/base"), "tiny/lora")
    steer(tuned, lora_name_or_path="tiny/lora").push_to_hub("me/x")
    Path(control).write_text(json.dumps([429, "me/x", 2]))  # with nothing cached, it waits and tries again
    expected = SteeredModelForCausalLM.from_pretrained("me/x")(IDS).logits
    assert torch.equal(logits(), expected)
    for status, part in ((429, ""), (503, ""), (401, "tiny/")):
        Path(control).write_text(json.dumps([status, part, 10**6]))
        assert torch.equal(logits(), expected)


@pytest.mark.slow
def test_the_cache_stands_in_for_a_hub_that_is_busy_down_or_gated(hub, saved_model, tmp_path):
    peft.get_peft_model(saved_model, PEFT_CONFIGS["lora"]()).save_pretrained(tmp_path / "lora")
    hub.host("tiny/lora", tmp_path / "lora")
    control, refused = tmp_path / "control.json", set()

    def fail(method, path):
        status, part, times = json.loads(control.read_text()) if control.exists() else (0, "", 0)
        if times and part in path:
            control.write_text(json.dumps([status, part, times - 1]))
            refused.add(status)
            raise Refusal(status, "GatedRepo" if status == 401 else None)

    hub.meddle = fail
    hub.run(load_while_the_hub_fails, str(control), home=tmp_path / "home")
    assert refused == {429, 503, 401}
