"""A pipeline of any task takes a steered model's options."""

import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification, pipeline

from hf_icv import SteeringConfig, get_steered_model
from tests.support.concepts import as_chat
from tests.support.kinds import make_bert
from tests.support.templates import QWEN3_KIND, with_template
from tests.support.tiny import assert_close, assert_differs, make_vector, steer

TASKS = {
    "text-classification": (AutoModelForSequenceClassification, lambda found: [found[0]["score"]]),
    "feature-extraction": (AutoModel, lambda found: found),
    "fill-mask": (AutoModelForMaskedLM, lambda found: [each["score"] for each in found]),
}


@pytest.mark.parametrize("task", TASKS)
def test_a_strength_in_a_call_or_at_the_start_is_that_of_the_config(task):
    auto_class, numbers = TASKS[task]
    model, tokenizer = make_bert(auto_class)
    tokenizer.mask_token = "<user>"

    def run(strength, start=None, **call):
        steered = get_steered_model(model, SteeringConfig(strength), make_vector())
        return torch.tensor(numbers(pipeline(task, steered, tokenizer=tokenizer, **start or {})("a <user> b", **call)))

    assert_differs(run(1), run(-2))
    assert_close(run(1, steering_strength=-2), run(-2))
    assert_close(run(1, {"steering_strength": -2}), run(-2))
    assert_close(run(1, {"steering_strength": -2}, steering_strength=1), run(1))
    assert_close(run(1, adapter_names=["__base__"]), run(0))
    with pytest.raises(TypeError, match="Did you mean steering_strength"):
        run(1, steering_strenght=0)


def test_a_list_for_one_batch_is_not_used_again_for_the_next():
    model, tokenizer = make_bert()
    pipe = pipeline(
        "text-classification", get_steered_model(model, SteeringConfig(), make_vector()), tokenizer=tokenizer
    )
    for inputs in (list("abcd"), [{"text": "a"}] * 4, (text for text in "abcd")):
        with pytest.raises(ValueError, match="has 2 entries for"):
            pipe(inputs, batch_size=2, steering_strength=[0, 1])
    pipe = pipeline("zero-shot-classification", pipe.model, tokenizer=tokenizer)
    with pytest.raises(ValueError, match="several rows of each input"):
        pipe(["a", "b"], candidate_labels=["x", "y"], batch_size=2, steering_strength=[0, 1])


def test_a_misspelt_variable_in_a_config_is_named_when_it_meets_the_template(model):
    steered, tokenizer = steer(model, chat_template_kwargs={"enable_thinkng": False}), with_template(QWEN3_KIND)
    with pytest.raises(ValueError, match="Did you mean 'enable_thinking'"):
        pipeline("text-generation", steered, tokenizer=tokenizer)
    with pytest.raises(ValueError, match="Did you mean 'enable_thinking'"):
        steered.calibrate(tokenizer, ["Hi"])


def test_a_tokenizer_that_is_handed_in_gets_the_adapters_template_variables(model):
    def reply(template, **settings):
        pipe = pipeline("text-generation", steer(model, **settings), tokenizer=with_template(template))
        return pipe(as_chat("Hi"), max_new_tokens=8, do_sample=False)

    fixed = reply(QWEN3_KIND.replace("enable_thinking is false", "true"))
    assert reply(QWEN3_KIND, chat_template_kwargs={"enable_thinking": False}) == fixed != reply(QWEN3_KIND)
