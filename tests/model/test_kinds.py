"""Seq2seq, image-text and forward-only models, against hooks of our own."""

import contextlib
import json
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from transformers import AutoModel, AutoModelForImageTextToText, AutoProcessor, pipeline

import hf_icv
from hf_icv import ExponentialDecay, SteeredModel, SteeringConfig, evaluate, fit_icv, fit_probe, get_steered_model
from hf_icv.cli.app import main
from tests.support import zoo
from tests.support.kinds import QUESTION, about_the_picture, make_bert, make_llava, make_t5, saved
from tests.support.tiny import (
    LABELS,
    PAIRS,
    STATEMENTS,
    assert_close,
    assert_differs,
    generate,
    make_model,
    make_vector,
)

VECTOR = make_vector(layers=range(4))
PROMPTED = [(f"Say {index}" + "!" * index, *pair) for index, pair in enumerate(PAIRS)]
ADD = SteeringConfig(rule="add")


@contextlib.contextmanager
def hooked(blocks, change):
    """`change(layer, hidden)` edits a block's output in place, or only looks at it."""
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for layer, block in enumerate(blocks):

            def hook(module, args, output, layer=layer):
                change(layer, output if torch.is_tensor(output) else output[0])

            hooks.enter_context(block.register_forward_hook(hook))
        yield


def adding(blocks, lambdas=1.0, vector=VECTOR):
    return hooked(blocks, lambda layer, hidden: hidden.add_(lambdas * vector.directions[layer]))


def outputs_of(blocks, run):
    seen = []
    with hooked(blocks, lambda _, hidden: seen.append(hidden[0].clone())):
        run()
    return torch.stack(seen)


def stacked(vector):
    return torch.stack(list(vector.directions.values()))


def test_each_model_gets_the_class_of_its_kind_and_no_other():
    t5, llava, bert = (make()[0] for make in (make_t5, make_llava, make_bert))
    kinds = [type(get_steered_model(model, ADD, make_vector())).__name__ for model in (t5, llava, bert, make_model())]
    assert kinds == [f"SteeredModel{end}" for end in ("ForSeq2SeqLM", "ForImageTextToText", "", "ForCausalLM")]
    for kind, model in ((hf_icv.SteeredModelForCausalLM, t5), (hf_icv.SteeredModelForSeq2SeqLM, llava)):
        with pytest.raises(ValueError, match="get_steered_model"):
            kind(model, ADD, VECTOR)
    with pytest.raises(NotImplementedError, match="would not be steered"):
        hf_icv.SteeredModel(make_model(), ADD, make_vector()).generate()


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2, "num_return_sequences": 1}])
def test_step_t_of_a_decay_is_the_decoders_position_t(options):
    model, tokenizer = make_t5()
    inputs, strengths = tokenizer(["A long prompt", "Hi"], return_tensors="pt", padding=True), torch.tensor([1.0, -2.0])
    steered = get_steered_model(model, SteeringConfig(rule="add", decay=ExponentialDecay(0.5)), VECTOR)
    output = steered.generate(
        **inputs,
        max_new_tokens=5,
        steering_strength=strengths,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    labels = output.sequences[:, 1:].contiguous()
    with adding(model.decoder.block, strengths[:, None, None] * 0.5 ** torch.arange(5)[:, None]):
        expected = model(**inputs, labels=labels).logits
    beams = getattr(output, "beam_indices", torch.arange(2)[:, None].expand(2, 5))
    assert_close(torch.stack([step[beams[:, t]] for t, step in enumerate(output.logits)], dim=1), expected)
    assert_close(steered(**inputs, labels=labels, steering_strength=strengths).logits, expected)


def test_a_pairs_prompt_goes_to_the_encoder_and_its_texts_to_the_decoder():
    model, tokenizer = make_t5()

    def read(prompt, text):
        inputs = tokenizer(prompt, text_target=text, return_tensors="pt")
        return outputs_of(model.decoder.block, lambda: model(**inputs))[:, 1:].mean(dim=1)

    shifts = [read(prompt, target) - read(prompt, source) for prompt, source, target in PROMPTED]
    assert_close(stacked(fit_icv(model, tokenizer, PROMPTED)), torch.stack(shifts).mean(dim=0))
    with pytest.raises(ValueError, match="encoder-decoder"):
        fit_probe(model, tokenizer, STATEMENTS, LABELS)
    with pytest.raises(ValueError, match="returns shape"):
        fit_icv(model, tokenizer, PROMPTED, blocks="encoder.block")


@pytest.mark.heavy
def test_the_default_method_makes_a_seq2seq_models_targets_likelier():
    model, tokenizer = make_t5()
    steered = hf_icv.SteeredModelForSeq2SeqLM.from_demonstrations(model, tokenizer, PROMPTED, target_kl=0.3)
    assert steered.steering_config["default"].kl == pytest.approx(0.3, rel=0.1)
    report = evaluate(steered, tokenizer, ["Hi", "Well then"], pairs=PROMPTED, strengths=[1], max_new_tokens=4)
    assert report.results[1].gain.value > 0.05


def test_an_encoder_is_read_with_its_special_tokens_and_averaged_without_them():
    model, tokenizer = make_bert()

    def read(text):
        inputs = tokenizer(text, return_tensors="pt")
        return outputs_of(model.bert.encoder.layer, lambda: model(**inputs))[:, 1:-1].mean(dim=1)

    expected = torch.stack([read(target) - read(source) for source, target in PAIRS]).mean(dim=0)
    assert_close(stacked(fit_icv(model, tokenizer, PAIRS)), expected)


def test_one_call_fits_a_classifier_or_a_headless_model():
    model, tokenizer = make_bert()
    steps = get_steered_model(model, SteeringConfig(rule="add"), fit_icv(model, tokenizer, PAIRS, read="mean"))
    found = steps.calibrate(tokenizer, [text for pair in PAIRS for text in pair], target_kl=0.02)
    steered = SteeredModel.from_demonstrations(model, tokenizer, PAIRS, target_kl=0.02)
    assert steered.steering_vector == steps.steering_vector
    assert steered.steering_config["default"].scale == pytest.approx(found.scale)

    config = SteeredModel.from_demonstrations(model.bert, tokenizer, PAIRS, layers=[0, 1]).steering_config["default"]
    assert (config.scale, config.kl) == (0.5, None), "with no logits to measure, the blocks share the shift"


def test_a_classifier_is_calibrated_on_its_verdicts_and_a_headless_model_is_not():
    model, tokenizer = make_bert()
    steered, texts = get_steered_model(model, ADD, VECTOR), [source for source, _ in PAIRS]
    scale, inputs = (
        steered.calibrate(tokenizer, texts, target_kl=0.02).scale,
        tokenizer(texts, padding=True, return_tensors="pt"),
    )
    base = model(**inputs).logits.log_softmax(-1)
    with adding(model.bert.encoder.layer, scale):
        moved = model(**inputs).logits.log_softmax(-1)
    assert (base.exp() * (base - moved)).sum(-1).mean().item() == pytest.approx(0.02, rel=0.1)
    steered.add_adapter("back", ADD, -VECTOR)
    with adding(model.bert.encoder.layer, -steered.calibrate(tokenizer, texts, adapter_name="back").scale):
        assert (model(**inputs).logits.softmax(-1) - base.exp()).abs().mean().item() == pytest.approx(0.25, rel=0.1)
    with pytest.raises(ValueError, match="needs logits"):
        get_steered_model(model.bert, ADD, VECTOR).calibrate(tokenizer, texts)


def test_the_language_model_is_steered_and_the_vision_tower_is_not():
    model, processor = make_llava()
    inputs = about_the_picture(processor)
    steered = get_steered_model(model, SteeringConfig(rule="add", decay=ExponentialDecay(0.5)), VECTOR)
    sequences, logits = generate(steered, inputs, 4)
    steps = (torch.arange(sequences.shape[1] - 1) - (inputs["input_ids"].shape[1] - 1)).clamp_min(0)
    with adding(model.model.language_model.layers, 0.5 ** steps[:, None]):
        assert_close(logits, model(input_ids=sequences[:, :-1], pixel_values=inputs["pixel_values"]).logits[:, -4:])


def test_a_processor_serves_as_the_tokenizer_and_an_image_in_a_fit_is_refused():
    model, processor = make_llava()
    assert_differs(*(stacked(fit_icv(model, given, PROMPTED)) for given in (processor, processor.tokenizer)))
    with pytest.raises(ValueError, match="read text alone"):
        fit_icv(model, processor, [(QUESTION, *pair) for pair in PAIRS])


@pytest.mark.parametrize("model_type", ["mistral3", "qwen3_vl"])
@pytest.mark.parametrize("released", [False, True])
@pytest.mark.heavy
def test_a_model_that_only_the_image_text_class_loads_comes_back(model_type, released, tokenizer, tmp_path):
    model, _ = saved(tmp_path / "base", zoo.build(model_type, AutoModelForImageTextToText), tokenizer)
    steered = hf_icv.SteeredModelForCausalLM(model, ADD, VECTOR)
    steered.save_pretrained(tmp_path / "adapter")
    if released:
        config = json.loads((path := tmp_path / "adapter/config.json").read_text())
        del config["architecture"]
        path.write_text(json.dumps(config | {"format_version": 1}))
    for loader in (AutoModelForImageTextToText, hf_icv.SteeredModelForCausalLM, transformers.AutoModelForCausalLM):
        assert torch.equal(
            loader.from_pretrained(tmp_path / "adapter")(**zoo.INPUTS).logits, steered(**zoo.INPUTS).logits
        )


@pytest.mark.parametrize("head", ["", "ForSequenceClassification", "ForTokenClassification", "ForMaskedLM"])
@pytest.mark.heavy
def test_a_forward_only_model_comes_back_with_its_head(head, tmp_path):
    auto_class = getattr(transformers, f"AutoModel{head}")
    model, _ = saved(tmp_path / "base", *make_bert(auto_class))
    get_steered_model(model, ADD, VECTOR).save_pretrained(tmp_path / "adapter")
    with adding(model.base_model.encoder.layer):
        expected, hidden = model(**zoo.INPUTS)[0], model.base_model(**zoo.INPUTS)[0]
    for loader in (auto_class, hf_icv.SteeredModel):
        assert_close(loader.from_pretrained(tmp_path / "adapter")(**zoo.INPUTS)[0], expected)
    assert_close(AutoModel.from_pretrained(tmp_path / "adapter")(**zoo.INPUTS)[0], hidden)


def test_a_head_of_ones_own_is_not_dropped_at_loading(tmp_path):
    class Mine(transformers.BertForSequenceClassification):
        pass

    saved(tmp_path / "base", *make_bert())
    get_steered_model(Mine.from_pretrained(tmp_path / "base"), ADD, VECTOR).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match=r"Mine.*from_pretrained\(model, id\)"):
        hf_icv.SteeredModel.from_pretrained(tmp_path / "adapter")


MAKERS = {"t5": make_t5, "llava": make_llava, "bert": make_bert}


def fit_and_push(folder):
    Path("pairs.json").write_text(
        json.dumps([dict(zip(("prompt", "source", "target"), pair, strict=True)) for pair in PROMPTED])
    )
    for name in MAKERS:
        options = ["--model", f"tiny/{name}", "--out", f"{folder}/{name}", "--method", "mean", "--target-kl", "0.01"]
        for command in (["fit", "pairs.json", *options], ["push", f"{folder}/{name}", f"me/{name}"]):
            with pytest.raises(SystemExit, match="0"):
                main(command)


def load_each(folder):
    def local(name):
        base = type(MAKERS[name]()[0]).from_pretrained(f"tiny/{name}")
        return hf_icv.SteeredModel.from_pretrained(base, f"{folder}/{name}")

    inputs = transformers.AutoTokenizer.from_pretrained("me/t5")("Hi", text_target="Yes", return_tensors="pt")
    t5 = transformers.AutoModelForSeq2SeqLM.from_pretrained("me/t5")
    assert torch.equal(t5(**inputs).logits, local("t5")(**inputs).logits)

    inputs = about_the_picture(AutoProcessor.from_pretrained("me/llava"))
    describe = pipeline("image-text-to-text", model="me/llava")
    assert torch.equal(describe.model(**inputs).logits, local("llava")(**inputs).logits)
    options = [{"max_new_tokens": 6, "do_sample": False, "steering_strength": strength} for strength in (0, 30)]
    assert describe(text=QUESTION, generate_kwargs=options[0]) != describe(text=QUESTION, generate_kwargs=options[1])

    classify = pipeline("text-classification", model="me/bert")
    expected = local("bert")(**classify.tokenizer("Hi", return_tensors="pt")).logits.softmax(-1).max().item()
    assert classify("Hi")[0]["score"] == pytest.approx(expected)
    assert pipeline("feature-extraction", model="me/bert")("Hi") != pipeline("feature-extraction", model="tiny/bert")(
        "Hi"
    )

    QUESTION[0]["content"][0]["image"].save("photo.jpg")
    for name in MAKERS:
        exec(ModelCard.load(f"me/{name}").text.split("```python")[1].split("```")[0])


@pytest.mark.slow
def test_the_command_line_fits_each_kind_and_a_fresh_process_loads_it_by_id(hub, tmp_path):
    for name, make in MAKERS.items():
        saved(tmp_path / f"{name}-base", *make())
        hub.host(f"tiny/{name}", tmp_path / f"{name}-base")
    hub.run(fit_and_push, str(tmp_path), home=tmp_path / "author")
    tags = [ModelCard(hub.repos[f"me/{name}"].files()["README.md"].decode()).data.pipeline_tag for name in MAKERS]
    assert tags == [None, "image-text-to-text", "text-classification"]
    assert "not supported" not in hub.run(load_each, str(tmp_path), home=tmp_path / "reader").stderr
