"""Readings from generation's own passes, against `score` on the same tokens."""

import threading

import pytest
import torch
from transformers import pipeline

from hf_icv import ProbeMonitor, fit_probe
from tests.support.concepts import as_chat, forcing, scores_so_far
from tests.support.tiny import CHAT_TEMPLATE, LABELS, STATEMENTS, assert_close, make_model, make_tokenizer, steer
from tests.support.watching import inputs_of

QUESTIONS = ["abc", "had a bad bed", "7777"]
REPLIES = ["abc def gha bcd efg hab7777 ef", "abc def gha bcd efg habc efg h", "a\n7777 abc def gha bcd efg hab"]
NEW = len(REPLIES[0])


@pytest.fixture
def tokenizer():
    tokenizer = make_tokenizer(chat=True)
    tokenizer.chat_template = CHAT_TEMPLATE.replace(" | trim", "")
    return tokenizer


@pytest.fixture
def probe(digits_probe):
    return digits_probe


def write(model, tokenizer, monitor, replies=REPLIES, **options):
    """The new tokens, which are made to be the `replies`."""
    chats = list(map(as_chat, QUESTIONS[: len(replies)]))
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    processors, criteria = [forcing(tokenizer, replies), *options.pop("after", ())], [monitor] if monitor else []
    output = model.generate(
        **inputs, max_new_tokens=NEW, logits_processor=processors, stopping_criteria=criteria, **options
    )
    return output[:, inputs["input_ids"].shape[1] :]


def expected(probe, model, tokenizer):
    return torch.stack([scores_so_far(probe, model, tokenizer, *each) for each in zip(QUESTIONS, REPLIES, strict=True)])


@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 4}]
)
@pytest.mark.parametrize("steered", [False, True])
def test_readings_equal_score_in_a_padded_batch_and_take_no_pass(model, tokenizer, probe, steered, options):
    model = steer(model, strength=0.3) if steered else model
    monitor, passes = ProbeMonitor(model, [probe]), inputs_of(model)
    write(model, tokenizer, None, **options)
    without = len(passes)
    with monitor:
        write(model, tokenizer, monitor, **options)
    assert len(passes) == 2 * without
    assert_close(monitor.readings["digits"][:, :-1], expected(probe, model, tokenizer)[:, :-1])
    assert monitor.readings["digits"][:, -1].isnan().all()


def test_a_row_stops_one_token_after_the_probe_fires_and_the_others_go_on(model, tokenizer, probe):
    flagged = expected(probe, model, tokenizer) >= probe.threshold
    first = [int(row.nonzero()[0]) if row.any() else None for row in flagged]
    assert first[0] is not None
    assert first[1] is None
    with ProbeMonitor(model, {"quiet": probe, "digits": probe}, stop=["digits"]) as monitor:
        new = write(model, tokenizer, monitor, eos_token_id=2)
    assert monitor.stopped_at == first
    for row, reply, at, readings in zip(new, REPLIES, first, monitor.readings["quiet"], strict=True):
        assert tokenizer.decode(row, skip_special_tokens=True) == reply[: None if at is None else at + 2]
        assert int(readings.isfinite().sum()) == (NEW - 1 if at is None else at + 1)


@pytest.mark.parametrize(("options", "read"), [({}, 3), ({"pad_token_id": 14}, 3), ({"eos_token_id": None}, NEW - 1)])
def test_readings_end_with_the_row_and_no_sooner(tokenizer, probe, options, read):
    model = make_model(eos_token_id=2)
    with ProbeMonitor(model, [probe]) as monitor:
        write(model, tokenizer, monitor, [f"abc</s>{REPLIES[1][4:]}", REPLIES[1]], **options)
    assert monitor.readings["digits"].isfinite().sum(dim=1).tolist() == [read, NEW - 1]


@pytest.mark.heavy
@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_pipeline_gives_a_row_for_each_chat(model, tokenizer, probe, batch_size):
    model.lm_head.weight.data[:7] = 0  # so that it writes no special token
    generate = pipeline("text-generation", model=model, tokenizer=tokenizer, max_new_tokens=6, do_sample=False)
    with ProbeMonitor(model, [probe]) as monitor:
        chats = generate(list(map(as_chat, QUESTIONS)), stopping_criteria=[monitor], batch_size=batch_size)
    for question, chat, readings in zip(QUESTIONS, chats, monitor.readings["digits"], strict=True):
        reply = chat[0]["generated_text"][-1]["content"]
        assert_close(readings[:5], scores_so_far(probe, model, tokenizer, question, reply)[:5])


def test_it_follows_a_streamers_thread_and_ignores_other_passes(model, tokenizer, probe):
    def runs_the_model(ids, scores):
        model(ids[:, -1:])
        return scores

    with ProbeMonitor(model, [probe]) as monitor:
        thread = threading.Thread(target=write, args=(model, tokenizer, monitor), kwargs={"after": [runs_the_model]})
        thread.start()
        thread.join()
        probe.score(model, tokenizer, QUESTIONS)
    assert_close(monitor.readings["digits"][:, :-1], expected(probe, model, tokenizer)[:, :-1])
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}])
def test_what_it_cannot_follow_is_refused(model, probe, prompt, options):
    with ProbeMonitor(model, [probe]) as monitor, pytest.raises(ValueError, match="beam search or assisted"):
        model.generate(**prompt, max_new_tokens=4, stopping_criteria=[monitor], **options)


@pytest.mark.filterwarnings("ignore:No layer beats chance")
def test_a_misuse_is_named(model, tokenizer, probe, prompt):
    monitor = ProbeMonitor(model, [probe], stop="digits")
    assert monitor.readings["digits"].shape == (0, 0)
    with pytest.raises(RuntimeError, match="only inside"):
        model.generate(**prompt, max_new_tokens=2, stopping_criteria=[monitor])
    with pytest.raises(RuntimeError, match="nothing was monitored"), monitor:
        model.generate(**prompt, max_new_tokens=2)
    with pytest.raises(ValueError, match="stop names 'digit'"):
        ProbeMonitor(model, [probe], stop=["digit"])
    with pytest.raises(ValueError, match="no two of one name"):
        ProbeMonitor(model, [probe, probe])
    with pytest.raises(ValueError, match="width 16"):
        ProbeMonitor(make_model(hidden_size=16), [probe])
    with pytest.raises(TypeError, match="not a Probe"):
        ProbeMonitor(model, [fit_probe(model, tokenizer, STATEMENTS, LABELS)])
