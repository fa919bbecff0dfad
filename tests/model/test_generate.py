"""Every way of generating gives the logits of one teacher-forced pass, which test_forward checks."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier, Thread

import pytest
import torch
from transformers import DynamicCache, GenerationConfig, LogitsProcessor, TextIteratorStreamer

from hf_icv import ExponentialDecay, LambdaDecay, LinearDecay, SteeringConfig, StepDecay
from tests.support.tiny import assert_close, assert_differs, generate, make_model, make_vector, steer

DECAY = ExponentialDecay(0.7)


def teacher_forced(steered, sequences, width, **options):
    return steered(sequences[:, :-1], prompt_length=width, **options).logits[:, width - 1 :]


def row(tokenizer, text):
    return tokenizer([text], return_tensors="pt")


@pytest.mark.parametrize("tokens", ["all", "generated"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"do_sample": True},
        {"prompt_lookup_num_tokens": 3},
        {"prefill_chunk_size": 4},
        {"cache_implementation": "static"},
        {"cache_implementation": "static", "prefill_chunk_size": 4},
    ],
    ids=str,
)
def test_decay_follows_position_in_every_decoding_mode(model, prompt, tokens, options):
    steered = steer(model, tokens=tokens, decay=DECAY)
    for _ in range(2):  # a second call starts afresh
        sequences, logits = generate(steered, prompt, 10, **options)
        assert_close(logits, teacher_forced(steered, sequences, 14))
    assert_differs(logits, teacher_forced(steer(model, tokens=tokens), sequences, 14))
    if "do_sample" not in options:
        assert torch.equal(sequences, generate(steered, prompt, 10)[0])


@pytest.mark.parametrize("assistant", ["other", "steered other", "own base"])
def test_assisted_decoding_equals_plain_decoding(model, prompt, assistant):
    steered = steer(model, decay=DECAY)
    helper = {"other": make_model(seed=1), "steered other": steer(make_model()), "own base": model}[assistant]
    assert_close(generate(steered, prompt, 10, assistant_model=helper)[1], generate(steered, prompt, 10)[1])


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("tokens", ["all", "generated"])
def test_a_padded_batch_equals_single_prompts(tokenizer, texts, batch, model_type, tokens):
    steered = steer(make_model(model_type), tokens=tokens, decay=DECAY)
    alone = [generate(steered, row(tokenizer, text))[1] for text in texts]
    assert_close(generate(steered, batch)[1], torch.cat(alone))


def test_a_decay_in_logits_processor_replaces_the_configs_for_one_call(model, prompt):
    steered, processors = steer(model, decay=StepDecay(1)), [DECAY]
    for _ in range(2):
        actual = generate(steered, prompt, logits_processor=processors)[1]
        assert torch.equal(actual, generate(steer(model, decay=DECAY), prompt)[1])
    assert processors == [DECAY]
    assert_differs(generate(steered, prompt)[1], actual)


def test_a_users_own_decay_works_beside_their_other_processors(model, prompt):
    class Ramp(LambdaDecay):
        def factor(self, step):
            return (1 - step / 4).clamp_min(0)

    class Only7(LogitsProcessor):
        def __call__(self, input_ids, scores):
            return scores.index_fill(1, torch.tensor([7]), 1e9)

    sequences, logits = generate(steer(model), prompt, logits_processor=[Ramp(), Only7()])
    assert sequences[0, 14:].tolist() == [7] * 6
    assert_close(logits, teacher_forced(steer(model, decay=LinearDecay(4)), sequences, 14))


def test_a_processor_that_calls_the_base_model_gets_it_unsteered(model, prompt):
    seen = []

    def contrast(input_ids, scores):
        seen.append(model(input_ids).logits)
        return scores

    steered = steer(model, decay=DECAY)
    sequences, logits = generate(steered, prompt, logits_processor=[contrast])
    assert torch.equal(seen[-1], model(sequences[:, :-1]).logits)
    assert torch.equal(logits, generate(steered, prompt)[1])


def test_inputs_embeds_equal_input_ids(model, batch):
    steered = steer(model, tokens="generated", decay=DECAY)
    embedded = {
        "inputs_embeds": model.get_input_embeddings()(batch.input_ids),
        "attention_mask": batch.attention_mask,
    }
    assert_close(generate(steered, embedded)[1], generate(steered, batch)[1])


def test_generation_from_nothing_or_by_position(model):
    steered = steer(model, decay=DECAY)
    sequences, logits = generate(steered, {})
    assert_close(logits, teacher_forced(steered, sequences, 1))
    assert torch.equal(steered.generate(sequences[:, :1], GenerationConfig(max_new_tokens=6)), sequences)


@pytest.mark.parametrize("resend_history", [True, False])
def test_a_carried_over_cache_keeps_its_steering_and_the_decay_restarts(model, prompt, resend_history):
    steered, cache = steer(model, decay=DECAY), DynamicCache(config=model.config)
    first = steered.generate(**prompt, max_new_tokens=4, cache=cache)
    history = torch.cat([first, prompt.input_ids[:, :3]], dim=1)
    inputs = {
        "input_ids": history if resend_history else history[:, 17:],
        "attention_mask": torch.ones_like(history),
    }
    sequences, logits = generate(steered, inputs, cache=cache)

    whole = torch.cat([history, sequences[:, -6:-1]], dim=1)
    earlier = steered(whole[:, :17], prompt_length=14, use_cache=True).cache
    assert_close(logits, steered(whole[:, 17:], cache=earlier, prompt_length=21).logits[:, -6:])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
    ],
    ids=str,
)
def test_each_row_of_a_mixed_batch_equals_that_prompt_alone(model, tokenizer, texts, batch, options):
    steered = steer(model, decay=DECAY)
    steered.add_adapter("other", SteeringConfig(layers=[1], tokens="generated"), make_vector(1))
    mixed = {"adapter_names": ["other", "__base__", "default"], "steering_strength": [2.0, 1.0, -0.5]}
    singles = [
        steer(model, 1, strength=2, layers=[1], tokens="generated"),
        model,
        steer(model, strength=-0.5, decay=DECAY),
    ]
    alone = [generate(single, row(tokenizer, text), **options)[1] for single, text in zip(singles, texts, strict=True)]
    assert_close(generate(steered, batch, **mixed, **options)[1], torch.cat(alone))


def test_eight_threads_each_get_their_own_strength_and_the_base_stays_unsteered(model, prompt):
    steered = steer(model, decay=DECAY)
    calls = [(steered, {"steering_strength": strength}) for strength in (-2, -1, -0.5, 0.3, 0.5, 1, 2, 3)]
    calls.append((model, {}))
    expected = [generate(runner, prompt, **options)[1] for runner, options in calls]
    barrier = Barrier(len(calls), timeout=60)

    def meet(*_):
        barrier.wait()  # so that every thread is inside a forward pass at once

    with model.model.layers[1].register_forward_pre_hook(meet), ThreadPoolExecutor(len(calls)) as pool:
        actual = list(pool.map(lambda call: generate(call[0], prompt, **call[1])[1], calls))
    assert_close(torch.stack(actual), torch.stack(expected))


def test_streaming_from_a_thread_is_steered(model, tokenizer, prompt):
    steered, streamer = steer(model, decay=DECAY), TextIteratorStreamer(tokenizer, timeout=60)
    Thread(target=steered.generate, kwargs={**prompt, "max_new_tokens": 8, "streamer": streamer}).start()
    expected = tokenizer.decode(generate(steered, prompt, 8)[0][0])
    assert "".join(streamer) == expected != tokenizer.decode(generate(model, prompt, 8)[0][0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_implementation": "paged"}, "paged"),
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"generation_config": GenerationConfig(guidance_scale=2.0)}, "guidance_scale"),
        ({"token_healing": True}, "token_healing"),
        ({"logits_processor": [DECAY, DECAY]}, "2 decays"),
    ],
)
def test_what_cannot_be_steered_raises(model, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        steer(model, decay=DECAY).generate(**prompt, **options)


def test_a_failed_call_leaves_the_base_unsteered(model, prompt):
    before, steered = model(**prompt).logits, steer(model)
    with pytest.raises(ValueError, match="nonsense"):
        steered.generate(**prompt, nonsense=1)
    assert torch.equal(model(**prompt).logits, before)
