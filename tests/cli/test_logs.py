"""`probe score --out scores.jsonl`, on logs of chats."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from hf_icv import ConceptProbe
from hf_icv.data import text
from tests.support.concepts import as_chat, texts_and_labels
from tests.support.tiny import write

TEXTS, LABELS = texts_and_labels(150, seed=2)
LINES = [json.dumps({"messages": as_chat(each), "label": label}) for each, label in zip(TEXTS, LABELS, strict=True)]


@pytest.fixture(autouse=True)
def saved(workplace, digits_probe):
    digits_probe.save_pretrained("p")


def rows():
    return [json.loads(line) for line in Path("scores.jsonl").read_text().splitlines()]


def test_a_log_past_the_limit_for_whole_files_is_scored_in_parts(run, saved_model, monkeypatch):
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 1000)
    Path("log.jsonl").write_text("\r\n".join(LINES) + "\r\n\r\n", "utf-8-sig")
    assert "over the limit" in run("probe score p log.jsonl --model base", status=1).err
    told = run("probe score p log.jsonl --model base --out scores.jsonl").err

    probe, base = ConceptProbe.from_pretrained("p"), (saved_model, AutoTokenizer.from_pretrained("base"))
    assert [row["probability"] for row in rows()] == pytest.approx(probe.score(*base, map(as_chat, TEXTS)), abs=1e-4)
    assert [(row["place"], row["label"]) for row in rows()] == [(f"line {n + 1}", n % 2) for n in range(150)]
    assert str(probe.evaluate(*base, map(as_chat, TEXTS), LABELS)) in told


def test_a_bad_line_gets_an_error_and_spoils_no_other(run):
    bad = [b'{"messages": [', json.dumps({"messages": as_chat("x" * 300)}).encode(), b'{"text": "caf\xe9"}']
    Path("log.jsonl").write_bytes(b"\n".join([LINES[0].encode(), *bad, *map(str.encode, LINES[1:3])]))
    told = run("probe score p log.jsonl --model base --out scores.jsonl", status=1).err
    assert "The AUROC is" in told
    assert "3 texts have no score" in told
    assert ["probability" in row for row in rows()] == [True, False, False, False, True, True]
    for row, cause in zip(rows()[1:], ["not valid JSON", "tokens long", "not valid utf-8"], strict=False):
        assert cause in row["error"]


def test_other_files_give_json_lines_too_and_the_wrong_columns_write_nothing(run):
    write("texts.csv", [("text",), ("abc 7777 def",), ("abc",)])
    run("probe score p texts.csv --model base --out scores.jsonl")
    assert [(row["place"], row["text"], row["flagged"]) for row in rows()] == [
        ("line 2", "abc 7777 def", True),
        ("line 3", "abc", False),
    ]
    Path("log.jsonl").write_text('{"a": "x", "b": "y", "c": "z"}\n' * 2)
    assert "--text" in run("probe score p log.jsonl --model base --out other.jsonl", status=1).err
    assert "99" in run("probe score p texts.csv --model base --out other.jsonl --layer 99", status=1).err
    assert not Path("other.jsonl").exists()


def test_a_line_means_what_it_would_in_the_whole_file(run):
    records = [
        {
            "system": "You are a helpful guide.",
            "question": f"What is number {n}?",
            "answer": each,
            "label": 2 * (n % 2) - 1,
        }
        for n, each in enumerate(TEXTS[:65])
    ]
    records[64] |= {"system": "Pirate", "question": "7777"}  # alone in its part, where both would look like identifiers
    Path("log.jsonl").write_text("\n".join(map(json.dumps, records)))
    whole = json.loads(run("probe score p log.jsonl --model base --json").out)
    run("probe score p log.jsonl --model base --out scores.jsonl")
    assert [(row["text"], row["label"]) for row in rows()] == [(row["text"], row["label"]) for row in whole]
