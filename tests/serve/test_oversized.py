"""What is far too long is refused with little of it read, and what fits is never refused."""

import asyncio
import json
from contextlib import closing

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.errors import Refusal
from hf_icv.serve.playground.conversation import Conversation
from hf_icv.serve.playground.workshop import Fit, Workshop
from hf_icv.serve.sampling import Sampling
from hf_icv.serve.schema import ChatRequest, CompletionRequest
from tests.support.concepts import as_chat
from tests.support.tiny import make_model, make_tokenizer

LIMIT = 256
MEGABYTE = "Some words" * 10**5
WITHOUT_THOUGHTS = "{% for message in messages %}{{ message.content.split('</think>')[-1] | trim }}{% endfor %}"


@pytest.fixture
def catalog(model):
    return Catalog.of(model, make_tokenizer(chat=True))


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that a tokenizer is given. It fails at once when they add up to a twentieth of 1 MB."""
    lengths, call = [], PreTrainedTokenizerFast.__call__

    def counting(self, text, *args, **kwargs):
        lengths.extend(map(len, [text] if isinstance(text, str) else text))
        assert sum(lengths) < 50_000
        return call(self, text, *args, **kwargs)

    monkeypatch.setattr(PreTrainedTokenizerFast, "__call__", counting)
    return lengths


def finish(steps):
    async def run():
        async for _ in steps:
            pass

    asyncio.run(run())


def parse(**fields):
    kind = ChatRequest if "messages" in fields else CompletionRequest
    return kind.parse(json.dumps({"model": "__base__", **fields}).encode())


@pytest.mark.parametrize(
    "fields",
    [{"prompt": MEGABYTE}, {"messages": as_chat(MEGABYTE)}, {"messages": as_chat(MEGABYTE[:1000]) * 1000}],
    ids=["a completion", "a chat", "many short turns"],
)
def test_a_request_is_refused_from_its_start(catalog, tokenized, fields):
    with pytest.raises(Refusal, match=f"has more than {LIMIT} tokens") as refused:
        parse(**fields).job(catalog)
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", *fields)
    assert tokenized


def test_the_playgrounds_chat_is_refused_from_its_start_and_counts_against_the_queue(catalog, tokenized):
    with closing(Engine(catalog, max_requests=1, batching=False)) as engine:
        with pytest.raises(Refusal, match=f"has more than {LIMIT} tokens"):
            finish(Conversation().ask(catalog, engine, MEGABYTE, "", {}))
        engine.running = 1
        with pytest.raises(Refusal, match="queue is full"):
            finish(Conversation().ask(catalog, engine, MEGABYTE, "", {}))


def test_the_fit_form_is_refused_from_its_start(catalog, tokenized, tmp_path):
    workshop = Workshop(catalog, tmp_path)
    (file := tmp_path / "pairs.jsonl").write_text(
        json.dumps({"prompt": as_chat(MEGABYTE, "Be kind."), "source": "No", "target": "Yes"})
    )
    for what, steps in (
        ("The instruction", workshop.from_instruction(Fit(), MEGABYTE)),
        ("Pair 2", workshop.from_table(Fit(), [["", "No", "Yes"], ["", "No", MEGABYTE]], True)),
        ("Pair 1", workshop.from_file(Fit(), str(file), True)),
    ):
        with pytest.raises(Refusal, match=f"{what} has more than the {LIMIT} tokens"):
            finish(steps)


@pytest.mark.parametrize(
    "fields",
    [{"prompt": [True] * 999}, {"messages": [{"role": "user", "content": [{}] * 30}] * 30}],
    ids=["tokens", "parts"],
)
def test_the_faults_of_a_long_list_are_not_all_collected(fields):
    with pytest.raises(Refusal) as refused:
        parse(**fields)
    assert refused.value.__context__.error_count() < 10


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
