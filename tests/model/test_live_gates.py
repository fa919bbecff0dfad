"""Gates that are read from a call's own passes, against a plain hook."""

import copy
import math

import pytest
import torch
from transformers import ContinuousBatchingConfig, DynamicCache, GenerationConfig

from hf_icv import SteeredModelForCausalLM, SteeringConfig, fit_concept_probe
from tests.support.concepts import as_chat, forcing, scores_so_far, texts_and_labels
from tests.support.tiny import CHAT_TEMPLATE, VOCABULARY, assert_close, generate, make_tokenizer, make_vector, steer
from tests.support.watching import inputs_of

QUESTIONS = ["abc", "had a bad bed", "abc 7777 def"]
REPLIES = [f"abc def gha bcd efg ha{end}" for end in ("ab cd7777 ef", "abcd efg hab", "abc abc abcd")]  # two spans
NEW = len(REPLIES[0])


@pytest.fixture
def tokenizer():
    tokenizer = make_tokenizer(chat=True)
    tokenizer.chat_template = CHAT_TEMPLATE.replace(" | trim", "")
    return tokenizer


@pytest.fixture
def live(saved_model, digits_probe):
    steered = steer(saved_model, rule="add")
    steered.set_gate(digits_probe, 0.5, live=True)
    return steered


def encode(tokenizer, questions):
    chats = list(map(as_chat, questions))
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")


def hooked_logits(model, tokenizer, probe, question, reply):
    """For the reply's tokens, with the vector added after the first token up to which `score` flags. And that place."""
    chat = [*as_chat(question), {"role": "assistant", "content": reply}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"][:, :-2]
    asked = probe.score(model, tokenizer, [as_chat(question[: end + 1]) for end in range(len(question))])
    scores = dict(enumerate(asked, start=2))  # after <s><user>
    scores |= dict(
        enumerate(scores_so_far(probe, model, tokenizer, question, reply, None), start=ids.shape[1] - len(reply))
    )
    fired = next((at for at, score in scores.items() if score >= 0.5), None)
    acts = torch.arange(ids.shape[1])[:, None] > (ids.shape[1] if fired is None else fired)
    handles = [
        model.model.layers[layer].register_forward_hook(lambda module, args, out, v=vector: out + acts * v)
        for layer, vector in make_vector().directions.items()
    ]
    logits = model(ids).logits[0, -len(reply) - 1 : -1]
    for handle in handles:
        handle.remove()
    return logits, None if fired is None else fired - (ids.shape[1] - len(reply))


@pytest.mark.parametrize("options", [{}, {"use_cache": False}])
def test_a_live_gate_acts_from_the_token_after_the_one_that_fires(live, model, tokenizer, digits_probe, options):
    pairs = zip(QUESTIONS, REPLIES, strict=True)
    expected, fired = zip(*(hooked_logits(model, tokenizer, digits_probe, *pair) for pair in pairs), strict=True)
    assert (24 < fired[0] < NEW - 2, fired[1], fired[2] < 0) == (True, None, True)

    inputs = encode(tokenizer, QUESTIONS)
    ids, logits = generate(live, inputs, NEW, logits_processor=[forcing(tokenizer, REPLIES)], **options)
    assert_close(logits, torch.stack(expected), 1e-3)
    assert_close(live(ids, ids != 0).logits[:, -NEW - 1 : -1], torch.stack(expected), 1e-3)


def test_later_spans_count_less_wherever_they_are_read(saved_model, model, tokenizer, digits_probe):
    def having(discount):
        probe = copy.copy(digits_probe)
        probe.stored = probe.stored.having(discount=discount)
        return probe

    chat = [*as_chat(QUESTIONS[0]), {"role": "assistant", "content": REPLIES[0]}]  # the sevens are in the third span
    plain, usual = (float(each.score(model, tokenizer, [chat]).logit()) for each in (having(0.0), digits_probe))
    assert usual == pytest.approx(plain - 0.5 * math.log(3), abs=1e-2)

    # A gate that ranked that span second, or fourth, would get one of these wrong.
    steered, inputs, seen = steer(saved_model, rule="add"), encode(tokenizer, QUESTIONS[:1]), []
    for rank in (2.5, 3.5):
        steered.set_gate(probe := having(plain / math.log(rank)), 0.5, live=True)
        expected, fired = hooked_logits(model, tokenizer, probe, QUESTIONS[0], REPLIES[0])
        assert_close(
            generate(steered, inputs, NEW, logits_processor=[forcing(tokenizer, REPLIES[:1])])[1][0], expected, 1e-3
        )
        seen.append(fired is not None)
    assert seen == [False, True]


@pytest.mark.parametrize("length", [5, 20, 25, 30])
def test_a_plain_texts_last_span_goes_on_in_the_reply(live, model, tokenizer, length):
    inputs = tokenizer([("abc def gha " * 3)[:length]], return_tensors="pt")
    ids, logits = generate(live, inputs, 12, logits_processor=[forcing(tokenizer, ["ab cd7777 ef"])])
    assert_close(logits, live(ids).logits[:, -13:-1], 1e-3)
    assert not torch.allclose(logits, model(ids).logits[:, -13:-1], atol=0.1)


def test_each_sample_opens_it_for_itself_and_it_is_saved(live, model, tokenizer, digits_probe, tmp_path):
    live.save_pretrained(tmp_path)
    assert "after a token of the prompt or the reply" in (tmp_path / "README.md").read_text()
    options = {"do_sample": True, "num_return_sequences": 2, "logits_processor": [forcing(tokenizer, REPLIES[:2])]}
    _, logits = generate(SteeredModelForCausalLM.from_pretrained(tmp_path), encode(tokenizer, ["abc"]), NEW, **options)
    for row, reply in zip(logits, REPLIES, strict=False):
        assert_close(row, hooked_logits(model, tokenizer, digits_probe, "abc", reply)[0], 1e-3)
    with pytest.raises(ValueError, match="live gate cannot follow beam search"):
        generate(live, encode(tokenizer, ["abc"]), num_beams=2)


@pytest.mark.heavy
def test_each_request_of_a_continuous_batch_opens_it_for_itself(live, model, tokenizer, digits_probe):
    seen = {question: [] for question in QUESTIONS}

    def processor(question, reply):
        def force(ids, scores):
            seen[question].append(scores[0].clone())
            return torch.eye(scores.shape[1])[VOCABULARY[reply[len(seen[question]) - 1]]][None]

        return force

    settings = (
        GenerationConfig(do_sample=False, eos_token_id=-1),
        True,
        None,
        ContinuousBatchingConfig(256, 8, max_batch_tokens=16),
    )
    with live.continuous_batching_context_manager(*settings) as manager:
        for question, reply in zip(QUESTIONS, REPLIES, strict=True):
            ids = encode(tokenizer, [question])["input_ids"][0].tolist()
            manager.add_request(ids, max_new_tokens=NEW, logits_processor=[processor(question, reply)])
        assert all(manager.get_result(timeout=60).error is None for _ in QUESTIONS)
    for question, reply in zip(QUESTIONS, REPLIES, strict=True):
        assert_close(
            torch.stack(seen[question]), hooked_logits(model, tokenizer, digits_probe, question, reply)[0], 1e-3
        )


@pytest.mark.parametrize(
    ("layers", "options", "extra"),
    [
        ([1, 2], {}, False),
        ([1, 2], {"num_beams": 2}, False),
        ([0, 1], {}, True),
        ([2], {"prefill_chunk_size": 4}, True),
    ],
)
def test_a_gate_below_the_steered_blocks_needs_no_pass_of_its_own(model, tokenizer, layers, options, extra):
    probe = fit_concept_probe(model, tokenizer, *texts_and_labels(80), name="digits", layers=[0])
    opens = (probe.score(model, tokenizer, map(as_chat, QUESTIONS)) >= 0.5).float()
    assert opens.tolist() == [0, 0, 1]
    steered, inputs = (
        SteeredModelForCausalLM(model, SteeringConfig(layers=layers), make_vector()),
        encode(tokenizer, QUESTIONS),
    )
    passes = inputs_of(model)
    expected = generate(steered, inputs, steering_strength=opens, **options)
    without = len(passes)
    steered.set_gate(probe, 0.5)
    assert all(map(torch.equal, generate(steered, inputs, **options), expected))
    assert (len(passes) > 2 * without) == extra


def test_such_a_gate_still_reads_the_part_of_a_prompt_that_is_in_a_cache(model, tokenizer, digits_probe):
    steered, inputs = steer(model, layers=[digits_probe.layer + 1]), encode(tokenizer, QUESTIONS[2:])

    def after_a_cache():
        model(inputs["input_ids"][:, :-1], cache=(cache := DynamicCache()), use_cache=True)
        return generate(steered, inputs, cache=cache)[1]

    expected = after_a_cache()
    steered.set_gate(digits_probe, 0.5)
    assert torch.equal(after_a_cache(), expected)
