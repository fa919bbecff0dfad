"""What the engine does when a model cannot be batched, or a reply or its batch fails."""

import asyncio
from contextlib import closing

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_icv import SteeringConfig, SteeringVector
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.errors import Refusal
from hf_icv.serve.sampling import Sampling
from hf_icv.serve.transcript import Transcript
from tests.support.kinds import make_t5
from tests.support.tiny import WIDTH, make_model, make_tokenizer, make_vector

NEW = 8


def catalog_of(model, tokenizer=None):
    catalog = Catalog.of(model, tokenizer or make_tokenizer(), max_tokens=64)
    layout = catalog.steered.steering.layout
    catalog.steered.add_adapter("a", SteeringConfig(strength=0.3), make_vector(0, range(layout.depth), layout.width))
    return catalog


def serve(catalog, requests):
    """Whether it batched, and each request's text or error."""

    async def reply(engine, prompt, strengths):
        job = catalog.job(prompt, strengths, Sampling(temperature=0), max_new_tokens=NEW)
        return "".join([piece.text async for piece in engine.stream(job)])

    async def together(engine):
        return await asyncio.gather(*(reply(engine, *request) for request in requests), return_exceptions=True)

    with closing(Engine(catalog, max_requests=8)) as engine:
        return engine.batching, asyncio.run(together(engine))


def generated(catalog, prompt, strengths):
    inputs = catalog.tokenizer(prompt, return_tensors="pt")
    output = catalog.steered.generate(**inputs, steering_strength=strengths, max_new_tokens=NEW, do_sample=False)
    start = 0 if catalog.steered.config.is_encoder_decoder else inputs.input_ids.shape[1]
    return catalog.tokenizer.decode(output[0, start:], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("make", "batches"),
    [
        (lambda: [make_model("qwen3", head_dim=8)], True),
        (lambda: [make_model("mistral", sliding_window=4)], True),
        (lambda: [make_model("mamba")], False),
        (lambda: [make_model(attn_implementation="eager")], False),
        (make_t5, False),
    ],
    ids=["qwen3", "sliding window", "mamba", "eager", "t5"],
)
def test_a_model_is_batched_or_else_the_log_says_why(make, batches, caplog):
    catalog, requests = catalog_of(*make()), [("Once upon", {"a": 1}), ("Hi", {}), ("The soup was", {"a": -2})]
    assert serve(catalog, requests) == (batches, [generated(catalog, *request) for request in requests])
    assert ("take turns through generate" in caplog.text) != batches


def test_an_overflow_fails_its_own_request_alone(model):
    catalog = catalog_of(model)
    catalog.steered.add_adapter("huge", SteeringConfig(), SteeringVector({0: torch.full((WIDTH,), 3e38)}))
    _, (before, failed, after) = serve(catalog, [("Once", {"a": 1}), ("Twice", {"huge": 50}), ("Hi", {})])
    assert isinstance(failed, Refusal)
    assert "overflow" in str(failed)
    assert (before, after) == (generated(catalog, "Once", {"a": 1}), generated(catalog, "Hi", {}))


def test_replies_outlive_a_batch_that_crashes(model, caplog):
    catalog, requests, passes = catalog_of(model), [("Once", {"a": 1}), ("Hi", {})], []

    def crash(module, args, kwargs):
        passes.extend([None] * ("cu_seq_lens_q" in kwargs))
        if len(passes) == 6:
            passes.append(None)
            raise RuntimeError("out of luck")

    expected = [generated(catalog, *request) for request in requests]
    model.register_forward_pre_hook(crash, with_kwargs=True)
    assert serve(catalog, requests) == (True, expected)
    assert "run again alone" in caplog.text


def bytewise():
    backend = Tokenizer(
        models.BPE({byte: id for id, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@given(st.text("ab é語🙂", max_size=20), st.lists(st.text("abé🙂", min_size=1, max_size=3), max_size=1))
def test_a_transcript_splits_no_character_and_shows_no_stop_string(text, stops):
    tokenizer = bytewise()
    transcript, pieces = Transcript(tokenizer, tokenizer("語語").input_ids, stops), []
    for token in tokenizer(text).input_ids:
        if not transcript.stopped:
            pieces.append(transcript.add(token))
    assert "".join([*pieces, transcript.finish()]) == (text.partition(stops[0])[0] if stops else text)
