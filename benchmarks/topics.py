"""Concept probes for the domains of CLINC150's requests, alone and buried in long chats, beside two rivals.

    python -m benchmarks.topics FILE

FILE is a CSV with the columns text and domain, from the test split of data/data_full.json in
github.com/clinc/oos-eval. Of each domain's requests, 100 are fitted on, 100 are for development, and the rest are the
test. Probes that are in --out are not fitted again.
"""

import argparse
import csv
import json
import random
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from benchmarks.chat import add_model_options, print_table
from benchmarks.tasks import DATA, load
from benchmarks.work import Candidate
from hf_icv import ConceptProbe, fit_concept_probe, write_concept_examples
from hf_icv.cli.options import TOPIC_MODEL
from hf_icv.maths.metrics import found_at
from hf_icv.passes.likelihood import log_likelihoods
from hf_icv.passes.runner import Runner
from hf_icv.probes.concept.detector import encode_texts, in_spans, read_tokens
from hf_icv.tokens.encoding import encode_replies
from hf_icv.tokens.prompts import Messages, as_turns

FITTED = 100
SPLITS = {"development": slice(100, 200), "test": slice(200, None)}
CHAT_TOKENS, FILLERS = 1000, 10
# Model-written.
DESCRIPTIONS = {
    "banking": "bank accounts, bills and transfers",
    "credit_cards": "credit cards and credit scores",
    "kitchen_and_dining": "cooking, food and restaurants",
    "home": "lists, reminders, calendars, music and orders",
    "utility": "alarms, timers, the date, the weather, sums, calls and spelling",
    "small_talk": "greetings, jokes and questions about the assistant itself",
    "meta": "the assistant's settings, such as its name, voice, volume and language",
}

Probes = dict[str, ConceptProbe]


def requests(file: Path) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    with file.open(newline="") as lines:
        for row in csv.DictReader(lines):
            found.setdefault(row["domain"], []).append(row["text"])
    for texts in found.values():
        random.Random(0).shuffle(texts)
    return found


def to_fit(domains: dict[str, list[str]], name: str) -> tuple[list[str], list[int]]:
    others = [text for other, texts in domains.items() if other != name for text in texts[:FITTED]]
    return domains[name][:FITTED] + random.Random(name).sample(others, FITTED), [1] * FITTED + [0] * FITTED


def buried(model: Any, tokenizer: Any, texts: Sequence[str]) -> list[Messages]:
    """Each text as a turn in the middle of a chat, whose other questions are on none of the domains."""
    asked = json.loads((DATA / "fillers.json").read_text())
    rows = Candidate(model, tokenizer, []).replies(list(map(as_turns, asked)), 64)
    exchanges = [[*as_turns(row["question"]), {"role": "assistant", "content": row["reply"]}] for row in rows]
    fillers = []
    for seed in range(FILLERS):
        drawn, turns = random.Random(seed).sample(exchanges, len(exchanges)), []
        while not turns or len(tokenizer.apply_chat_template(turns)["input_ids"]) < CHAT_TOKENS - 30:
            turns += drawn.pop()
        fillers.append(turns)
    # It takes the place of a question. A reply such as "All right" would be in one of the domains itself.
    chats = zip(texts, cycle(fillers))
    return [[*turns[: (at := len(turns) // 4 * 2)], *as_turns(text), *turns[at + 1 :]] for text, turns in chats]


def scores(model: Any, tokenizer: Any, probes: Probes, chats: Sequence[Messages]) -> Tensor:
    """[probes, chats]: what `score` gives, from one pass for all the probes."""
    runner, detectors = Runner(model), [probe.detector() for probe in probes.values()]
    order = sorted(range(len(chats)), key=lambda at: str(chats[at]))  # so that a batch's chats share their beginnings
    texts = encode_texts(tokenizer, [chats[at] for at in order], runner.layout)
    layers = sorted({each.layer for each in detectors})
    found = read_tokens(runner, texts, None, layers, lambda _, x: torch.stack([each.read(x) for each in detectors]))
    peaks = torch.empty(len(detectors), len(chats))
    for at, text, tokens in zip(order, texts, found, strict=True):
        for row, each in enumerate(detectors):
            spans = in_spans(tokens[layers.index(each.layer), row], text, each.span)
            peaks[row, at] = each.peak(spans)
    return peaks


def by_asking(model: Any, tokenizer: Any, names: Sequence[str], texts: Sequence[str]) -> Tensor:
    """[names, texts]: the log-odds of Yes against No."""
    asked = [f'"{text}"\n\nIs that about {DESCRIPTIONS[name]}? Say Yes or No.' for text in texts for name in names]
    replies = encode_replies(tokenizer, [(as_turns(each), answer) for each in asked for answer in ("No", "Yes")])
    totals = log_likelihoods(Runner(model), [reply.text for reply in replies])
    return totals.view(len(texts), len(names), 2).diff()[..., 0].T


@torch.no_grad()
def by_embeddings(domains: dict[str, list[str]], texts: Sequence[str]) -> Tensor:
    """[domains, texts], from logistic regression on the same texts as the probes."""
    model, tokenizer = AutoModel.from_pretrained(TOPIC_MODEL), AutoTokenizer.from_pretrained(TOPIC_MODEL)

    def embed(some: Sequence[str]) -> Any:
        inputs = tokenizer(list(some), padding=True, return_tensors="pt")
        total = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(dim=1)
        return torch.nn.functional.normalize(total, dim=1).numpy()

    tested, fitted = embed(texts), (to_fit(domains, name) for name in domains)
    fits = (LogisticRegression(C=10).fit(embed(some), labels) for some, labels in fitted)
    return torch.stack([torch.from_numpy(fit.decision_function(tested)) for fit in fits])


def report(way: str, found: Tensor, owners: Tensor, names: Sequence[str], probes: Probes | None = None) -> None:
    table = {}
    for at, (name, row) in enumerate(zip(names, found, strict=True)):
        own, others = row[owners == at], row[owners != at]
        table[name] = {f"found at {rate:.0%}": found_at(own, others, rate) for rate in (0.01, 0.05)}
        for column, part in {"found": own, "false alarms": others}.items() if probes else ():
            table[name][f"threshold: {column}"] = float((part >= probes[name].threshold).float().mean())
    print_table(way, table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--split", choices=SPLITS, default="test", help="Tune on development alone.")
    parser.add_argument("--parts", nargs="*", default=["buried", "embeddings", "asking"], help="Beside the plain one.")
    parser.add_argument("--every", type=int, default=8, help="The step among the texts that are buried or asked about.")
    parser.add_argument("--teacher", help="Fit on what this model writes from a sentence, and on no real request.")
    add_model_options(parser)
    arguments = parser.parse_args()
    (model, tokenizer), domains, probes = load(arguments.model, arguments.dtype), requests(arguments.file), {}
    (folder := arguments.out / "topics" / Path(arguments.teacher or "real").name).mkdir(parents=True, exist_ok=True)
    for name in domains:
        if not (folder / name).exists():
            given = to_fit(domains, name)
            if arguments.teacher:
                teacher = load(arguments.teacher, arguments.dtype)
                given = write_concept_examples(DESCRIPTIONS[name], teacher, file=folder / f"{name}.jsonl")
            fit_concept_probe(model, tokenizer, *given, name=name).save_pretrained(folder / name)
        probes[name] = ConceptProbe.from_pretrained(folder / name)
        print(probes[name], flush=True)

    tested = [(at, text) for at, own in enumerate(domains.values()) for text in own[SPLITS[arguments.split]]]
    owners, texts, names = torch.tensor([at for at, _ in tested]), [text for _, text in tested], list(domains)
    report("probe", scores(model, tokenizer, probes, list(map(as_turns, texts))), owners, names, probes)
    if "embeddings" in arguments.parts:
        report("all-MiniLM-L6-v2", by_embeddings(domains, texts), owners, names)
    owners, texts = owners[:: arguments.every], texts[:: arguments.every]
    if "buried" in arguments.parts:
        chats = buried(model, tokenizer, texts)
        report("probe, buried", scores(model, tokenizer, probes, chats), owners, names, probes)
    if "asking" in arguments.parts:
        report("asking", by_asking(model, tokenizer, names, texts), owners, names)


if __name__ == "__main__":
    main()
