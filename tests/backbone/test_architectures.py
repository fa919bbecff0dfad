import pytest
import torch
import transformers
from torch import nn

from hf_icv import ExponentialDecay, SteeredModelForCausalLM, SteeringConfig, fit_icv
from tests.support import zoo
from tests.support.tiny import PAIRS, assert_differs, generate, make_model, make_vector, steer

VARIED = [
    *("gpt2", "gpt_neox", "opt", "phi3", "qwen3", "gemma2", "olmo2", "gpt_neo", "bart"),
    *("falcon", "bloom", "mpt", "openai-gpt"),  # blocks that return tuples or lists
    *("mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3"),  # mixtures of experts
    *("mamba", "jamba", "lfm2"),  # state spaces and hybrids
    "gemma3",  # multimodal
]


@pytest.mark.parametrize("model_type", ["llama", *(pytest.param(name, marks=pytest.mark.heavy) for name in VARIED)])
def test_fitting_steering_and_probing_are_right(model_type, request):
    if model_type == "mamba" and transformers.__version__.startswith("5.24."):
        request.applymarker(pytest.mark.xfail(reason="its cache tells no length there", raises=ValueError, strict=True))
    zoo.check(zoo.build(model_type))


def test_blocks_with_another_shape_are_refused():
    with pytest.raises(ValueError, match=r"instead of \[batch, tokens, hidden\]"):
        zoo.check(zoo.build("xlnet"))


def test_a_model_that_hides_its_position_takes_no_decay_with_a_cache():
    model, vector = zoo.build("rwkv"), make_vector(layers=range(zoo.DEPTH))
    steered, decay = SteeredModelForCausalLM(model, SteeringConfig(scale=1), vector), [ExponentialDecay(0.5)]
    with pytest.raises(ValueError, match="Try use_cache=False"):
        generate(steered, zoo.INPUTS, logits_processor=decay)
    assert_differs(
        generate(steered, zoo.INPUTS, logits_processor=decay, use_cache=False)[1],
        generate(steered, zoo.INPUTS)[1],
    )


@pytest.mark.parametrize("model_type", ["bloom", "opt"])  # an MLP with the residual inside, and none at all
def test_the_mlp_rule_is_refused_without_a_plain_mlp(model_type):
    with pytest.raises(ValueError, match="Use rule='norm'"):
        steer(zoo.build(model_type), rule="mlp")


def test_a_decoy_list_is_passed_over(model, tokenizer):
    model.model._modules = {"decoy": nn.ModuleList(nn.Identity() for _ in range(3))} | model.model._modules
    assert fit_icv(model, tokenizer, PAIRS) == fit_icv(make_model(), tokenizer, PAIRS)


def test_blocks_can_be_named_and_the_name_is_saved(tokenizer, prompt, tmp_path):
    model = make_model("gpt2")
    model.config.num_hidden_layers = 5
    with pytest.raises(ValueError, match="blocks="):
        fit_icv(model, tokenizer, PAIRS)
    with pytest.raises(ValueError, match=r"It has \['transformer.h'\]"):
        fit_icv(model, tokenizer, PAIRS, blocks="h")
    vector = fit_icv(model, tokenizer, PAIRS, blocks="transformer.h")
    steered = SteeredModelForCausalLM(model, SteeringConfig(scale=1, blocks="transformer.h"), vector)
    steered.save_pretrained(tmp_path)
    assert torch.equal(
        SteeredModelForCausalLM.from_pretrained(model, tmp_path)(**prompt).logits, steered(**prompt).logits
    )


@pytest.mark.parametrize(
    ("auto_class", "model_type"),
    [
        *[("AutoModelForSeq2SeqLM", name) for name in ("t5", "bart", "t5gemma", "encoder-decoder")],
        *[("AutoModelForImageTextToText", name) for name in ("smolvlm", "qwen2_vl", "mllama", "paligemma")],
        *[("AutoModelForSequenceClassification", name) for name in ("bert", "fnet", "bart", "t5gemma", "gpt2")],
        ("AutoModel", "t5"),
    ],
)
@pytest.mark.heavy
def test_the_other_kinds_of_model_fit_and_steer(auto_class, model_type):
    zoo.check(zoo.build(model_type, getattr(transformers, auto_class)))


@pytest.mark.parametrize(
    ("auto_class", "model_type", "cause"),
    [
        ("AutoModelForImageTextToText", "blip", "does not run on text alone.*pixel_values"),
        ("AutoModel", "xlm", "no ModuleList of whole blocks"),
    ],
)
def test_other_kinds_that_cannot_work_are_refused_with_the_cause(auto_class, model_type, cause):
    with pytest.raises(ValueError, match=cause):
        zoo.check(zoo.build(model_type, getattr(transformers, auto_class)))


def test_blocks_that_only_an_image_passes_through_keep_their_numbers_and_are_left_out(tokenizer):
    model = zoo.build("mllama", transformers.AutoModelForImageTextToText)
    assert list(fit_icv(model, tokenizer, PAIRS).directions) == [0, 2, 3]
    with pytest.raises(ValueError, match=r"Blocks \[1\] run only when there is an image"):
        steer(model)
