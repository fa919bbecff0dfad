import json
import logging
import warnings

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, pipeline

from hf_icv import CosineDecay, ExponentialDecay, LinearDecay, SteeredModelForCausalLM, SteeringConfig, StepDecay
from tests.support.tiny import generate, make_vector, steer

GREEDY = {"max_new_tokens": 8, "do_sample": False, "return_full_text": False}


@pytest.fixture
def folder(saved_model, tmp_path):
    steer(saved_model, decay=ExponentialDecay(0.9)).save_pretrained(tmp_path / "adapter")
    return str(tmp_path / "adapter")


@pytest.mark.parametrize("decay", [None, ExponentialDecay(0.5, 0.1), LinearDecay(3), CosineDecay(4, 0.5), StepDecay(2)])
@pytest.mark.heavy
def test_every_loader_gives_back_the_same_logits(saved_model, prompt, tmp_path, decay):
    steered = steer(saved_model, strength=-2, scale=0.3, rule="mlp", layers=[-1, 0], tokens="generated", decay=decay)
    steered.save_pretrained(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "steering.safetensors", "README.md"}
    for loaded in (
        SteeredModelForCausalLM.from_pretrained(tmp_path),
        SteeredModelForCausalLM.from_pretrained(saved_model, tmp_path),
        AutoModelForCausalLM.from_pretrained(tmp_path),
    ):
        assert torch.equal(generate(loaded, prompt)[1], generate(steered, prompt)[1])
        assert (loaded.steering_config["default"].layers, loaded.steering_config["default"].decay) == (
            [0, 2],
            decay,
        )


def test_a_users_own_decay_is_not_saved(saved_model, tmp_path):
    class Slower(ExponentialDecay):
        def factor(self, step):
            return super().factor(step // 2)

    with pytest.raises(ValueError, match=r"Cannot save the decay Slower.*logits_processor"):
        steer(saved_model, decay=Slower(0.5)).save_pretrained(tmp_path / "adapter")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("loader", [SteeredModelForCausalLM, AutoModelForCausalLM])
def test_keywords_reach_the_config_or_the_base(folder, loader):
    loaded = loader.from_pretrained(folder, strength=0.5, dtype=torch.bfloat16, attn_implementation="eager")
    assert loaded.steering_config["default"].strength == 0.5
    assert (loaded.dtype, loaded.config._attn_implementation) == (torch.bfloat16, "eager")


def test_the_base_loads_in_the_dtype_that_was_fitted(saved_model, tmp_path):
    steer(saved_model.half()).save_pretrained(tmp_path)
    assert pipeline("text-generation", model=str(tmp_path)).model.dtype == torch.float16


def test_the_config_loads_alone(folder):
    assert AutoConfig.from_pretrained(folder) == SteeringConfig.from_pretrained(folder)
    assert AutoConfig.from_pretrained(folder).decay == ExponentialDecay(0.9)


def test_a_pipeline_batches_and_chats_without_a_word_of_complaint(folder, texts, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    chat = [{"role": "user", "content": "Hi"}]
    with warnings.catch_warnings(action="error", category=UserWarning), caplog.at_level(logging.WARNING):
        pipe = pipeline("text-generation", model=folder)
        batched, reply = pipe(texts, batch_size=3, **GREEDY), pipe(chat, **GREEDY)
    assert not [record.getMessage() for record in caplog.records if record.name.startswith("transformers")]

    steered, tokenizer = (
        SteeredModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    rendered = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    for text, output in zip([*texts, rendered], [*batched, reply], strict=True):
        new = generate(steered, tokenizer([text], return_tensors="pt"), 8)[0][0, -8:]
        assert output[0]["generated_text"] == tokenizer.decode(new, skip_special_tokens=True)


def test_a_pipeline_matches_per_row_options_or_refuses(folder, texts):
    pipe, strengths = pipeline("text-generation", model=folder), [2.0, 0.0, -2.0]
    alone = [pipe(text, steering_strength=strength, **GREEDY) for text, strength in zip(texts, strengths, strict=True)]
    assert pipe(texts, batch_size=3, steering_strength=strengths, **GREEDY) == alone != pipe(texts, **GREEDY)
    with pytest.raises(ValueError, match="set batch_size to the number of prompts"):
        pipe(texts, batch_size=2, steering_strength=strengths, **GREEDY)


def test_further_adapters_go_in_subfolders(saved_model, tmp_path):
    steered = steer(saved_model)
    steered.add_adapter("other", SteeringConfig(strength=2), make_vector(1))
    steered.save_pretrained(tmp_path / "both")
    steered.save_pretrained(tmp_path / "one", selected_adapters=["other"])

    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "both", subfolder="other")
    loaded.load_adapter(tmp_path / "both", "first")
    loaded.load_adapter(tmp_path / "one", "second", subfolder="other")
    assert dict(loaded.steering_vector) == {
        "default": make_vector(1),
        "first": make_vector(),
        "second": make_vector(1),
    }
    assert loaded.active_adapters == ["default"]


def test_a_relative_base_path_survives_a_change_of_directory(base_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(base_folder.parent)
    steered = steer(AutoModelForCausalLM.from_pretrained(base_folder.name))
    monkeypatch.chdir(tmp_path)
    steered.save_pretrained("adapter")
    assert json.loads((tmp_path / "adapter/config.json").read_text())["base_model_name_or_path"] == str(base_folder)


def test_a_base_that_was_never_saved_must_be_given(model, tmp_path):
    steer(model).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"never saved.*from_pretrained\(model, id\)"):
        SteeredModelForCausalLM.from_pretrained(tmp_path)


def test_saving_a_selection_leaves_the_other_adapters_in_place(saved_model, tmp_path):
    steered = steer(saved_model)
    steered.save_pretrained(tmp_path)
    steered.add_adapter("other", SteeringConfig(), make_vector(1))
    steered.save_pretrained(tmp_path, selected_adapters=["other"], safe_serialization=True)
    for subfolder, seed in ((None, 0), ("other", 1)):
        assert steered.from_pretrained(tmp_path, subfolder=subfolder).steering_vector["default"] == make_vector(seed)
