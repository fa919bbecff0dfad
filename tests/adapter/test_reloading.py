"""A save is refused if what it names would load as another model, and only then."""

import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_icv import SteeredModel, SteeredModelForCausalLM, SteeringConfig
from tests.support.kinds import make_bert, saved
from tests.support.tiny import make_model, make_tokenizer, make_vector, steer

IDS = torch.tensor([[9, 10, 11]])


def test_a_base_with_another_adapter_merged_in_is_refused_until_it_is_saved(saved_model, tmp_path):
    steered = steer(steer(saved_model, rule="add").merge_and_unload(), seed=1)
    with pytest.raises(ValueError, match="merged_steering_vectors is new"):
        steered.save_pretrained(tmp_path / "adapter")
    saved_model.save_pretrained(tmp_path / "merged")
    steered.steering_config["default"].base_model_name_or_path = tmp_path / "merged"
    steered.save_pretrained(tmp_path / "adapter")
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")(IDS).logits, steered(IDS).logits)


def test_changed_experts_are_seen_though_they_are_stored_in_another_form(tmp_path):
    steered = steer(saved(tmp_path / "base", make_model("mixtral", num_local_experts=2), make_tokenizer())[0])
    steered.save_pretrained(tmp_path / "adapter")
    next(weight for name, weight in steered.named_parameters() if "experts" in name).data.add_(0.1)
    with pytest.raises(ValueError, match="changed since it was wrapped"):
        steered.save_pretrained(tmp_path / "adapter")


def test_new_tokens_of_an_encoder_are_seen(tmp_path):
    model = saved(tmp_path / "base", *make_bert())[0]
    model.resize_token_embeddings(130, mean_resizing=False)
    with pytest.raises(ValueError, match="word_embeddings"):
        SteeredModel(model, SteeringConfig(), make_vector()).save_pretrained(tmp_path / "adapter")


def test_other_positions_are_another_model_and_another_pad_token_is_not(base_folder, tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    steer(AutoModelForCausalLM.from_pretrained(base_folder, pad_token_id=2, use_cache=False)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="rope_parameters is new or has changed"):
        steer(AutoModelForCausalLM.from_pretrained(base_folder, rope_parameters=rope)).save_pretrained(tmp_path)


@pytest.mark.parametrize("mistake", ["rank", "inactive", "fewer maps", "missing"])
def test_a_folder_with_another_lora_is_refused(base_folder, tmp_path, mistake):
    def config(**changes):
        return peft.LoraConfig(**{"r": 2, "init_lora_weights": False, "target_modules": ["q_proj", "v_proj"]} | changes)

    def with_lora(**changes):
        torch.manual_seed(0)
        return peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base_folder), config(**changes))

    (tuned := with_lora()).save_pretrained(tmp_path / "lora")
    steer(tuned, lora_name_or_path=tmp_path / "lora").save_pretrained(tmp_path / "adapter")
    if mistake == "inactive":
        tuned.add_adapter("two", config())
        tuned.set_adapter("two")
    elif mistake == "missing":
        shutil.rmtree(tmp_path / "lora")
    else:
        tuned = with_lora(r=8) if mistake == "rank" else with_lora(layers_to_transform=[0])
    with pytest.raises(ValueError, match="whose weights are not those in"):
        SteeredModelForCausalLM.from_pretrained(tuned, tmp_path / "adapter").save_pretrained(tmp_path / "again")


def test_a_base_that_has_moved_is_named_where_it_is_now(model, tokenizer, tmp_path):
    steered = steer(saved(tmp_path / "old", model, tokenizer)[0])
    steered.save_pretrained(tmp_path / "adapter")
    (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(ValueError, match="There is no model in"):
        steered.save_pretrained(tmp_path / "again")
    moved = AutoModelForCausalLM.from_pretrained(tmp_path / "new")
    SteeredModelForCausalLM.from_pretrained(moved, tmp_path / "adapter").save_pretrained(tmp_path / "again")
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path / "again")(IDS).logits, steered(IDS).logits)
