"""Answer probes, on a random model whose answers count as right after questions with sevens in them."""

import json
from dataclasses import replace

import pytest
import torch
from sklearn.metrics import roc_auc_score

from hf_icv import AnswerProbe, ConceptProbe, fit_answer_probe, read_questions
from hf_icv.cli.app import main
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.playground.conversation import STEERED, UNSTEERED
from hf_icv.serve.playground.markup import final_readings
from hf_icv.text.answers import is_right
from tests.support.answers import fit_answers, quiz, talkative
from tests.support.concepts import as_chat
from tests.support.oracles import block_outputs
from tests.support.tiny import assert_close, make_model, make_tokenizer


@pytest.fixture(scope="module")
def fitted():
    model, tokenizer = talkative(make_model()), make_tokenizer(chat=True)
    return model, tokenizer, fit_answers(model, tokenizer)


@pytest.mark.parametrize(
    ("reply", "accepted", "right"),
    [
        ("It was Gabriel García Márquez.", ["garcia marquez"], True),
        ("It is the BEATLES!", ["Wings", "The Beatles"], True),
        ("About 1,000 of them.", ["1000"], True),
        ("那是北京市。", ["北京"], True),
        ("Он был всегда.", ["да"], False),
        ("At -40 degrees, in C.", ["40", "C++"], False),
        ("From 1914-1918, in C++.", ["1918"], True),
        ("是1961年。", ["1961"], True),
        ("Indiana", ["India"], False),
        ("It is 3.14, or 13.", ["3"], False),
        ("The capital of Mexico is Puebla.", ["Mexico City", "Mexico"], False),
        ("Mexico", ["Mexico"], True),
    ],
)
def test_a_reply_is_right_if_it_has_an_answer_that_the_question_does_not_give_away(reply, accepted, right):
    assert is_right("What is the capital of Mexico?", reply, accepted) == right


def test_it_tells_new_right_answers_from_wrong_ones(fitted):
    model, tokenizer, probe = fitted
    questions, replies, _, labels = quiz(model, tokenizer, 60, seed=1)
    assert roc_auc_score(labels, probe.score(model, tokenizer, zip(questions, replies, strict=True))) > 0.8
    assert probe.validation.beats_chance
    assert "log-prob" in str(probe.validation)


def test_copies_of_a_question_count_once(fitted):
    model, tokenizer, probe = fitted
    questions, replies, answers, _ = quiz(model, tokenizer, 120)
    twice = fit_answer_probe(model, tokenizer, questions * 2, answers + ["0"] * 120, max_new_tokens=6)
    chats = list(zip(questions, replies, strict=True))[:4]
    assert_close(twice.score(model, tokenizer, chats), probe.score(model, tokenizer, chats))


def test_a_score_is_linear_in_the_first_tokens_mean_activation_and_log_probabilities(fitted, tmp_path):
    model, tokenizer, probe = fitted
    probe.save_pretrained(tmp_path)
    probe = AnswerProbe.from_pretrained(tmp_path)
    ids = tokenizer(["<s><user>a77?</s> <assistant>abcdef"], return_tensors="pt").input_ids
    own = model(ids).logits[0, -7:-1].log_softmax(dim=1).gather(1, ids[0, -6:, None]).detach()
    mean = torch.as_tensor(block_outputs(model, ids[0].tolist()))[1, -6:].mean(dim=0)
    scalars = json.loads((tmp_path / "config.json").read_text())["readouts"]["1"]
    margin = torch.tensor([*mean, own.mean(), own.min()]).double() @ probe.to_artifact().tensors["scorers.1"].double()
    expected = (scalars["slope"] * (margin - scalars["offset"]) + scalars["intercept"]).sigmoid()

    chats = [[*as_chat("a77?"), {"role": "assistant", "content": "abcdef, and more"}], ("a77?", "abcdef"), ("b", "c")]
    assert_close(probe.score(model, tokenizer, chats, layer=1)[:2], expected.expand(2))
    assert probe.score(model, tokenizer, []).shape == (0,)
    assert "| the reply's log-probability |" in (tmp_path / "README.md").read_text()
    with pytest.raises(ValueError, match="is an answer probe, not a concept probe"):
        ConceptProbe.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("chats", "message"),
    [
        (as_chat("Why?"), "must be a list"),
        (["Why?"], r"chats\[0\] must be a question and a reply"),
        ([as_chat("Why?")], r"chats\[0\] must be a question and a reply"),
        ([("Why?", "So."), ("Why?", " ")], r"chats\[1\] has no answer"),
        ([("a" * 300, "So.")], r"chats\[0\] is \d+ tokens long"),
    ],
)
def test_what_is_no_answer_is_refused(fitted, chats, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fitted[2].score(*fitted[:2], chats)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answers": ["x"]}, "one entry for each of the 2 questions"),
        ({"answers": ["x", ["?"]]}, r"answers\[1\] must be a word"),
        ({"answers": ["x", None]}, r"answers\[1\] must be a word"),
        ({"questions": ["a", "a" * 250]}, r"questions\[1\] leaves no room"),
        ({"questions": ["a", [*as_chat("a"), {"role": "assistant", "content": "b"}]]}, "ends in a reply"),
        ({"tokenizer": make_tokenizer()}, "needs a chat model"),
        ({}, "got 0 of 2 different questions right.*where 'never' is accepted"),
    ],
)
def test_bad_input_is_named(fitted, changes, message):
    given = {"tokenizer": fitted[1], "questions": ["a", "b"], "answers": ["never", "never"]}
    with pytest.raises(ValueError, match=message):
        fit_answer_probe(fitted[0], **given | changes)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.csv", "question,answers\nWho?,Ann | O'Neil\nWhen?,1961\n"),
        ("q.csv", """id,Question,Answer\n0,Who?,"['Ann', ""O'Neil""]"\n1,When?,[1961]\n"""),
        ("q.jsonl", """{"question": "Who?", "answers": ["Ann", "O'Neil"]}\n{"question": "When?", "answers": 1961.0}"""),
        (
            "q.json",
            """[{"prompt": "Who?", "answer": {"value": "Ann", "aliases": ["O'Neil"]}},
            {"prompt": "When?", "answer": {"text": ["1961"]}}]""",
        ),
    ],
)
def test_questions_are_read_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_questions(tmp_path / name) == (["Who?", "When?"], [["Ann", "O'Neil"], ["1961"]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("question,answer\nWho?,\nWhen?,1961\n", "line 2: the answer is empty"),
        ("question,answer\nWho?,['Ann' 'Bo']\n", "line 2: the answers begin as a list"),
        ("question,answer,context\nWho?,Ann,Ann wrote it all down.\n", "'context', which may belong to the prompts"),
        ("question,solution\nWho?,Ann\n", "name the columns with --question and --text"),
    ],
)
def test_an_unclear_file_is_refused(tmp_path, content, message):
    (tmp_path / "q.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        read_questions(tmp_path / "q.csv")


@pytest.mark.heavy
def test_the_commands_fit_and_score(fitted, tmp_path, monkeypatch, capsys):
    model, tokenizer, _ = fitted
    monkeypatch.chdir(tmp_path)
    for each in (model, tokenizer):
        each.save_pretrained("base")
    questions, replies, answers, _ = quiz(model, tokenizer, 60, tokens=32)
    for name, texts in (("quiz.jsonl", answers), ("log.jsonl", replies)):
        rows = ({"question": question, "answer": text} for question, text in zip(questions, texts, strict=True))
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    for command in ("fit quiz.jsonl --own-answers --model base --out sure", "score sure log.jsonl --json"):
        capsys.readouterr()
        with pytest.raises(SystemExit, match=r"^0$"):
            main(["probe", *command.split()])
    expected = AnswerProbe.from_pretrained("sure").score(model, tokenizer, zip(questions, replies, strict=True))
    assert [row["probability"] for row in json.loads(capsys.readouterr().out)] == pytest.approx(
        expected.tolist(), abs=1e-4
    )


def test_the_playground_shows_its_doubt(fitted):
    model, tokenizer, probe = fitted
    catalog = replace(Catalog.of(model, tokenizer), probes={"sure": probe})
    questions, replies, _, labels = quiz(model, tokenizer, 2)
    for question, reply, right in zip(questions, replies, labels, strict=True):
        chat = [*as_chat(question), {"role": "assistant", "content": reply}]
        shown = final_readings(catalog, UNSTEERED, chat)
        assert f"<b>{float(probe.score(model, tokenizer, [chat])):.0%}</b> likely to be right" in shown
        assert ("doubtful" in shown) != right
        assert "%" not in final_readings(catalog, STEERED, chat)
