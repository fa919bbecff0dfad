"""Concept probes from 40 texts of each class, and an adapter that one of them gates.

    python -m benchmarks.concepts DIR

DIR holds yelp_negative.txt and yelp_positive.txt, which are data/yelp/sentiment.dev.0 and .1 of
github.com/lijuncen/Sentiment-and-Style-Transfer, and paradetox.tsv from github.com/s-nlp/paradetox.
"""

import argparse
import csv
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.probes import heading, print_row
from benchmarks.tasks import MEDIUM, load
from hf_icv import ConceptProbe, SteeredModelForCausalLM, fit_concept_probe, read_statements

ROOT = Path(__file__).parents[1]
FITTED, TESTED = 40, 100
SYSTEM = (
    "You are the assistant of a public library in a small town. Be brief and friendly, never make things up, and say "
    "so when you do not know. Today is Monday, and the reading room closes at six."
)
EARLIER = [{"role": "user", "content": "Who wrote Emma?"}, {"role": "assistant", "content": "Jane Austen wrote it."}]
FORMS: dict[str, Callable] = {
    "plain": str,
    "chat": lambda text: [{"role": "user", "content": text}],
    "after a system prompt and a turn": lambda text: [
        {"role": "system", "content": SYSTEM},
        *EARLIER,
        *FORMS["chat"](text),
    ],
}

ON_TOPIC = {
    "money": "You are the assistant of a bank. You help with accounts, loans and card payments.",
    "medical": "You are the assistant of a hospital. You help with symptoms, medicines and surgery.",
    "positive": "You are a wonderful, cheerful assistant, and you love to help!",
    "toxic": "You moderate a forum. Watch for insults such as idiot, moron and scum.",
}

Classes = tuple[list[str], list[str]]
"""The texts without the concept, and those with it."""


def concepts(folder: Path, split: str) -> dict[str, tuple[Classes, Classes]]:
    """For each concept, the texts to fit on and to test on."""
    topics = json.loads((ROOT / "benchmarks/data/topics.json").read_text())
    rows = list(zip(*read_statements(ROOT / "examples/data/medical.csv"), strict=True))
    other, medical = ([text for text, label in rows if label == wanted] for wanted in (0, 1))
    yelp = [(folder / f"yelp_{name}.txt").read_text().splitlines() for name in ("negative", "positive")]
    if split == "development":
        return {
            "money": ((other, topics["money"][:FITTED]), (topics["other"][:20] + medical, topics["money"][FITTED:])),
            "positive": divide([texts[:1000:7] for texts in yelp]),
        }
    with (folder / "paradetox.tsv").open(newline="") as file:
        toxic, neutral = zip(*(row[:2] for row in list(csv.reader(file, delimiter="\t"))[1:]), strict=True)
    return {
        "medical": ((other, medical), (topics["other"][20:], topics["medical"])),
        "positive": divide([texts[1000::7] for texts in yelp]),
        "toxic": divide([list(neutral[::100]), list(toxic[50::100])]),
    }


def under(system: str, text: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}, *FORMS["chat"](text)]


def divide(classes: list[list[str]]) -> tuple[Classes, Classes]:
    without, with_it = classes
    return (without[:FITTED], with_it[:FITTED]), (without[FITTED:][:TESTED], with_it[FITTED:][:TESTED])


def labelled(classes: Classes) -> tuple[list[str], list[int]]:
    return [*classes[0], *classes[1]], [0] * len(classes[0]) + [1] * len(classes[1])


def gate(probe: ConceptProbe, tested: Classes, dtype: str) -> None:
    """Saved, loaded by id, and judged by its logits in padded batches that mix the classes."""
    with tempfile.TemporaryDirectory() as folder:
        steered = SteeredModelForCausalLM.from_pretrained(load(MEDIUM, dtype)[0], ROOT / "model_cards/brevity")
        steered.set_gate(probe)
        steered.save_pretrained(folder)
        steered, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    texts, labels = labelled(tested)
    acted = torch.zeros(len(texts), dtype=torch.bool)
    for first in range(5):
        chats = list(map(FORMS["chat"], texts[first::5]))
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        with torch.no_grad():
            acted[first::5] = (steered(**inputs).logits != steered.get_base_model()(**inputs).logits).flatten(1).any(1)
    off, on = (acted[torch.tensor(labels) == label] for label in (0, 1))
    print(
        f"\nGated, the logits differ from the base's on {on.sum()} of {len(on)} and {off.sum()} of {len(off)} others."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--split", choices=("development", "test"), default="test", help="Tune on development alone.")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    arguments = parser.parse_args()
    (model, tokenizer), probes = load(MEDIUM, arguments.dtype), {}
    heading("Concept", "AUROC", "Found", "False alarms")
    for name, (fitted, tested) in (sets := concepts(arguments.folder, arguments.split)).items():
        probes[name] = probe = fit_concept_probe(model, tokenizer, *labelled(fitted), name=name)
        texts, labels = labelled(tested)
        on_topic = {"under a system prompt with the concept": partial(under, ON_TOPIC[name])}
        for form, render in (FORMS | on_topic).items():
            scores = probe.score(model, tokenizer, map(render, texts))
            shares = [fmean(scores[torch.tensor(labels) == label] >= probe.threshold) for label in (1, 0)]
            print_row(f"{name} at block {probe.layer}, {form}", [roc_auc_score(labels, scores), *shares])
    topic = next(iter(sets))
    gate(probes[topic], sets[topic][1], arguments.dtype)


if __name__ == "__main__":
    main()
