"""The commands refuse before work is lost, and carry the library's guards."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from hf_icv import ConceptProbe
from tests.support.concepts import as_chat, texts_and_labels
from tests.support.tiny import make_model, make_tokenizer, steer, write


@pytest.mark.parametrize(
    "command",
    [
        "fit pairs.csv",
        "probe fit statements.csv",
        "probe fit statements.csv --concept big",
        "probe sweep statements.csv",
    ],
)
def test_a_folder_that_cannot_be_made_is_found_before_the_model_is_loaded(run, command):
    """A name that is too long stands for a read-only disk, since permissions do not bind the superuser."""
    before = set(Path().iterdir())
    assert "Cannot write to" in run(f"{command} --model ./missing --out new/{'a' * 300}", status=1).err
    assert set(Path().iterdir()) == before


@pytest.mark.filterwarnings("ignore:.*beats? chance")
@pytest.mark.parametrize(
    "command",
    [
        "generate adapter Hi --max-new-tokens 2",
        "evaluate adapter -s 1 --max-new-tokens 2 --topic none",
        "export adapter --format lm-eval --out a.pt",
        "probe score probe statements.csv",
    ],
)
def test_another_model_needs_its_flag(run, saved_model, command):
    steer(saved_model, rule="add").save_pretrained("adapter")
    run("probe fit statements.csv --model base --out probe --layers 1")
    make_model(seed=1).save_pretrained("other")
    make_tokenizer(chat=True).save_pretrained("other")
    assert "--allow-other-model" in run(f"{command} --model other", status=1).err
    run(f"{command} --model other --allow-other-model")


def test_labelled_chats_are_fitted_on_and_scored(run, saved_model):
    texts, labels = texts_and_labels(60)
    chats = [[*as_chat("Say it.", "ab 7777"), {"role": "assistant", "content": text}] for text in texts]
    rows = [{"messages": chat, "label": bool(label)} for chat, label in zip(chats, labels, strict=True)]
    Path("chats.json").write_text(json.dumps(rows))
    fitted = run("probe fit chats.json --concept digits --false-alarms 0.1 --model base --out p --json")
    probe, tokenizer = ConceptProbe.from_pretrained("p"), AutoTokenizer.from_pretrained("base")
    assert json.loads(fitted.out)["threshold"] == probe.threshold

    scored = json.loads(run("probe score p chats.json --json --out scores.csv").out)
    assert [row["text"] for row in scored] == chats
    assert [row["probability"] for row in scored] == probe.score(saved_model, tokenizer, chats).tolist()
    assert sum(row["flagged"] == label for row, label in zip(scored, labels, strict=True)) >= 54
    assert (
        len(
            {
                round(row["probability"], 3)
                for row in json.loads(run("probe score p chats.json --json --turns user").out)
            }
        )
        == 1
    )
    assert "--concept NAME" in run("probe fit chats.json --model base --out q", status=1).err


def test_too_few_texts_for_a_threshold_are_named(run):
    write("few.csv", [("text", "label"), *zip(*texts_and_labels(20), strict=True)])
    assert "needs 19 different texts" in run("probe fit few.csv --concept digits --model base --out p", status=1).err
