"""A gated adapter is the ungated one on rows that its probe finds, and the base model on the rest."""

import copy
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, pipeline

from hf_icv import (
    FitWarning,
    LinearDecay,
    SteeredModelForCausalLM,
    SteeringConfig,
    evaluate,
    export_adapter,
    fit_concept_probe,
    fit_probe,
)
from tests.support.concepts import as_chat, fit_digits, texts_and_labels
from tests.support.tiny import (
    LABELS,
    STATEMENTS,
    assert_close,
    assert_differs,
    generate,
    make_model,
    make_tokenizer,
    make_vector,
    steer,
)

PROMPTS = ["abc 7777 def", "abc", "a7777", "hed fag bed cab had"]
OPEN = torch.tensor([1.0, 0.0, 1.0, 0.0])


@pytest.fixture
def probe(digits_probe):
    return digits_probe


@pytest.fixture
def batch(tokenizer):
    return tokenizer(PROMPTS, return_tensors="pt", padding=True)


def gated(model, probe, **settings):
    steered = steer(model, **settings)
    steered.set_gate(probe, 0.5)
    return steered


@pytest.mark.parametrize("rule", ["add", "norm", "mlp", "remove"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_forward_steers_the_rows_with_the_concept_and_leaves_the_others_bit_for_bit(model, probe, rule, side):
    batch = make_tokenizer(padding_side=side)(PROMPTS, return_tensors="pt", padding=True)
    logits = gated(model, probe, rule=rule)(batch.input_ids, batch.attention_mask).logits
    assert torch.equal(logits[1::2], model(**batch).logits[1::2])
    assert torch.equal(logits[::2], steer(model, rule=rule)(**batch).logits[::2])


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3, "num_return_sequences": 2}, {"use_cache": False}, {"cache_implementation": "static"}],
)
def test_generate_decides_once_for_each_prompt(model, probe, batch, options):
    settings = {"decay": LinearDecay(4), "tokens": "generated"}
    expected = generate(steer(model, **settings), batch, steering_strength=2 * OPEN, **options)
    actual = generate(gated(model, probe, **settings), batch, steering_strength=2, **options)
    assert all(map(torch.equal, actual, expected))


def test_the_threshold_is_on_the_probes_own_score_of_the_unsteered_prompt(model, tokenizer, probe):
    for text in PROMPTS:
        inputs, score = tokenizer([text], return_tensors="pt"), float(probe.score(model, tokenizer, [text]))
        steered = steer(model, strength=5)
        for threshold, opens in ((score, True), (min(score + 1e-6, 1), score == 1)):
            steered.set_gate(probe, threshold)
            assert torch.equal(steered(**inputs).logits, model(**inputs).logits) != opens


def test_padding_and_the_continuation_are_not_the_prompt(model, tokenizer, probe):
    steered, inputs = gated(model, probe), tokenizer(["abc abc 7777"], return_tensors="pt")
    assert torch.equal(steered(**inputs, prompt_length=7).logits, model(**inputs).logits)
    assert_differs(steered(**inputs).logits, model(**inputs).logits)

    labels = inputs.input_ids.where(torch.arange(12) >= 7, -100)
    assert torch.equal(steered(**inputs, labels=labels).logits, model(**inputs).logits)
    assert_differs(steered(**inputs, labels=inputs.input_ids).logits, model(**inputs).logits)

    sevens = {"input_ids": tokenizer(["7777abc"], return_tensors="pt").input_ids}
    options = {"pad_token_id": tokenizer.convert_tokens_to_ids("7")}
    assert all(map(torch.equal, generate(steered, sevens, **options), generate(model, sevens, **options)))


def test_each_adapter_has_its_own_gate_which_can_be_removed(model, probe, batch):
    steered, plain = steer(model), steer(model)
    for each in (steered, plain):
        each.add_adapter("other", SteeringConfig(), make_vector(1))
        each.set_adapter(["default", "other"])
    with pytest.raises(ValueError, match="Choose one with adapter_name"):
        steered.set_gate(probe)
    steered.set_gate(probe, adapter_name="other")
    assert torch.equal(steered(**batch).logits, plain(**batch, steering_strength={"default": 1, "other": OPEN}).logits)
    names = ["other", "other", "default", "default"]
    expected = plain(**batch, adapter_names=["other", "__base__", "default", "default"]).logits
    assert torch.equal(steered(**batch, adapter_names=names).logits, expected)
    steered.set_gate(None, adapter_name="other")
    assert torch.equal(steered(**batch).logits, plain(**batch).logits)


@pytest.mark.heavy
def test_it_is_saved_and_holds_in_a_pipeline(saved_model, probe, batch, tmp_path):
    steered = gated(saved_model, probe, strength=3)
    steered.save_pretrained(tmp_path)
    assert "Acts only on prompts with P(digits) of at least 0.5" in (tmp_path / "README.md").read_text()
    for loaded in (
        AutoModelForCausalLM.from_pretrained(tmp_path),
        AutoModelForCausalLM.from_pretrained(tmp_path, config=AutoConfig.from_pretrained(tmp_path)),
        SteeredModelForCausalLM.from_pretrained(tmp_path, config=SteeringConfig(3)),
        copy.deepcopy(steered),
    ):
        assert torch.equal(loaded(**batch).logits, steered(**batch).logits)

    reply = pipeline("text-generation", model=str(tmp_path), max_new_tokens=8, do_sample=False)
    for form in (str, as_chat):
        same = [reply(form(text)) == reply(form(text), steering_strength=0) for text in PROMPTS]
        assert same == (probe.score(saved_model, reply.tokenizer, map(form, PROMPTS)) < 0.5).tolist()
        assert same[:2] == [False, True]


def push_and_load(probe_folder):
    from hf_icv import ConceptProbe

    ConceptProbe.from_pretrained(probe_folder).push_to_hub("me/digits", base_model="tiny/base")
    model = AutoModelForCausalLM.from_pretrained("tiny/base")
    gated(model, ConceptProbe.from_pretrained("me/digits")).push_to_hub("me/gated")
    batch = make_tokenizer()(PROMPTS, return_tensors="pt", padding=True)
    logits = AutoModelForCausalLM.from_pretrained("me/gated")(**batch).logits
    assert torch.equal(logits, steer(model)(**batch, steering_strength=OPEN).logits)


@pytest.mark.heavy
def test_a_probe_and_its_gate_go_through_the_hub(hub, probe, tmp_path):
    probe.save_pretrained(tmp_path / "probe")
    hub.run(push_and_load, str(tmp_path / "probe"), home=tmp_path)
    assert json.loads(hub.repos["me/gated"].files()["config.json"])["gate"]["name"] == "digits"


@pytest.mark.parametrize("gate", [None, {"name": "digits", "threshold": 0.5, "layer": 3, "intercept": 0.0, "lead": 1}])
def test_a_gate_that_does_not_fit_its_tensor_is_refused(saved_model, probe, tmp_path, gate):
    gated(saved_model, probe).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((tmp_path / "config.json").read_text()) | {"gate": gate})
    )
    with pytest.raises(ValueError, match="gate"):
        SteeredModelForCausalLM.from_pretrained(tmp_path)


def test_what_cannot_express_a_gate_refuses_it(saved_model, probe, tmp_path):
    steered = gated(saved_model, probe, rule="add")
    steered.save_pretrained(tmp_path / "gated")
    for refused in (
        steered.merge_and_unload,
        lambda: export_adapter(steered, tmp_path / "a.pt", format="lm-eval"),
        lambda: export_adapter(tmp_path / "gated", tmp_path / "a.gguf", format="gguf"),
    ):
        with pytest.raises(ValueError, match="has a gate for 'digits'"):
            refused()
    steered.add_adapter("other", SteeringConfig(rule="add"), make_vector(1))
    with pytest.raises(ValueError, match="must share their gate"):
        steered.add_weighted_adapter(["default", "other"], [1, 1], "sum")
    steered.set_gate(probe, 0.5, adapter_name="other")
    steered.add_weighted_adapter(["default", "other"], [1, 1], "sum")
    assert steered.steering_config["sum"].gate == steered.steering_config["default"].gate


def test_a_call_that_hides_the_prompt_is_refused(model, probe, batch):
    steered, embeddings = gated(model, probe), model.get_input_embeddings()(batch.input_ids)
    cache = steered(**batch, use_cache=True).past_key_values
    with pytest.raises(ValueError, match="only in a cache"):
        steered(batch.input_ids[:, -1:], past_key_values=cache)
    with pytest.raises(ValueError, match="hold several texts"):
        steered(batch.input_ids[3:, :6], position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]))
    for call in (steered, steered.generate):
        with pytest.raises(ValueError, match="no inputs_embeds"):
            call(inputs_embeds=embeddings)
    with steered.disable_adapter():
        assert torch.equal(steered(inputs_embeds=embeddings).logits, model(inputs_embeds=embeddings).logits)


@pytest.mark.heavy
def test_a_gated_model_can_be_read_compiled_and_evaluated(model, tokenizer, probe, batch, tmp_path):
    steered = gated(model, probe)
    scores = [probe.score(each, tokenizer, PROMPTS, layer=2) for each in (steered, steer(model), model)]
    assert_close(scores[0], torch.where(OPEN == 1, scores[1], scores[2]))
    assert_close(torch.compile(steered, backend="eager")(**batch).logits, steered(**batch).logits)

    steered.attach_evaluation(evaluate(steered, tokenizer, PROMPTS, strengths=[1], max_new_tokens=4))
    steered.set_gate(probe, 0.9)
    steered.save_pretrained(tmp_path)
    assert SteeringConfig.from_pretrained(tmp_path).evaluation is None  # it was of another gate


@pytest.mark.filterwarnings("ignore:No layer beats chance")
def test_a_bad_gate_is_named(model, tokenizer, probe):
    steered = steer(model)
    for threshold in (50, -0.1, float("nan"), True, "0.5"):
        with pytest.raises(ValueError, match="threshold is a probability"):
            steered.set_gate(probe, threshold)
    with pytest.raises(TypeError, match="needs a ConceptProbe"):
        steered.set_gate(fit_probe(model, tokenizer, STATEMENTS, LABELS))
    with pytest.raises(TypeError, match="set_gate"):
        steered.steering_config["default"].gate = probe
    with pytest.raises(ValueError, match="width 16"):
        steered.set_gate(fit_digits(make_model(hidden_size=16), tokenizer))
    with pytest.warns(FitWarning, match="may open at random"):
        steered.set_gate(
            fit_concept_probe(model, tokenizer, texts_and_labels(40)[0], [0] * 20 + [1] * 20, name="noise")
        )
