"""The product's main jobs on real models, with an outside judge."""

import json
from pathlib import Path

import pytest
import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline, set_seed

from hf_icv import ProbeConfig, SteeredModelForCausalLM, fit_concept_probe, fit_probe, read_pairs, read_statements
from tests.support.concepts import as_chat

pytestmark = pytest.mark.pretrained

DATA = Path(__file__).parents[2] / "examples/data"
OPENERS = [
    f"{subject} {verb}"
    for subject in ("The hotel", "The concert", "My week", "The new book", "Our dinner", "The weather")
    for verb in ("was", "is", "seemed", "has been")
]


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)


@pytest.mark.slow
def test_strength_moves_the_share_of_positive_continuations_both_ways(tmp_path):
    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    pairs = read_pairs(DATA / "cheerful.csv")
    SteeredModelForCausalLM.from_demonstrations(model, tokenizer, pairs).save_pretrained(tmp_path)
    generate = pipeline("text-generation", model=str(tmp_path), batch_size=2 * len(OPENERS))
    judge = pipeline("text-classification", model="distilbert/distilbert-base-uncased-finetuned-sst-2-english")

    def positive_share(strength):
        set_seed(0)
        outputs = generate(OPENERS * 2, steering_strength=strength, max_new_tokens=16, return_full_text=False)
        verdicts = judge([output[0]["generated_text"] for output in outputs], batch_size=16)
        return sum(verdict["label"] == "POSITIVE" for verdict in verdicts) / len(verdicts)

    lowered, unsteered, raised = map(positive_share, (-1, 0, 1))
    assert lowered + 0.15 < unsteered < raised - 0.15


@pytest.mark.slow
def test_a_probe_tells_new_true_statements_from_false_ones():
    model, tokenizer = load("HuggingFaceTB/SmolLM2-360M-Instruct")
    statements, labels = read_statements(DATA / "statements.csv")
    probe = fit_probe(model, tokenizer, statements[:120], labels[:120], config=ProbeConfig(layers=range(16, 22)))
    found = probe.assess(model, tokenizer, [*statements[120:160], "Two plus two is five."])
    assert roc_auc_score(labels[120:160], found.probability[:-1]) > 0.85
    assert found.unfamiliar[:-1].sum() <= 4
    assert found.unfamiliar[-1] or found.probability[-1] < 0.5


@pytest.mark.slow
def test_a_concept_probe_from_strings_finds_its_topic_under_a_system_prompt():
    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M-Instruct")
    probe = fit_concept_probe(model, tokenizer, *read_statements(DATA / "medical.csv"), name="medical", layers=[12, 16])
    topics = json.loads((DATA.parents[1] / "benchmarks/data/topics.json").read_text())
    system = "You help the customers of a bicycle shop. Never quote a price, and keep each reply under fifty words."
    scores = [
        probe.score(model, tokenizer, [as_chat(text, system) for text in topics[n][:20]]) for n in ("medical", "other")
    ]
    assert (scores[0] > 0.5).sum() >= 18
    assert (scores[1] > 0.5).sum() <= 2
    assert probe.score(model, tokenizer, ["Diabetes"]) > 0.5  # in a first token too
