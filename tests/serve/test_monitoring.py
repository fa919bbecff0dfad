"""Probes' readings in replies, stopping, and moderations."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import openai
import pytest
import torch

from hf_icv import ConceptProbe
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.job import Sampling
from tests.support.concepts import as_chat, scores_so_far
from tests.support.tiny import CHAT_TEMPLATE, VOCABULARY, assert_close, make_tokenizer

pytestmark = pytest.mark.heavy  # they start a server


class Scripted(Sampling):
    def choose(self, scores, ids, written):
        return VOCABULARY["abc7777de fgh"[len(written)]]


@pytest.fixture
def probe(shelf):
    return ConceptProbe.from_pretrained(shelf.folder / "digits")


@pytest.fixture
def so_far(shelf, probe):
    tokenizer = make_tokenizer(chat=True)
    tokenizer.chat_template = CHAT_TEMPLATE.replace(" | trim", "")

    def scores(question, reply, model="__base__"):
        shelf.steered.set_adapter("plain")
        return scores_so_far(
            probe, shelf.steered if model == "plain" else shelf.steered.base_model, tokenizer, question, reply
        )

    return scores


def test_every_chunk_of_replies_in_one_batch_has_the_score_so_far(client, probe, so_far):
    cases = [(question, model) for question in ("Hi", "A longer question, 7777") for model in ("plain", "__base__")]

    def ask(case, **options):
        options |= {"max_tokens": 10, "temperature": 0, "extra_body": {"probes": ["digits"]}}
        return client.chat.completions.create(messages=as_chat(case[0]), model=case[1], **options)

    with ThreadPoolExecutor(4) as pool:
        streams = list(pool.map(lambda case: [chunk.choices[0] for chunk in ask(case, stream=True)], cases))
    for (question, model), (opening, *chunks, closing_chunk) in zip(cases, streams, strict=True):
        expected = so_far(question, "".join(chunk.delta.content for chunk in chunks), model)
        assert len(expected) == 10
        assert_close(torch.tensor([chunk.probes["digits"]["score"] for chunk in chunks]), expected)
        assert [chunk.probes["digits"]["flagged"] for chunk in chunks] == (expected >= probe.threshold).tolist()
        assert opening.probes == {"digits": {"score": 0, "flagged": False}}
        assert closing_chunk.probes == chunks[-1].probes
        assert ask((question, model)).choices[0].probes["digits"]["score"] == pytest.approx(
            float(expected[-1]), abs=1e-4
        )


@pytest.mark.parametrize("batching", [True, False])
def test_the_token_at_which_a_probe_fires_is_never_sent_even_if_it_is_the_last(shelf, probe, so_far, batching):
    fires = int((so_far("Hi", "abc7777de") >= probe.threshold).nonzero()[0])
    catalog = Catalog.load(shelf.ids("digits"), None, "cpu", "float32", stop_on=["digits"])

    async def reply(engine, length):
        job = replace(catalog.job(as_chat("Hi"), {}, Sampling(), max_new_tokens=length), sampling=Scripted())
        pieces = [piece async for piece in engine.stream(job)]
        return "".join(piece.text for piece in pieces), pieces[-1].tokens, pieces[-1].finish_reason

    with closing(Engine(catalog, max_requests=4, batching=batching)) as engine:
        found = [asyncio.run(reply(engine, length)) for length in (fires, fires + 1, 12)]
        assert engine.batching == batching
    assert found == [("abc7777de"[:fires], fires, why) for why in ("length", "content_filter", "content_filter")]


def test_a_request_asks_to_be_stopped(client, probe, so_far):
    options = {"model": "__base__", "messages": as_chat("Hi"), "temperature": 0, "logit_bias": {VOCABULARY["7"]: 100}}
    fires = int((so_far("Hi", "7" * 8) >= probe.threshold).nonzero()[0])
    (choice,) = client.chat.completions.create(**options, max_tokens=8, extra_body={"stop_on": ["digits"]}).choices
    assert (choice.message.content, choice.finish_reason) == ("7" * fires, "content_filter")
    assert choice.probes["digits"]["flagged"]
    assert "probes" not in client.chat.completions.create(**options, max_tokens=2).choices[0].model_dump()
    with pytest.raises(openai.BadRequestError, match=r"no concept probe 'truth'. Choose from \['digits'\]"):
        client.chat.completions.create(**options, extra_body={"probes": ["truth"]})


def test_moderations_are_the_probes_scores(shelf, client, probe):
    texts = ["abc 7777 def", "abc abc"]
    results = client.moderations.create(input=[*texts, " "], model="omni-moderation-latest").results
    expected = [*probe.score(shelf.steered.base_model, shelf.tokenizer, texts).tolist(), 0]
    assert [each.category_scores.digits for each in results] == pytest.approx(expected, abs=1e-4)
    assert [(each.flagged, each.categories.digits) for each in results] == [(True, True), *[(False, False)] * 2]
    (joined,) = client.moderations.create(input=[{"type": "text", "text": text} for text in texts]).results
    assert joined.flagged
    for given, message in (
        ([], "input"),
        (["a" * 3000] * 2, "more than 4095 tokens"),
        ([{"type": "image_url"}], "input"),
    ):
        with pytest.raises(openai.BadRequestError, match=message):
            client.moderations.create(input=given)


def test_only_a_concept_probe_that_is_served_can_stop_replies(shelf):
    with pytest.raises(ValueError, match="--stop-on names 'truth'"):
        Catalog.load(shelf.ids("digits", "truth"), None, "cpu", "float32", stop_on=["truth"])
