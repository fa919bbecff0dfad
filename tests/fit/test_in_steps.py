"""`fit_icv`, a config and `calibrate`, one after another, give a usable adapter or say which step is missing."""

import pytest
import torch

from hf_icv import SteeredModelForCausalLM, SteeringConfig, evaluate, export_adapter, fit_icv
from tests.support import oracles
from tests.support.tiny import PAIRS, assert_close, assert_differs, generate, make_model, make_tokenizer

PROMPTS = ["The soup was", "I think"]


@pytest.fixture
def vector(saved_model, tokenizer):
    return fit_icv(saved_model, tokenizer, PAIRS, layers=[1, 2])


@pytest.mark.parametrize("rule", [None, "add", "mlp", "remove"])
def test_an_uncalibrated_vector_steers_nothing_until_it_is_calibrated(saved_model, tokenizer, prompt, vector, rule):
    steered = SteeredModelForCausalLM(saved_model, SteeringConfig(rule=rule), 2 * vector - vector)
    for use in (steered, steered.generate):
        with pytest.raises(ValueError, match=r"not calibrated.*calibrate\(tokenizer, prompts\)"):
            use(**prompt)
    assert torch.equal(steered(**prompt, steering_strength=0).logits, saved_model(**prompt).logits)
    steered.calibrate(tokenizer, PROMPTS)
    assert_differs(generate(steered, prompt)[1], generate(saved_model, prompt)[1])


def test_nor_is_it_saved_exported_merged_or_evaluated(saved_model, tokenizer, vector, tmp_path):
    steered = SteeredModelForCausalLM(saved_model, SteeringConfig(rule="add"), vector)
    for use in (
        lambda: steered.save_pretrained(tmp_path),
        lambda: export_adapter(steered, tmp_path / "a.gguf", format="gguf"),
        steered.merge_and_unload,
        lambda: evaluate(steered, tokenizer, PROMPTS),
    ):
        with pytest.raises(ValueError, match="not calibrated"):
            use()
    assert not list(tmp_path.iterdir())


def test_a_scale_or_strength_of_the_users_own_is_taken_at_its_word(saved_model, prompt, vector):
    given = SteeredModelForCausalLM(saved_model, SteeringConfig(rule="add", scale=1), vector)
    later = SteeredModelForCausalLM(saved_model, SteeringConfig(rule="add"), vector)
    later.steering_config["default"].scale = 1

    def terms(block, _):
        return [(1, vector.directions[block].numpy())] if block else []

    halves = SteeredModelForCausalLM(saved_model, SteeringConfig(0.5, rule="add"), 2 * vector)
    for steered in (given, later, halves):
        assert_close(
            steered(**prompt).logits[0], oracles.steered_logits(saved_model, prompt.input_ids[0], "add", terms)
        )


def test_calibrating_turns_a_direction_to_remove_away_from_the_first_position(saved_model, tokenizer, vector):
    """Its activation is huge in real models, and cutting into that wrecks every later token."""
    steered = SteeredModelForCausalLM(saved_model, SteeringConfig(rule="remove"), vector)
    steered.calibrate(tokenizer, ["The soup was", "That is"])
    first = oracles.block_outputs(saved_model, tokenizer("T").input_ids)[:, 0]
    for layer, direction in steered.steering_vector["default"].directions.items():
        assert oracles.cosine(first[layer], direction) == pytest.approx(0, abs=1e-4)
        assert oracles.cosine(vector.directions[layer], direction) > 0.5


@pytest.mark.parametrize("method", ["mean", "pca"])
def test_a_text_of_one_token_is_not_read_at_the_first_position(method):
    model, tokenizer, pairs = make_model(), make_tokenizer(), [("a", "b"), ("c", "de")]
    expected = fit_icv(model, tokenizer, pairs, method=method, read="last")

    def blow_up_the_first(module, inputs, output):
        output[:, 0] *= 1000

    model.model.layers[-1].register_forward_hook(blow_up_the_first)
    assert fit_icv(model, tokenizer, pairs, method=method, read="last", batch_size=1).directions[2].norm() < 100
    assert_close(fit_icv(model, tokenizer, pairs, method=method, read="last").directions[2], expected.directions[2])
