"""The rules "remove" and "cap"."""

import numpy as np
import pytest
import torch

from hf_icv import (
    ExponentialDecay,
    SteeredModelForCausalLM,
    SteeringConfig,
    SteeringVector,
    export_adapter,
    get_steered_model,
)
from tests.support import oracles
from tests.support.kinds import make_bert
from tests.support.tiny import (
    PAIRS,
    assert_close,
    assert_differs,
    generate,
    make_model,
    make_tokenizer,
    make_vector,
    steer,
)

CEILINGS = {0: -0.5, 2: 1.0}
RULES = [{"rule": "remove", "layers": [0, 2]}, {"rule": "cap", "ceilings": CEILINGS}]


def along(hidden, layer, seed=0):
    direction = make_vector(seed).directions[layer]
    return hidden @ direction / direction.norm()


@pytest.mark.parametrize("settings", RULES)
def test_each_equals_its_formula_under_a_decay_and_after_loading(saved_model, prompt, tmp_path, settings):
    steer(saved_model, strength=0.8, decay=ExponentialDecay(0.5), **settings).save_pretrained(tmp_path)
    steered, width = SteeredModelForCausalLM.from_pretrained(tmp_path), prompt.input_ids.shape[1]
    sequences, logits = generate(steered, prompt, 4)

    def terms(block, place):
        strength = 0.8 * 0.5 ** max(place - width + 1, 0)
        return [(strength, make_vector().directions[block].numpy(), CEILINGS[block])] if block in CEILINGS else []

    assert_close(logits[0], oracles.steered_logits(saved_model, sequences[0, :-1], settings["rule"], terms)[-4:])
    assert_differs(logits, generate(saved_model, prompt, 4)[1])
    assert torch.equal(steered(**prompt, steering_strength=0).logits, saved_model(**prompt).logits)


def test_at_one_block_the_order_is_remove_cap_add(model, prompt):
    steered = steer(model, rule="add", layers=[0])
    steered.add_adapter("cap", SteeringConfig(rule="cap", ceilings={0: -1}), make_vector())
    steered.add_adapter("remove", SteeringConfig(rule="remove", layers=[0]), make_vector())

    def reached(*names):
        output = steered(**prompt, steering_strength=dict.fromkeys(names, 1), output_hidden_states=True)
        return along(output.hidden_states[1][0], 0)

    assert_close(reached("remove"), torch.zeros(14))
    assert_close(reached("cap"), reached().clamp_max(-1))
    assert_close(reached("default", "cap", "remove"), (make_vector().directions[0].norm() - 1).expand(14))


@pytest.mark.parametrize("mixes", [[0.7], [0.7, -0.95], [1.0], [0.5, 0.5]])
def test_several_that_remove_take_out_their_span_and_nothing_else(model, prompt, mixes):
    first, other = (torch.nn.functional.normalize(make_vector(seed).directions[0], dim=0) for seed in (0, 1))
    rows = [first, *(mix * first + (1 - mix**2) ** 0.5 * other for mix in mixes)]
    steered, names = steer(model), [f"remove{index}" for index in range(len(rows))]
    for name, row in zip(names, rows, strict=True):
        steered.add_adapter(name, SteeringConfig(rule="remove"), SteeringVector({0: row}))
    steered.set_adapter(names)
    before, after = (each(**prompt, output_hidden_states=True).hidden_states[1][0] for each in (model, steered))
    span = torch.stack(rows).double()
    assert_close(after, before - before.double() @ torch.linalg.pinv(span, rtol=1e-5) @ span)


@torch.no_grad()
def test_a_ceiling_is_what_nine_tenths_of_the_tokens_after_the_first_stay_under():
    (model, tokenizer), texts = make_bert(), [source for source, _ in PAIRS]
    steered = get_steered_model(model, SteeringConfig(rule="cap"), make_vector())
    steered.calibrate(tokenizer, texts)  # a classifier is measured on these very texts
    states = [model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True).hidden_states for text in texts]
    reached = {n: along(torch.cat([each[n + 1][0, 1:] for each in states]), n) for n in range(3)}
    expected = {n: np.quantile(values, 0.9) for n, values in reached.items()}
    assert steered.steering_config["default"].ceilings == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("make", [lambda: (make_model(), make_tokenizer()), make_bert])
def test_calibration_gives_a_cap_the_ceilings_that_it_needs(make, prompt):
    model, tokenizer = make()
    steered = get_steered_model(model, SteeringConfig(rule="cap", layers=[1, 2]), make_vector())
    with pytest.raises(ValueError, match=r"needs ceilings\. Call calibrate"):
        steered(**prompt)
    curve, config = steered.calibrate(tokenizer, [source for source, _ in PAIRS]), steered.steering_config["default"]
    assert (list(config.ceilings), config.scale, config.kl) == ([1, 2], 1, curve.kl)
    assert along(steered(**prompt, output_hidden_states=True).hidden_states[2], 1).max() <= config.ceilings[1] + 1e-4


@pytest.mark.parametrize("rule", ["remove", "cap"])
def test_from_demonstrations_fits_them_by_a_closed_form_and_not_by_practice(model, rule):
    tokenizer, pairs = make_tokenizer(chat=True), [("Well?", *pair) for pair in PAIRS]
    steered = SteeredModelForCausalLM.from_demonstrations(model, tokenizer, pairs, rule=rule)
    config = steered.steering_config["default"]
    assert (config.scale, config.kl > 0, bool(config.ceilings)) == (1, True, rule == "cap")
    with pytest.raises(ValueError, match=r"takes one away.*method='mean'"):
        SteeredModelForCausalLM.from_demonstrations(model, tokenizer, pairs, rule=rule, method="practice")


def test_from_demonstrations_puts_the_sources_where_removing_leaves_them(model, tokenizer):
    pairs = [("Well?", source[:4], target) for source, target in PAIRS if len(source) > 3]
    steered = SteeredModelForCausalLM.from_demonstrations(model, tokenizer, pairs, rule="remove")
    outputs = np.stack([oracles.block_outputs(model, tokenizer(f"Well? {pair[1]}").input_ids) for pair in pairs])
    for layer, direction in steered.steering_vector["default"].directions.items():
        for usual in (outputs[:, layer, 6:].mean(axis=(0, 1)), outputs[0, layer, 0]):
            assert oracles.cosine(usual, direction) == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("settings", RULES)
def test_what_cannot_express_them_refuses(model, tmp_path, settings):
    steered = steer(model, **settings)
    for act in (
        steered.merge_and_unload,
        lambda: export_adapter(steered, tmp_path / "a.gguf", format="gguf"),
        lambda: steered.add_weighted_adapter(["default"], [2], "double"),
    ):
        with pytest.raises(ValueError, match=f"rule='{settings['rule']}'"):
            act()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rule": "add", "ceilings": CEILINGS}, "are for rule='cap'"),
        ({"rule": "cap", "ceilings": CEILINGS, "layers": [0, 1]}, r"caps layers \[1\], which have no ceilings"),
        ({"rule": "cap", "ceilings": {7: 1}}, "Layer 7 is out of range"),
        ({"rule": "cap", "ceilings": 3.5}, "must map blocks"),
        ({"rule": "cap", "ceilings": {0: float("nan")}}, "must be finite"),
    ],
)
def test_bad_ceilings_are_named(model, settings, message):
    with pytest.raises(ValueError, match=message):
        steer(model, **settings)
