"""What is far too long is refused with little of it read, and what fits is never refused."""

import asyncio
import json
import tracemalloc
from contextlib import aclosing, closing

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.errors import Refusal
from hf_icv.serve.job import Sampling
from hf_icv.serve.playground.conversation import Conversation
from hf_icv.serve.playground.pairs import Upload
from hf_icv.serve.playground.workshop import Workshop
from hf_icv.serve.schema import ChatRequest, CompletionRequest
from tests.support.concepts import as_chat
from tests.support.tiny import make_model, make_tokenizer

LIMIT = 256
WORDS, UNREADABLE = "Some words", "語"
MEGABYTE = WORDS * 2_000 + UNREADABLE + WORDS * 98_000
WITHOUT_THOUGHTS = "{% for message in messages %}{{ message.content.split('</think>')[-1] | trim }}{% endfor %}"


@pytest.fixture
def catalog(model):
    """Its tokenizer fails on `UNREADABLE`, so a text that has it can be refused only from what comes before."""
    tokenizer = make_tokenizer(chat=True)
    tokenizer.backend_tokenizer.model.unk_token = "none"
    with pytest.raises(Exception, match="Missing"):
        tokenizer(UNREADABLE)
    return Catalog.of(model, tokenizer)


def read(catalog, **fields):
    kind = ChatRequest if "messages" in fields else CompletionRequest
    return kind.read(catalog, json.dumps({"model": "__base__", **fields}).encode())


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": MEGABYTE},
        {"messages": as_chat(MEGABYTE)},
        {"messages": as_chat(WORDS * 100) * 20 + as_chat(UNREADABLE + WORDS * 100) * 980},
    ],
    ids=["a completion", "a chat", "many short turns"],
)
def test_a_request_is_refused_from_its_start(catalog, fields):
    with pytest.raises(Refusal, match=f"has more than {LIMIT} tokens") as refused:
        read(catalog, **fields)
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", *fields)


def test_the_playgrounds_chat_is_refused_from_its_start_and_counts_against_the_queue(catalog):
    async def ask(engine):
        with pytest.raises(Refusal, match=f"has more than {LIMIT} tokens"):
            await anext(Conversation().ask(catalog, engine, MEGABYTE, "", {}))
        async with aclosing(engine.stream(catalog.job(WORDS, {}, Sampling()))) as another_reply:
            await anext(another_reply)
            with pytest.raises(Refusal, match="queue is full"):
                await anext(Conversation().ask(catalog, engine, MEGABYTE, "", {}))

    with closing(Engine(catalog, max_requests=1, batching=False)) as engine:
        asyncio.run(ask(engine))


def test_the_fit_form_is_refused_from_its_start(catalog, tmp_path):
    workshop = Workshop(catalog, tmp_path)
    (file := tmp_path / "pairs.jsonl").write_text(
        json.dumps({"prompt": as_chat(MEGABYTE, "Be kind."), "source": "No", "target": "Yes"})
    )
    for what, make in (
        ("The instruction", lambda: workshop.from_instruction(MEGABYTE)),
        ("Pair 2", lambda: workshop.from_table([["", "No", "Yes"], ["", "No", MEGABYTE]], True)),
        ("Pair 1", lambda: workshop.from_file(Upload(str(file)), True)),
    ):
        with pytest.raises(Refusal, match=f"{what} has more than the {LIMIT} tokens"):
            make()


@pytest.mark.parametrize(
    "fields",
    [{"prompt": [True] * 20_000}, {"messages": [{"role": "user", "content": [{}] * 20_000}]}],
    ids=["tokens", "parts"],
)
def test_a_long_list_of_faults_is_refused_in_little_memory(catalog, fields):
    tracemalloc.start()
    try:
        with pytest.raises(Refusal):
            read(catalog, **fields)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 6 * 2**20


def with_long_tokens():
    """A run of 256 spaces is one token, and so is a word of 256 letters, which falls into its letters if it is cut."""
    runs, word = [" " * 2**power for power in range(9)], "a" * 256
    vocabulary = {token: id for id, token in enumerate([*runs, "a", "b", word])}
    backend = Tokenizer(models.BPE(vocabulary, [(run, run) for run in runs[:-1]], ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Split("b", "isolated")
    backend.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=WITHOUT_THOUGHTS)


@pytest.mark.parametrize(
    ("prompt", "count"),
    [
        (" " * 256 * 255, 255),
        (("a" * 256 + "b") * 127 + "b", 255),
        ("b" + " " * 500_000 + "<mask>", 2),
        (as_chat("b" + " " * 500_000), 1),
        ([*as_chat("b"), {"role": "assistant", "content": "ab" * 50_000 + "</think>b"}, *as_chat("b")], 3),
    ],
    ids=["spaces", "long words", "swallowed spaces", "trimmed spaces", "dropped thoughts"],
)
def test_a_long_text_of_few_tokens_is_taken(prompt, count):
    catalog = Catalog.of(make_model(), with_long_tokens())
    assert len(catalog.job(prompt, {}, Sampling()).prompt) == count
