import re
from functools import partial

import pytest
import torch

from hf_icv import ExponentialDecay
from tests.support.oracles import steered_logits
from tests.support.tiny import assert_close, assert_differs, generate, make_model, make_vector, steer

RULES = ["norm", "add", "mlp"]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("tokens", ["all", "generated"])
def test_lambda_is_strength_times_scale_times_decay_on_the_chosen_layers(model, prompt, rule, tokens):
    directions = make_vector().directions

    def terms_at(block, position):
        off = block == 1 or (tokens == "generated" and position < 8)
        return [(0 if off else -1.5 * 0.8 * 0.5 * 0.7 ** max(0, position - 8), directions[block].numpy())]

    expected = steered_logits(model, prompt.input_ids[0], rule, terms_at)
    decay = ExponentialDecay(0.7)
    steered = steer(model, strength=0.8, scale=0.5, rule=rule, layers=[0, -1], tokens=tokens, decay=decay)
    assert_close(steered(**prompt, prompt_length=9, steering_strength=-1.5).logits[0], expected)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_strength_zero_and_the_base_itself_are_unchanged_bit_for_bit(batch, rule, dtype):
    model = make_model().to(dtype)
    before, generated = model(**batch).logits, generate(model, batch)[1]
    steered = steer(model, rule=rule, decay=ExponentialDecay(0.9))

    assert_differs(steered(**batch).logits, before)
    assert torch.equal(steered(**batch, steering_strength=0).logits, before)
    assert torch.equal(generate(steered, batch, steering_strength=0)[1], generated)
    assert torch.equal(model(**batch).logits, before)


def test_without_prompt_length_every_position_is_prompt(model, prompt):
    assert torch.equal(steer(model, decay=ExponentialDecay(0.5))(**prompt).logits, steer(model)(**prompt).logits)
    with pytest.raises(ValueError, match="Pass prompt_length"):
        steer(model, tokens="generated")(**prompt)


def test_prompt_length_may_differ_by_row(model, prompt):
    steered, ids = steer(model, tokens="generated", decay=ExponentialDecay(0.5)), prompt.input_ids
    alone = [steered(ids, prompt_length=length).logits for length in (3, 9)]
    assert_close(steered(ids.repeat(2, 1), prompt_length=[3, 9]).logits, torch.cat(alone))


def test_a_users_own_loop_over_a_cache_keeps_count(model, prompt):
    steered, ids = steer(model, decay=ExponentialDecay(0.5)), prompt.input_ids
    cache = steered(ids[:, :10], prompt_length=8, use_cache=True).cache
    assert_close(
        steered(ids[:, 10:], cache=cache, prompt_length=8).logits,
        steered(ids, prompt_length=8).logits[:, 10:],
    )


def test_hidden_states_show_the_steering(model, prompt):
    plain = model(**prompt, output_hidden_states=True).hidden_states[1]
    shifted = steer(model, rule="add")(**prompt, output_hidden_states=True).hidden_states[1]
    assert_close(shifted, plain + make_vector().directions[0])


def test_gradients_flow_to_the_base(model, prompt):
    steer(model)(**prompt, labels=prompt.input_ids).loss.backward()
    assert model.model.embed_tokens.weight.grad.any()


@pytest.mark.parametrize("replaced", [[1], [0, 1, 2]])
@pytest.mark.parametrize("training", [False, True])
def test_blocks_replaced_after_wrapping_raise_instead_of_running_unsteered(model, prompt, replaced, training):
    steered = steer(model.train(training))
    for layer in replaced:
        model.model.layers[layer] = make_model().model.layers[layer]
    for call in (steered, partial(steered.generate, max_new_tokens=1)):
        with pytest.raises(RuntimeError, match=re.escape(f"ran without steering at blocks {replaced}")):
            call(**prompt)


def test_blocks_that_layerdrop_skips_are_no_fault(prompt):
    model = make_model("opt", layerdrop=0.5, ffn_dim=48, word_embed_proj_dim=32, dropout=0.0).train()
    steered = steer(model, layers=[1])
    assert len({steered(**prompt).logits.sum().item() for _ in range(12)}) > 2


@pytest.mark.parametrize("sample", [False, True])
def test_an_overflow_in_float16_is_reported(model, prompt, sample):
    steered = steer(model.half(), rule="add")
    assert steered.generate(**prompt, max_new_tokens=2, do_sample=sample).shape == (1, 16)
    with pytest.raises(ValueError, match="overflowed float16"):
        steered.generate(**prompt, max_new_tokens=2, do_sample=sample, steering_strength=1e5)
    with pytest.raises(ValueError, match="overflowed float16"):
        steered(**prompt, steering_strength=1e5)
    with pytest.raises(ValueError, match=r"In rows \[1\]"):
        steered.generate(prompt.input_ids.expand(3, -1), num_beams=2, max_new_tokens=2, steering_strength=[1, 1e5, 1])


def test_a_strength_that_would_overflow_float32_is_refused(model, prompt):
    with pytest.raises(ValueError, match="steering_strength must be finite and within"):
        steer(model)(**prompt, steering_strength=1e25)


@pytest.mark.parametrize("name", ["adapter_name", "prompt_lenght", "promt_length"])
def test_a_misspelt_option_is_named(model, prompt, name):
    with pytest.raises(TypeError, match=f"no {name}. Did you mean (adapter_names|prompt_length)"):
        steer(model)(**prompt, **{name: 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steering_strength": float("inf")}, "must be finite"),
        ({"steering_strength": [1, 2]}, "one per prompt"),
        ({"adapter_names": ["default"]}, "one name per prompt"),
        ({"adapter_names": ["default", "other", "__base__"]}, "no adapter 'other'"),
    ],
)
def test_bad_call_options_are_named(model, batch, options, message):
    steered = steer(model)
    for call in (steered, steered.generate):
        with pytest.raises(ValueError, match=message):
            call(**batch, **options)
