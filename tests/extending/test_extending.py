"""A rule, a method and a kind of probe are each one file of this folder, and one line of a table."""

import inspect
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_icv import (
    LinearDecay,
    Probe,
    SteeredModelForCausalLM,
    SteeringConfig,
    evaluate,
    export_adapter,
    fit_icv,
    get_steered_model,
)
from hf_icv.probes.base import load_probe
from hf_icv.registry import METHODS, PROBES, RULES
from hf_icv.store.fetch import Source
from tests.extending.linear import Linear
from tests.extending.mean_probe import MeanProbe
from tests.extending.median import Median
from tests.support.tiny import PAIRS, WIDTH, assert_close, assert_differs, generate, make_tokenizer, make_vector


@pytest.fixture(autouse=True)
def tables(monkeypatch):
    monkeypatch.setitem(RULES, "linear", "tests.extending.linear:Linear")
    monkeypatch.setitem(METHODS, "median", "tests.extending.median:Median")
    monkeypatch.setitem(PROBES, "mean", "tests.extending.mean_probe:MeanProbe")


@pytest.fixture
def linear():
    down, up = torch.randn(2, 2, WIDTH, 3, generator=torch.Generator().manual_seed(0)) / 4
    return Linear([0, 1], down=down, up=up.mT)


def logits_by_hand(model, inputs, linear, strength):
    handles = [
        model.model.layers[layer].register_forward_hook(lambda _, args, h, a=a, b=b: h + strength * h @ a @ b)
        for layer, a, b in zip(linear.layers, *linear.tensors.values(), strict=True)
    ]
    logits = model(**inputs).logits
    for handle in handles:
        handle.remove()
    return logits


def test_a_rule_with_matrices_edits_saves_and_loads(saved_model, prompt, linear, tmp_path):
    steered = get_steered_model(saved_model, SteeringConfig(strength=0.5), linear)
    steered.save_pretrained(tmp_path)
    loaded, expected = (
        AutoModelForCausalLM.from_pretrained(tmp_path),
        logits_by_hand(saved_model, prompt, linear, 0.5),
    )
    assert_differs(expected, saved_model(**prompt).logits)
    for each in (steered, loaded):
        assert_close(each(**prompt).logits, expected)
    assert load_file(tmp_path / "steering.safetensors").keys() == {"down.0", "down.1", "up.0", "up.1"}
    assert "| Rule | linear |" in (tmp_path / "README.md").read_text()


def test_it_decays_and_batches_beside_a_vector(model, tokenizer, texts, linear):
    steered = get_steered_model(model, SteeringConfig(decay=LinearDecay(3)), linear)
    steered.add_adapter("vector", SteeringConfig(), make_vector())
    names, options = ["default", "vector", "__base__"], {"max_new_tokens": 6, "do_sample": False}
    batched = steered.generate_batch(tokenizer(texts).input_ids, adapter_names=names, **options).values()
    for text, name, output in zip(texts, names, batched, strict=True):
        inputs = tokenizer([text], return_tensors="pt")
        alone = steered.generate(**inputs, adapter_names=[name], **options)[0, inputs.input_ids.shape[1] :]
        assert output.generated_tokens == alone.tolist()
    assert list(steered.steering_vector) == ["vector"]


def test_it_trains_and_is_evaluated(model, tokenizer, prompt, linear):
    steered = get_steered_model(model, SteeringConfig(), linear, is_trainable=True)
    steered(**prompt, labels=prompt.input_ids).loss.backward()
    assert [list(each.grad.shape) for each in steered.parameters() if each.grad is not None] == [
        [2, WIDTH, 3],
        [2, 3, WIDTH],
    ]
    report = evaluate(steered, tokenizer, ["abc"], strengths=[1], max_new_tokens=4)
    assert report.results[-1].kl == pytest.approx(report.at(1).kl, rel=0.05), "random matrices are the baseline"


def test_what_needs_a_vector_refuses_it_by_name(saved_model, tokenizer, prompt, linear, tmp_path):
    steered = get_steered_model(saved_model, SteeringConfig(), linear)
    with pytest.raises(ValueError, match="constant vector, but this adapter has rule='linear'"):
        export_adapter(steered, tmp_path / "a.gguf", format="gguf")
    with pytest.raises(ValueError, match="does not find the tensors of rule='linear'"):
        SteeredModelForCausalLM.from_demonstrations(saved_model, tokenizer, PAIRS, rule="linear")
    steered.steering_config["default"].rule = "add"
    with pytest.raises(ValueError, match=r"needs the tensors \['directions'\]"):
        steered(**prompt)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"up.1": None}, "'up.1' is missing"),
        ({"up.1": torch.ones(2, WIDTH)}, "'up.1' is missing or out of place"),
        ({"up.0": torch.ones(2, WIDTH), "up.1": torch.ones(2, WIDTH)}, r"not \[layers, rank, hidden\]"),
    ],
)
def test_its_damaged_tensors_are_named(saved_model, linear, tmp_path, changes, message):
    get_steered_model(saved_model, SteeringConfig(), linear).save_pretrained(tmp_path)
    tensors = linear.state_dict() | changes
    save_file(
        {name: each.contiguous() for name, each in tensors.items() if each is not None},
        tmp_path / "steering.safetensors",
    )
    with pytest.raises(ValueError, match=message):
        SteeredModelForCausalLM.from_pretrained(saved_model, tmp_path)


def test_a_method_fits_a_vector_and_a_calibrated_adapter(saved_model, tokenizer, prompt, tmp_path):
    pairs, options = PAIRS[:3], {"layers": [1], "read": "last"}
    each = torch.stack([fit_icv(saved_model, tokenizer, [pair], **options).directions[1] for pair in pairs])
    assert_close(
        fit_icv(saved_model, tokenizer, pairs, method="median", **options).directions[1], each.median(0).values
    )

    steered = SteeredModelForCausalLM.from_demonstrations(saved_model, tokenizer, pairs, method="median", target_kl=0.1)
    steered.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    config = loaded.steering_config["default"]
    assert (config.recipe.method, config.kl) == ("median", pytest.approx(0.1, rel=0.05))
    assert_close(generate(loaded, prompt)[1], generate(steered, prompt)[1])


def test_a_kind_of_probe_saves_loads_and_steers(saved_model, prompt, tmp_path):
    tokenizer, labels = make_tokenizer(), [n % 2 for n in range(40)]
    texts = [f"{'zzzz' if label else 'aaaa'} {n}" for n, label in enumerate(labels)]
    MeanProbe.fit(saved_model, tokenizer, texts, labels, layer=1).save_pretrained(tmp_path)

    loaded = load_probe(Source(tmp_path))
    assert (loaded.score(saved_model, tokenizer, ["zzzz 77", "aaaa 77"]) > 0.5).tolist() == [True, False]
    assert "# Mean probe for" in (tmp_path / "README.md").read_text()
    with pytest.raises(ValueError, match=r"is a mean probe, not a probe\. Load it with MeanProbe"):
        Probe.from_pretrained(tmp_path)
    steered = get_steered_model(saved_model, SteeringConfig(), make_vector())
    steered.load_adapter(tmp_path, "probe")
    assert steered.steering_vector["probe"] == loaded.as_steering_vector()


@pytest.mark.parametrize("example", [Linear, Median])
def test_the_manual_shows_these_examples(example):
    assert inspect.getsource(example) in (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")
