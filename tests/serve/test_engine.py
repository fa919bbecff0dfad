"""What the engine does when a model cannot be batched, or a reply or its batch fails."""

import asyncio
import json
import threading
from contextlib import closing

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast, WatermarkingConfig

from hf_icv import SteeringConfig, SteeringVector
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.errors import Refusal
from hf_icv.serve.job import Sampling
from hf_icv.serve.schema import CompletionRequest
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
@pytest.mark.heavy
def test_a_model_is_batched_or_else_the_log_says_why(make, batches, caplog):
    catalog, requests = catalog_of(*make()), [("Once upon", {"a": 1}), ("Hi", {}), ("The soup was", {"a": -2})]
    assert serve(catalog, requests) == (batches, [generated(catalog, *request) for request in requests])
    assert ("take turns through generate" in caplog.text) != batches


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.heavy
def test_an_overflow_fails_its_own_request_alone(model, dtype):
    catalog, largest = catalog_of(model.to(dtype)), torch.finfo(dtype).max / 2
    catalog.steered.add_adapter("huge", SteeringConfig(rule="add"), SteeringVector({0: torch.full((WIDTH,), largest)}))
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


def test_a_reply_that_leaves_its_batch_goes_on_from_what_was_sent(model):
    catalog, passes = catalog_of(model), []
    expected, sent = generated(catalog, "Once", {}), 3

    def round_otherwise(module, args, kwargs, output):
        """The batch fails after a few tokens, and alone those would have come out differently."""
        passes.append(batched := "cu_seq_lens_q" in kwargs)
        if batched and len(passes) > sent:
            raise RuntimeError("out of luck")
        if not batched and passes.count(False) <= sent:
            output.logits.neg_()

    async def reply():
        job = catalog.job("Once", {}, Sampling(temperature=0), max_new_tokens=NEW)
        return "".join([piece.text async for piece in engine.stream(job)])

    with closing(Engine(catalog, max_requests=1)) as engine:
        model.register_forward_hook(round_otherwise, with_kwargs=True)
        assert asyncio.run(reply()) == expected
    assert passes.count(True) == sent + 1


def test_a_generation_config_that_rules_a_token_out_is_obeyed(model):
    catalog = catalog_of(model)
    free = generated(catalog, "Once", {})
    model.generation_config.suppress_tokens = catalog.tokenizer(free[0]).input_ids
    assert serve(catalog, [("Once", {})])[1] == [generated(catalog, "Once", {})] != [free]


def test_a_watermark_that_replies_would_lack_is_refused(model):
    model.generation_config.watermarking_config = WatermarkingConfig()
    with pytest.raises(ValueError, match="watermarking_config"):
        catalog_of(model)


def test_requests_hold_places_while_they_are_prepared_and_large_ones_hold_up_no_others(model):
    go_on, begun = threading.Event(), []

    def read_slowly(body):
        begun.append(body)
        go_on.wait(60)

    async def crowd():
        large = [asyncio.create_task(engine.prepare(read_slowly, bytes(2**16))) for _ in range(39)]
        await asyncio.sleep(0)
        assert await engine.prepare(len, b"small") == 5
        last = asyncio.create_task(engine.prepare(read_slowly, bytes(2**16)))
        await asyncio.sleep(0)
        with pytest.raises(Refusal, match="queue is full"):
            await engine.prepare(len, b"small")
        last.cancel()  # its client leaves
        await asyncio.wait([last])
        assert (engine.running, len(begun) <= 1) == (39, True)
        go_on.set()
        await asyncio.gather(*large)

    with closing(Engine(catalog_of(model), max_requests=40, batching=False)) as engine:
        asyncio.run(crowd())
    assert (engine.running, len(begun)) == (0, 39)


def bytewise():
    backend = Tokenizer(
        models.BPE({byte: id for id, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def falling_back_to_bytes():
    """As Llama 2's does. It drops a text's first space, and spoils a whole run of bytes if one is out of place."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁": 256, "a": 257}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    backend.decoder = decoders.Sequence(list(steps))
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def transcribed(tokenizer, before, tokens, stops=()):
    transcript = Transcript(tokenizer, before, stops)
    return "".join([*(transcript.add(token) for token in tokens if not transcript.stopped), transcript.finish()])


@pytest.mark.parametrize("make", [bytewise, falling_back_to_bytes, ByT5Tokenizer])
@given(text=st.text("ab é語🙂", max_size=20), stops=st.lists(st.text("abé🙂", min_size=1, max_size=3), max_size=1))
@example(text=" 語語語語語🙂é", stops=[])
def test_a_transcript_splits_no_character_and_shows_no_stop_string(make, text, stops):
    tokenizer = make()
    before, tokens = tokenizer(["語語語", text], add_special_tokens=False).input_ids
    assert transcribed(tokenizer, before, tokens, stops) == (text.partition(stops[0])[0] if stops else text)


def test_a_stray_byte_costs_one_character_and_a_cut_prompt_is_not_repeated():
    tokenizer, (first, *others) = falling_back_to_bytes(), "語".encode()
    assert transcribed(tokenizer, [], [ord("\n"), first, 256, 257]) == "\n\N{REPLACEMENT CHARACTER} a"
    assert transcribed(tokenizer, [257, first], [*others, 256, 257]) == " a"


def test_a_long_run_of_tokens_that_each_end_within_a_character_is_whole():
    class Straddling:
        """Each token is the end of one character and the start of the next, as in a byte-level BPE."""

        pieces = (b"\xe8", *[b"\xaa\x9e\xe8"] * 9, b"\xaa\x9e")

        def decode(self, ids, **options):
            return b"".join(self.pieces[token] for token in ids).decode(errors="replace")

    assert transcribed(Straddling(), [], range(11)) == "語" * 10


def test_an_adapter_may_be_named_like_a_field_of_the_request(model):
    catalog = catalog_of(model)
    catalog.steered.add_adapter("n", SteeringConfig(), make_vector())
    body = {"model": "n", "prompt": "Hi", "n": 1, "steering": {"n": 1}}
    assert CompletionRequest.read(catalog, json.dumps(body).encode())[1][0].strengths == {"n": 1}
