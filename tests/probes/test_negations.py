"""Truth probes from negations, on a random model into which a direction of truth is put at a known block."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from hf_icv import FitWarning, Probe, ProbeConfig, fit_probe
from tests.support.facts import KNOWING, facts, knowing
from tests.support.oracles import block_outputs, cosine
from tests.support.tiny import WIDTH, assert_close, make_model, make_tokenizer

STATEMENTS, NEGATIONS, LABELS = facts(72)
NEW, NEW_NEGATIONS, NEW_LABELS = facts(20, seed=1)
TESTED, TRUTHS = NEW + NEW_NEGATIONS, NEW_LABELS + [1 - label for label in NEW_LABELS]


@pytest.fixture(scope="module")
def tokenizer():
    return make_tokenizer(chat=True)


@pytest.fixture(scope="module")
def probe(tokenizer):
    return fit_probe(knowing(), tokenizer, STATEMENTS, negations=NEGATIONS)


def area(probe, model, tokenizer):
    return roc_auc_score(TRUTHS, probe.score(model, tokenizer, TESTED))


def few(count, labels=LABELS):
    return labels[:count] + [None] * (len(labels) - count)


def test_with_no_labels_it_finds_the_block_the_sign_and_the_direction(probe, tokenizer):
    found = probe.assess(knowing(), tokenizer, TESTED)
    assert ((found.probability > 0.5) == torch.tensor(TRUTHS)).all()
    assert (probe.method, probe.validation.against) == ("vincs", "model")
    assert probe.layer >= KNOWING
    planted = torch.randn(WIDTH, generator=torch.Generator().manual_seed(1))
    assert cosine(probe.as_steering_vector(layer=KNOWING).directions[KNOWING], planted) > 0.9
    assert found.unfamiliar.float().mean() < 0.2
    assert probe.assess(knowing(), tokenizer, ["QQQQQQ ####"]).unfamiliar.all()


def test_a_score_is_linear_in_four_activations_of_the_statement_alone(probe, tokenizer):
    model, (statement, *_) = knowing(), NEW
    asked = f"<s><user>Is this statement true? Answer Yes or No.\n\n{statement}"
    texts = (statement[:-1], statement, asked, f"{asked}</s> <assistant>")
    read = [block_outputs(model, tokenizer(text).input_ids)[probe.layer, -1] for text in texts]
    artifact = probe.to_artifact()
    expected = (
        torch.tensor(np.concatenate(read)).float() @ artifact.tensors[f"scorers.{probe.layer}"]
        - artifact.header.readouts[probe.layer].offset
    )
    assert_close(probe.projections(model, tokenizer, [statement]), expected[None], 1e-3)


def test_it_is_saved_whole_and_its_config_repeats_it(probe, tokenizer, tmp_path):
    probe.save_pretrained(tmp_path)
    opened, expected = Probe.from_pretrained(tmp_path), probe.score(knowing(), tokenizer, TESTED)
    assert opened.score(knowing(), tokenizer, TESTED).equal(expected)
    assert opened.negations == probe.negations
    assert "with their negations" in (tmp_path / "README.md").read_text()
    again = fit_probe(knowing(), tokenizer, STATEMENTS, negations=NEGATIONS, config=opened.config)
    assert again.score(knowing(), tokenizer, TESTED).equal(expected)


def test_a_file_may_have_either_form_of_a_statement_or_both(probe, tokenizer):
    pairs = [pair[:: -1 if at % 3 else 1] for at, pair in enumerate(zip(STATEMENTS, NEGATIONS, strict=True))]
    statements, negations = zip(*pairs, *(pair[::-1] for pair in pairs[:9]), strict=True)
    mixed = fit_probe(knowing(), tokenizer, statements, negations=negations)
    assert_close(mixed.score(knowing(), tokenizer, TESTED), probe.score(knowing(), tokenizer, TESTED))


def test_named_groups_are_centred_each_on_its_own(tokenizer):
    model, groups = knowing(), ["letters", "numbers"] * 36
    probe = fit_probe(model, tokenizer, STATEMENTS, negations=NEGATIONS, groups=groups)
    assert (probe.negations.groups, area(probe, model, tokenizer)) == (2, 1)


@pytest.mark.parametrize("method", ["crc", "ccs"])
def test_the_other_methods_contrast_negations_too(tokenizer, method):
    config = ProbeConfig(method, layers=[KNOWING])
    probe = fit_probe(model := knowing(), tokenizer, STATEMENTS, negations=NEGATIONS, config=config)
    assert (probe.method, probe.config.contrast) == (method, "negations")
    assert area(probe, model, tokenizer) > 0.95


def test_to_the_direct_method_negations_are_further_statements(tokenizer):
    model, config = knowing(), ProbeConfig("direct")
    given = fit_probe(model, tokenizer, STATEMENTS, LABELS, negations=NEGATIONS, config=config)
    listed = fit_probe(model, tokenizer, STATEMENTS + NEGATIONS, LABELS + [1 - label for label in LABELS])
    assert given.score(model, tokenizer, TESTED).equal(listed.score(model, tokenizer, TESTED))


@pytest.mark.parametrize(
    ("knowledge", "cause"),
    [
        ({"layer": 3}, "do not get opposite scores"),
        ({"layer": 0}, "follow the wording"),
        ({}, "agree too little"),
    ],
)
def test_weak_evidence_is_refused(tokenizer, monkeypatch, knowledge, cause):
    if not knowledge:
        noise = torch.randn(144, generator=torch.Generator().manual_seed(0))
        monkeypatch.setattr("hf_icv.probes.truth.negation.fit.answer_log_odds", lambda *_: noise)
    options = {"negations": NEGATIONS, "groups": [0, 1] * 36, "config": ProbeConfig(layers=[KNOWING])}
    with pytest.raises(ValueError, match=f"{cause}.* Label 20 or more"):
        fit_probe(knowing(**knowledge), tokenizer, STATEMENTS, **options)


@pytest.mark.filterwarnings("ignore:No layer beats chance")
@pytest.mark.parametrize(("says_yes", "count", "against"), [(1, 8, "model"), (-1, 12, "labels"), (1, 72, "labels")])
def test_labels_overrule_the_model_s_answers(tokenizer, says_yes, count, against):
    probe = fit_probe(model := knowing(says_yes=says_yes), tokenizer, STATEMENTS, few(count), negations=NEGATIONS)
    assert probe.validation.against == against
    assert area(probe, model, tokenizer) > 0.95


def test_more_labels_of_one_class_and_empty_cells_of_pandas_do_no_harm(tokenizer):
    labels, groups = (
        pd.Series([label or None for label in LABELS], dtype="Int64"),
        pd.Series([None, "b"] * 36, dtype="string"),
    )
    probe = fit_probe(model := knowing(), tokenizer, STATEMENTS, labels, negations=NEGATIONS, groups=groups)
    assert (probe.validation.against, area(probe, model, tokenizer)) == ("model", 1)


def test_few_labels_do_not_make_a_random_model_succeed(tokenizer):
    model = make_model(num_hidden_layers=4)
    model.get_input_embeddings().weight.data = knowing().get_input_embeddings().weight.data
    with pytest.warns(FitWarning, match="No layer beats chance"):
        fit_probe(model, tokenizer, STATEMENTS, few(12), negations=NEGATIONS)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"negations": NEGATIONS[1:]}, "for each of the 72"),
        ({"negations": [1] * 72}, r"negations\[0\] is 1"),
        ({"negations": STATEMENTS}, "is the statement itself"),
        ({"statements": STATEMENTS[:9], "negations": NEGATIONS[:9]}, "Too few examples: 9"),
        ({"groups": range(72)}, "There are 72 groups"),
        ({"groups": "ab"}, "a name or a number for each"),
        ({"config": ProbeConfig(contrast="answers")}, "no use for negations"),
        ({"config": ProbeConfig("mean_diff")}, "labels alone"),
        ({"statements": [[("a", "b")]] * 72}, "cluster"),
        (
            {
                "statements": ["a is T.", "a is not F."],
                "negations": ["a is not F.", "a is T."],
                "labels": [1, 1],
                "config": ProbeConfig("vincs"),
            },
            "contradicts",
        ),
        ({"negations": [None] * 72, "tokenizer": make_tokenizer()}, "has no negation, and only a chat model"),
    ],
)
def test_bad_input_is_named(tokenizer, options, cause):
    with pytest.raises(ValueError, match=cause):
        fit_probe(knowing(), **{"tokenizer": tokenizer, "statements": STATEMENTS, "negations": NEGATIONS} | options)


class Teacher:
    """It negates, and rewords all but what begins with an a. It corrects whatever begins with a b."""

    def __init__(self):
        self.asked = []

    def __call__(self, chats):
        self.asked += (asked := [chat[-1]["content"].partition(": ") for chat in chats])
        return [self.reply(task, text) for task, _, text in asked]

    def reply(self, task, text):
        if text.startswith("b"):
            return "It is quite another thing."
        if task.startswith("Put"):
            return text if text.startswith("a") else f"As it is, {text}"
        return re.sub(r"is (?=[TF]\.)", "is not ", text)


def test_what_a_teacher_writes_is_checked_and_kept_and_edits_count(tokenizer, tmp_path):
    statements = [*STATEMENTS[::2], *NEW_NEGATIONS[::2]]
    path, teacher = tmp_path / "negations.jsonl", Teacher()
    # Its negations leave the letter as it is, so the probe is not to be trusted. With labels, there still is one.
    options = {"labels": [*LABELS[::2], *TRUTHS[20::2]], "teacher": teacher, "negations_file": path}
    with pytest.warns(FitWarning):
        first = fit_probe(make_model(), tokenizer, statements, **options).negations
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert [row["statement"] for row in rows] == statements
    for row in rows:
        text, negation = row["statement"], row["negation"]
        expected = text.replace("not ", "") if "not" in text else text.replace(" is ", " is not ")
        assert negation == (None if text[0] == "b" and "not" not in text else expected)
        reworded = (None, None) if text[0] in "ab" else (f"As it is, {text}", f"As it is, {negation}")
        assert (row.get("paraphrase"), row.get("negated_paraphrase")) == reworded
        assert bool(row.get("dropped")) == (text[0] in "ab")
    begins = [text[0] for text in statements]
    assert (first.teacher, first.left_out) == ("a function", sum(not row["negation"] for row in rows))
    assert first.paraphrased == len(begins) - begins.count("a") - begins.count("b")

    rows[begins.index("c")]["negation"], teacher.asked = "", []
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    with pytest.warns(FitWarning):
        assert fit_probe(make_model(), tokenizer, statements, **options).negations.left_out == first.left_out + 1
    assert not teacher.asked

    with pytest.warns(FitWarning):
        fit_probe(
            make_model(), tokenizer, statements, options["labels"], teacher=teacher, config=ProbeConfig(invariance=0)
        )
    assert {task[:6] for task, _, _ in teacher.asked} == {"Negate"}


def test_a_model_that_cannot_negate_is_refused_unless_there_are_labels(tokenizer):
    model = make_model(num_hidden_layers=1, max_position_embeddings=1024)
    with pytest.raises(ValueError, match=r"failed to negate 36 of the first 36 .* a larger model as the teacher"):
        fit_probe(model, tokenizer, STATEMENTS[::2])
    with pytest.warns(FitWarning) as warned:
        assert fit_probe(model, tokenizer, STATEMENTS[::2], few(8, LABELS[::2])).method == "direct"
    assert "labelled statements alone" in str(warned[0].message)
