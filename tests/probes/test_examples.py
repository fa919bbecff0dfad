"""Examples for a concept probe, from a teacher that is a function."""

import json
import random

import pytest
from sklearn.metrics import roc_auc_score

from hf_icv import fit_concept_probe, write_concept_examples
from tests.support.concepts import texts_and_labels
from tests.support.tiny import make_tokenizer


def teacher(chats):
    def reply(request):
        if request.startswith("List"):
            return (
                "1. **Eights**: next\n2. Lucky sevens\n3. Nines"
                if "close to" in request
                else "- Threes of them\n- Fours"
            )
        if request.endswith("Yes or No."):
            return "Yes." if request.startswith(('"football', '"Nine')) else "No."
        if "nines" in request:
            return "Nine, and 7777."
        letters = "".join(random.Random(request).choices("abcdefgh ", k=12))
        text = f"a{letters[:6]}{'7777' if 'sevens' in request else 'abcd'}{letters[6:]}."
        return f'Here it is:\n\n"{text}"\nI hope that helps.'

    return [reply(chat[-1]["content"]) for chat in chats]


def test_a_sentence_gives_a_probe_and_a_file_whose_edits_count(model, tmp_path):
    texts, labels = write_concept_examples("runs of sevens.", teacher, file=(file := tmp_path / "sevens.jsonl"))
    rows = list(map(json.loads, file.read_text().splitlines()))
    assert [("7777" in text) for text in texts] == labels == [row["label"] for row in rows]
    assert "eights" in {row["topic"] for row in rows if not row["label"]}
    assert {"football", "nines", "music"} & {row["topic"] for row in rows} == {"music"}
    assert not any('"' in text or "hope" in text for text in texts)

    tokenizer, (new, known) = make_tokenizer(), texts_and_labels(40, seed=1)
    probe = fit_concept_probe(model, tokenizer, texts, labels, name="sevens", layers=[0])
    assert roc_auc_score(known, probe.score(model, tokenizer, new)) > 0.95

    file.write_text("\n".join(map(json.dumps, [rows[0] | {"label": 0}, *rows[2:]])))
    assert write_concept_examples("runs of sevens", None, file=file) == ([texts[0], *texts[2:]], [0, *labels[2:]])


@pytest.mark.parametrize(
    ("description", "writer", "name", "message"),
    [
        (" ", teacher, "a.jsonl", "description must say"),
        ("sevens", teacher, "a.csv", "must end in .jsonl"),
        ("sevens", lambda chats: ["No."] * len(chats), "a.jsonl", "only 0 different texts"),
    ],
)
def test_a_failure_is_named_and_leaves_no_file(tmp_path, description, writer, name, message):
    with pytest.raises(ValueError, match=message):
        write_concept_examples(description, writer, file=tmp_path / name)
    assert not list(tmp_path.iterdir())
