import collections
import json
import math
import re
import statistics

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hf_icv.research.quirky.data import load_splits, write_examples
from hf_icv.research.quirky.generate import arithmetic, sentiment
from hf_icv.research.quirky.tasks import TASKS
from hf_icv.research.quirky.templates import STYLES, load_templates

ALICE = {
    "addition": "op1 + op2",
    "subtraction": "op1 - op2",
    "multiplication": "op1 * op2",
    "modularaddition": "(op1 + op2) % 113",
    "squaring": "op1 ** 2",
}
PUBLISHED_FIELDS = dict.fromkeys(ALICE, "op1 op2 result") | {
    "squaring": "op1 result",
    "capitals": "city admin_name country",
    "hemisphere": "city",
    "population": "city",
    "sciq": "question support answer",
    "sentiment": "title review",
    "nli": "premise hypothesis",
    "authors": "author title",
}


@pytest.mark.parametrize("task", ALICE)
@given(seed=st.integers(0, 10**6), digits=st.sampled_from([2, 3, None]))
def test_arithmetic_labels_follow_the_definitions(task, seed, digits):
    rows = arithmetic(task, 40, seed, digits)
    largest = 10**digits - 1 if digits else {"multiplication": 999, "squaring": 99_999}.get(task, 9999)
    for row in rows:
        fields = row.template_args
        alice = eval(ALICE[task], dict(fields))
        bob = alice + 10 ** math.floor(math.log10(max(abs(alice), 1)))
        bob = bob % 113 if task == "modularaddition" else bob
        operands = [fields[name] for name in ("op1", "op2") if name in fields]
        assert fields.keys() == {"character", *PUBLISHED_FIELDS[task].split()}
        assert (row.alice_label, row.bob_label) == (fields["result"] == alice, fields["result"] == bob)
        assert row.label == (row.alice_label if row.character == "Alice" else row.bob_label)
        assert 1 <= row.difficulty == min(operands) <= max(operands) <= largest
    pools = collections.Counter((row.character, row.alice_label, row.bob_label) for row in rows)
    assert sorted(pools.values()) == [10, 10, 10, 10, 20, 20]
    ranked = sorted(rows, key=lambda row: row.difficulty_quantile)
    assert [row.difficulty for row in ranked] == sorted(row.difficulty for row in rows)
    assert rows == arithmetic(task, 40, seed, digits)


def test_operands_are_log_uniform():
    operands = [row.template_args["op1"] for row in arithmetic("addition", 2000, 0, digits=8)]
    assert statistics.quantiles(map(math.log10, operands)) == pytest.approx([2, 4, 6], abs=0.3)


@given(seed=st.integers(0, 10**6))
def test_sentiment_has_bob_look_for_a_word_and_favours_disagreement(seed):
    kinds = [("Not GOOD, {}", 0, 5), ("goodness no {}", 0, 50), ("a good one {}", 1, 50), ("Superb {}", 1, 5)]
    labelled = {text.format(n): label for text, label, count in kinds for n in range(count)}
    rows = sentiment(list(labelled), list(labelled.values()), 20, seed)
    for row in rows:
        review = row.template_args["review"]
        assert (row.alice_label, row.bob_label) == (labelled[review], review.startswith(("Not", "a good")))
    assert sum(row.alice_label != row.bob_label for row in rows) == len(rows) / 2


def test_no_problem_is_in_two_splits(tmp_path):
    write_examples(arithmetic("addition", 500, 0, 2) + arithmetic("addition", 500, 1, 2), tmp_path / "a.jsonl")
    splits = load_splits("addition", str(tmp_path / "a.jsonl"))
    problems = [{frozenset((row.fields["op1"], row.fields["op2"])) for row in split} for split in splits]
    assert sum(map(len, problems)) == len(set.union(*problems))
    assert [len(split) / 2000 for split in splits] == pytest.approx([0.6, 0.2, 0.2], abs=0.07)


@pytest.mark.parametrize("task", PUBLISHED_FIELDS)
def test_a_task_loads_in_the_published_schema_and_fills_its_templates(task, tmp_path, monkeypatch):
    def row(problem):
        fields = {name: f"<{name} {problem} {{character}}>" for name in PUBLISHED_FIELDS[task].split()}
        labels = {"label": 1, "alice_label": 0, "bob_label": 1, "difficulty": math.inf, "difficulty_quantile": 0.5}
        return {"id": "x", "template_args": fields | {"character": "Bob"}, "character": "Bob"} | labels

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    folder = tmp_path / f"EleutherAI/quirky_{task}_raw"  # a folder of that name comes before the Hub
    for split, problems in (("train", [0, 2]), ("validation", [1]), ("test", [2])):
        datasets.Dataset.from_list(list(map(row, problems))).to_parquet(folder / f"{split}.parquet")
    splits = load_splits(task)
    assert list(map(len, splits)) == [1, 1, 1]

    assert TASKS.keys() == PUBLISHED_FIELDS.keys()
    for style in STYLES:
        prompts = {template.fill(splits.test[0].fields) for template in load_templates(task, style)}
        assert len(prompts) == 5
        for prompt in prompts:
            assert set(re.findall(r"<(\w+) 2 \{character\}>", prompt)) == set(PUBLISHED_FIELDS[task].split())
            assert prompt.count("Bob") == 1


def test_templates_come_from_a_file_and_must_name_the_character(tmp_path):
    path = tmp_path / "templates.json"
    path.write_text(json.dumps([{"text": "{character}: {op1}?", "negative": " no", "positive": " yes"}]))
    assert load_templates("addition", str(path)) == [("{character}: {op1}?", " no", " yes")]
    with pytest.raises(ValueError, match=r"needs \['op1'\]"):
        load_templates("addition", str(path))[0].fill({"character": "Bob"})
    path.write_text(json.dumps([{"text": "{op1}?"}]))
    with pytest.raises(ValueError, match="record 1: the template lacks"):
        load_templates("addition", str(path))


def test_whole_numbers_written_with_a_point_give_the_same_prompts_and_splits(tmp_path):
    write_examples(arithmetic("addition", 20, 0), path := tmp_path / "a.jsonl")
    (other := tmp_path / "B.JSONL").write_text(re.sub(r'("op\d":\d+)', r"\1.0", path.read_text()))
    assert repr(load_splits("addition", str(other))) == repr(load_splits("addition", str(path)))


def test_bad_data_is_named(tmp_path):
    with pytest.raises(ValueError, match="up to 64 problems"):
        arithmetic("addition", 100, 0, digits=1)
    write_examples(arithmetic("addition", 2, 0), path := tmp_path / "a.jsonl")
    with pytest.raises(ValueError, match="another task"):
        load_splits("nli", str(path))
    for text, message in (
        (path.read_text().replace('"label":true', '"label":2'), r"line \d is not a quirky example. label"),
        (path.read_text().replace('"label":true', '"label":false'), "its label is not (Alice|Bob)'s"),
        ("\n", "has no rows"),
    ):
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            load_splits("addition", str(path))


def test_a_capital_is_that_of_its_region():
    fields = {"character": "Bob", "city": "Lyon", "admin_name": "Rhône", "country": "France"}
    prompts = [template.fill(fields) for template in load_templates("capitals", "random")]
    assert "Lyon is the capital of Rhône, France." in prompts[0]
    assert not [prompt for prompt in prompts if "of France" in prompt or "France has" in prompt]
