import copy
import pickle

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    Trainer,
    TrainingArguments,
)

from hf_icv import SteeredModelForCausalLM, SteeringConfig, get_steered_model
from tests.support.kinds import make_bert, make_t5
from tests.support.tiny import assert_close, make_model, make_vector, steer

pytestmark = pytest.mark.filterwarnings("ignore:'pin_memory'")

IDS = torch.randint(7, 100, (16, 6), generator=torch.Generator().manual_seed(0)).tolist()
TEXTS = Dataset.from_dict({"input_ids": IDS, "labels": IDS, "unused": ["a"] * 16})
OPTIONS = {"max_steps": 4, "learning_rate": 0.1, "save_steps": 2, "per_device_train_batch_size": 4, "use_cpu": True}


def trainer_of(model, folder, data=TEXTS, **options):
    arguments = TrainingArguments(folder, report_to="none", disable_tqdm=True, **OPTIONS | options)
    return Trainer(model, arguments, train_dataset=data, eval_dataset=data)


def trained_names(model):
    return [name for name, weight in model.named_parameters() if weight.requires_grad]


def test_trainer_trains_the_vector_alone_and_saves_the_adapter(saved_model, prompt, tmp_path):
    start = steer(saved_model, rule="add")
    start.steering_config["default"].kl = 0.5
    start.save_pretrained(tmp_path / "adapter")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "adapter", is_trainable=True)
    trainer = trainer_of(model, tmp_path / "run")
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.save_model(tmp_path / "adapter")

    assert trainer.evaluate()["eval_loss"] < before - 0.05
    assert_close(model.get_base_model().state_dict(), saved_model.state_dict(), 0)
    for folder in (tmp_path / "adapter", tmp_path / "run/checkpoint-4"):
        loaded = SteeredModelForCausalLM.from_pretrained(folder)
        assert torch.equal(loaded(**prompt).logits, model(**prompt).logits)
        assert loaded.steering_config["default"].kl is None  # it was another vector's
        assert [path.stat().st_size < 1000 for path in folder.glob("*.safetensors")] == [True]


@pytest.mark.parametrize("names", [["default"], ["mine"], ["default", "mine"], ["mine", "default"], ["first", "mine"]])
@pytest.mark.heavy
def test_resuming_ends_where_an_unbroken_run_does(names, tmp_path):
    def fresh():
        model = get_steered_model(make_model(), SteeringConfig(), make_vector(), names[0], is_trainable=True)
        for name in names[1:]:
            model.add_adapter(name, SteeringConfig(), make_vector(1))
        model.set_adapter(names[-1])
        return model

    unbroken, resumed = fresh(), fresh()
    trainer_of(unbroken, tmp_path / "first").train()
    trainer_of(resumed, tmp_path / "second").train(resume_from_checkpoint=str(tmp_path / "first/checkpoint-2"))
    assert dict(resumed.steering_vector) == dict(unbroken.steering_vector) != dict(fresh().steering_vector)
    assert trained_names(resumed) == [f"steering.adapter_{names[-1]}.directions"]


@pytest.mark.heavy
def test_resuming_with_several_active_adapters_is_refused(model, tmp_path):
    steered = get_steered_model(model, SteeringConfig(), make_vector(), is_trainable=True)
    steered.add_adapter("other", SteeringConfig(), make_vector(1))
    steered.set_adapter(["default", "other"])
    trainer_of(steered, tmp_path).train()
    with pytest.raises(ValueError, match="only the first of the active adapters"):
        trainer_of(steered, tmp_path).train(resume_from_checkpoint=True)


@pytest.mark.heavy
def test_a_lora_base_stays_frozen_and_a_checkpoints_tokenizer_has_the_adapters_variables(model, tokenizer, tmp_path):
    tuned = get_peft_model(model, LoraConfig(init_lora_weights=False))
    before, config = copy.deepcopy(tuned.state_dict()), SteeringConfig(chat_template_kwargs={"think": False})
    steered = get_steered_model(tuned, config, make_vector(), is_trainable=True)
    trainer_of(steered, tmp_path).train()
    assert_close(tuned.state_dict(), before, 0)
    tokenizer.chat_template = "{{ think }}"
    tokenizer.save_pretrained(tmp_path / "checkpoint-4")
    own = AutoTokenizer.from_pretrained(tmp_path / "checkpoint-4")
    assert own.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "False"
    loaded = SteeredModelForCausalLM.from_pretrained(tuned, tmp_path / "checkpoint-4")
    assert loaded.steering_vector == steered.steering_vector != {"default": make_vector()}


@pytest.mark.heavy
def test_training_that_could_not_be_saved_is_refused_before_its_first_step(saved_model, tmp_path):
    before = copy.deepcopy(saved_model.state_dict())
    with pytest.raises(ValueError, match="is_trainable=True"):
        trainer_of(steer(saved_model), tmp_path, TEXTS.remove_columns("unused"), remove_unused_columns=False).train()
    assert_close(saved_model.state_dict(), before, 0)

    steered = get_steered_model(saved_model, SteeringConfig(), make_vector(), is_trainable=True)
    saved_model.lm_head.requires_grad_(True)
    with pytest.raises(ValueError, match="Part of the base requires a gradient"):
        trainer_of(steered, tmp_path).train()
    assert_close(saved_model.state_dict(), before, 0)

    tuned = get_peft_model(saved_model, LoraConfig(init_lora_weights=False))
    steered = get_steered_model(tuned, SteeringConfig(), make_vector(), is_trainable=True)
    with pytest.raises(ValueError, match="lora_name_or_path"):
        trainer_of(steered, tmp_path).train()
    assert steered.steering_vector["default"] == make_vector()


@pytest.mark.heavy
def test_the_best_checkpoint_is_loaded_at_the_end(model, tmp_path):
    steered = get_steered_model(model, SteeringConfig(), make_vector(), "first", is_trainable=True)
    steered.add_adapter("mine", SteeringConfig(), make_vector(1))
    steered.set_adapter(adapter_name="mine")
    worst = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer_of(steered, tmp_path, load_best_model_at_end=True, **worst).train()
    second, last = (SteeredModelForCausalLM.from_pretrained(model, tmp_path / f"checkpoint-{n}/mine") for n in (2, 4))
    assert steered.steering_vector["mine"] == second.steering_vector["default"] != last.steering_vector["default"]


@pytest.mark.heavy
def test_a_classifier_and_a_seq2seq_model_train_too(tmp_path):
    bert, t5 = (
        get_steered_model(make()[0], SteeringConfig(), make_vector(), is_trainable=True)
        for make in (make_bert, make_t5)
    )
    trainer_of(bert, tmp_path / "bert", Dataset.from_dict({"input_ids": IDS, "label": [1] * 16})).train()
    arguments = Seq2SeqTrainingArguments(tmp_path / "t5", report_to="none", predict_with_generate=True, **OPTIONS)
    trainer = Seq2SeqTrainer(t5, arguments, train_dataset=TEXTS)
    trainer.train()
    assert len(trainer.predict(TEXTS, max_length=8).predictions) == 16
    assert make_vector() not in (bert.steering_vector["default"], t5.steering_vector["default"])


@pytest.mark.parametrize("rule", ["norm", "mlp"])
def test_checkpointing_gives_the_same_gradient_even_across_calls_of_other_strengths(model, prompt, rule):
    steered = get_steered_model(model, SteeringConfig(rule=rule), make_vector(), is_trainable=True).train()

    def gradient():
        losses = [steered(**prompt, labels=prompt.input_ids, steering_strength=each).loss for each in (1.0, -0.3)]
        return torch.autograd.grad(sum(losses), list(steered.steering.parameters()))

    expected = gradient()
    steered.gradient_checkpointing_enable({"use_reentrant": True})
    assert model.is_activation_checkpointing
    assert_close(gradient(), expected, 1e-6)
    model.activation_checkpointing_enable()
    with pytest.raises(ValueError, match="for the base alone"):
        gradient()


def test_a_trainable_model_follows_set_adapter_stays_in_float32_and_can_be_copied(model, prompt, tmp_path):
    steered = steer(model)
    steered.save_pretrained(tmp_path)
    steered.load_adapter(tmp_path, "other", is_trainable=True)
    assert trained_names(steered) == ["steering.adapter_other.directions"]
    steered.set_adapter("default")
    assert [(weight.dtype, weight.shape) for weight in steered.bfloat16().parameters() if weight.requires_grad] == [
        (torch.float32, (3, 32))
    ]
    for twin in (copy.deepcopy(steered), pickle.loads(pickle.dumps(steered))):
        assert trained_names(twin) == ["steering.adapter_default.directions"]
        assert torch.equal(generate_one(twin, prompt), generate_one(steered, prompt))
    steered.set_adapter("other", inference_mode=True)
    assert trained_names(steered) == []
    steered.delete_adapter(adapter_name="other")
    assert trained_names(steered) == ["steering.adapter_default.directions"]


def generate_one(model, prompt):
    return model.generate(**prompt, max_new_tokens=3, do_sample=False)
