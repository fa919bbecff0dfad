"""The playground's parts that need no browser."""

import asyncio
import zipfile
from contextlib import aclosing, closing
from dataclasses import replace

import pytest

from hf_icv import fit_probe
from hf_icv.evaluation.preview import Sight
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.errors import Refusal
from hf_icv.serve.job import Sampling
from hf_icv.serve.marks import THOUGHT
from hf_icv.serve.playground.collection import MOST_EACH, Collection
from hf_icv.serve.playground.conversation import STEERED, Conversation, Exchange
from hf_icv.serve.playground.fit import Fit
from hf_icv.serve.playground.markup import final_readings
from hf_icv.serve.playground.pairs import Columns, Upload
from hf_icv.serve.playground.workshop import Workshop
from tests.support.templates import QWEN3_KIND
from tests.support.tiny import LABELS, STATEMENTS, make_tokenizer, steer


def test_adapters_make_room_come_back_and_keep_their_names(model, tokenizer, tmp_path):
    served = Catalog.of(model, tokenizer).steered
    collection, adapter = Collection(served, tmp_path / "kept", tmp_path / "downloads", kept=1), steer(model)
    collection.save(older := collection.new("me", "Very loud"), adapter)
    collection.save(newer := collection.new("me", ""), adapter)
    for made in (older, newer, older):
        collection.load(made)
        assert list(served.steering_config) == [made.key]
    assert "my-adapter-1/config.json" in zipfile.ZipFile(collection.archive(newer)).namelist()
    assert collection.of("you") == []
    assert collection.new("you", "Very loud").key != older.key

    for name, cause in {"very LOUD": "already have", "../up": "A name has", "x" * 41: "A name has"}.items():
        with pytest.raises(Refusal, match=cause):
            collection.new("me", name)
    collection.delete(older)
    with pytest.raises(Refusal, match="cannot be loaded"):
        collection.load(older)
    for _ in range(MOST_EACH - 1):
        collection.save(collection.new("me", ""), adapter)
    with pytest.raises(Refusal, match="which is the limit"):
        collection.new("me", "")


def test_replies_go_on_when_their_page_has_gone(model, tokenizer):
    catalog, conversation = Catalog.of(model, tokenizer), Conversation()

    async def leave_and_come_back(engine):
        async with aclosing(conversation.ask(catalog, engine, "Once", "", {"max_tokens": 8})) as page:
            await anext(page)
        async for _ in conversation.follow():
            pass

    with closing(Engine(catalog, max_requests=2, batching=False)) as engine:
        asyncio.run(leave_and_come_back(engine))
    assert all(each.pieces[-1].finish_reason for each in conversation.exchanges[0].answers)


def test_a_thought_is_kept_apart_from_the_reply_and_from_later_prompts(model, monkeypatch):
    tokenizer = make_tokenizer(chat=True)
    tokenizer.chat_template = QWEN3_KIND
    catalog, conversation = Catalog.of(model, tokenizer), Conversation()
    tokens = tokenizer("<think>Hm.</think> Yes.", add_special_tokens=False).input_ids
    monkeypatch.setattr(Sampling, "choose", lambda self, scores, ids, written: tokens[len(written)])

    async def ask(engine):
        async for _ in conversation.ask(catalog, engine, "Is it?", "", {"max_tokens": len(tokens)}):
            pass

    with closing(Engine(catalog, max_requests=2, batching=False)) as engine:
        asyncio.run(ask(engine))
    assert conversation.exchanges[0].answers[STEERED].text(THOUGHT) == "Hm."
    assert conversation.turns(STEERED)[-1] == {"role": "assistant", "content": "Yes."}


def test_one_share_grows_through_the_stages_of_a_fit():
    fit, shares = Fit("loud"), []
    for stage, done, total in [("Rewriting the answers", 5, 10), *[("Training the adapter", 10, 10)] * 2]:
        fit.advance(f"{stage}: 0 of {total}")
        fit.advance(f"{stage}: {done} of {total}")
        shares.append(fit.share)
    assert shares == pytest.approx([0.1, 0.22, 0.34])


@pytest.mark.parametrize(
    ("steered", "kept", "doubt"),
    [
        ("Aye, Madrid.", True, None),
        ("Madrid.", True, "as they were"),
        ("b v " * 9, None, "repeat themselves"),
        ("Mwena.", False, "Many answers were lost"),
    ],
)
def test_an_adapter_that_does_nothing_or_does_harm_is_not_called_ready(steered, kept, doubt):
    (fit := Fit("new")).judge([Sight("Where?", "Madrid.", steered, kept)] * 3)
    assert [doubt in each for each in fit.doubts] == [True] * bool(doubt)


def test_faults_of_a_fit_are_told_in_the_pages_words(model, tokenizer, tmp_path):
    workshop = Workshop(Catalog.of(model, tokenizer), tmp_path)
    with pytest.raises(ValueError, match="cancel out"):
        workshop.from_table([["", "Bad.", "Good!"], ["", "Good!", "Bad."]], quick=True)
    with pytest.raises(Refusal, match="Type an instruction"):
        workshop.from_instruction(" ")
    (file := tmp_path / "pairs.csv").write_text("before,after\nBad.,\nNo.,Yes!")
    with pytest.raises(Refusal, match="line 2: the wanted reply is empty"):
        workshop.from_file(Upload(str(file)), quick=True)


def test_a_chat_that_is_cleared_while_a_message_is_read_stays_empty(model, tokenizer):
    catalog, conversation = Catalog.of(model, tokenizer), Conversation([Exchange("Old")])

    async def ask_and_clear(engine):
        asking = asyncio.ensure_future(anext(conversation.ask(catalog, engine, "New", "", {}), None))
        await asyncio.sleep(0)
        assert conversation.busy
        conversation.clear()
        await asking

    with closing(Engine(catalog, max_requests=2, batching=False)) as engine:
        asyncio.run(ask_and_clear(engine))
    assert (conversation.exchanges, conversation.busy) == ([], False)


def test_a_files_faults_are_told_without_flags_or_paths(tmp_path):
    (file := tmp_path / "pairs.csv").write_text("Question,Plain reply,Wanted reply\nHow?,Bad.,Good!\n,No.,Yes!")
    with pytest.raises(Refusal, match=r"^pairs\.csv, line 3: this row has no prompt, though others have\.$"):
        Upload(str(file)).pairs()
    assert Upload(str(file), columns=Columns(0, 3, 2)).pairs() == [("Good!", "Bad."), ("Yes!", "No.")]
    assert len(Upload(str(file), has_headings=False, columns=Columns(0, 2, 3)).pairs()) == 3


@pytest.mark.filterwarnings("ignore::hf_icv.FitWarning")
def test_the_truth_probe_reads_sentences_and_no_code(model, tokenizer):
    catalog = replace(Catalog.of(model, tokenizer), probes={"truth": fit_probe(model, tokenizer, STATEMENTS, LABELS)})
    for reply, count in {"It is. Yes.\n2. No": 3, "So:\n```py\nx = 1\n```\nDone.": 2, "```py\nx = 1\ny": 0}.items():
        assert final_readings(catalog, STEERED, [{"role": "assistant", "content": reply}]).count("<li") == count
