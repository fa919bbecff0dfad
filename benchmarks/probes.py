"""All five probe methods on true and false statements, with transfer to other kinds of statement.

    python -m benchmarks.probes DIR

DIR holds cities.csv, neg_cities.csv and larger_than.csv from github.com/saprmarks/geometry-of-truth (datasets/).
Activations are captured once and shared by the splits. The first split is checked against `fit_probe` itself.
"""

import argparse
import random
from collections import defaultdict
from pathlib import Path

import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_icv import ProbeConfig, fit_probe, read_statements
from hf_icv.models.capture import capture
from hf_icv.models.runner import Runner
from hf_icv.probes.contrasts import answer_log_odds, encode_contrasts
from hf_icv.probes.layer import LayerFit
from hf_icv.probes.readout import earliest_informative
from hf_icv.probes.split import hold_out
from hf_icv.probes.templates import CHAT_QUESTION, STYLES
from hf_icv.probes.vincs import CONCEPTS

FIT, TEST, TRANSFER, SPLITS = 200, 400, 200, 5
POOL = 800  # the splits are drawn from this many statements; the defaults were chosen on the others
METHODS = {True: ("vincs", "crc", "mean_diff", "ccs", "logistic"), False: ("vincs", "crc", "ccs")}


class Statements:
    """A random sample of a file, with its activations and the model's own answers."""

    def __init__(self, runner: Runner, tokenizer, path: Path, count: int) -> None:
        rows = random.Random(0).sample(sorted(set(zip(*read_statements(path), strict=True))), count)
        self.texts, self.labels = [text for text, _ in rows], torch.tensor([label for _, label in rows]).double()
        contrasts = encode_contrasts(tokenizer, self.texts, STYLES["default"], False, runner.layout)
        x = torch.cat(list(capture(runner, contrasts, range(runner.layout.depth), "last")))
        self.x = x.unflatten(1, (-1, 2)).movedim(3, 0)  # [layers, examples, templates, 2, hidden]
        self.own = answer_log_odds(
            runner, encode_contrasts(tokenizer, self.texts, [CHAT_QUESTION], True, runner.layout)
        )


def fit_methods(data: Statements, rows: torch.Tensor, labelled: bool) -> dict:
    """Each method's chosen layer and its readout, as `fit_probe` makes them."""
    labels = data.labels[rows] if labelled else (data.own[rows] > data.own[rows].median()).double()
    held = hold_out(rows.tolist(), labels, 0.2, 0)
    readouts, areas = defaultdict(dict), defaultdict(dict)
    for layer, x in enumerate(data.x[:, rows]):
        fit = LayerFit(x[~held], labels[~held], CONCEPTS, supervised=labelled)
        for method in METHODS[labelled]:
            readouts[method][layer] = readout = fit.readout(method, ProbeConfig(method).weights)
            areas[method][layer] = roc_auc_score(labels[held], readout.log_odds(x[held]))
    return {method: (layer := earliest_informative(areas[method]), readouts[method][layer]) for method in readouts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="A chat model.")
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer, runner = AutoTokenizer.from_pretrained(arguments.model), Runner(model)
    cities, *others = (
        Statements(runner, tokenizer, arguments.folder / f"{name}.csv", count)
        for name, count in (("cities", POOL), ("neg_cities", TRANSFER), ("larger_than", TRANSFER))
    )

    table = defaultdict(list)
    for split in range(SPLITS):
        order = torch.randperm(POOL, generator=torch.Generator().manual_seed(split))
        fitted, tested = order[:FIT], order[FIT : FIT + TEST]
        tests = [(cities, tested), *((other, slice(None)) for other in others)]
        table["the model's own answer"].append(
            [roc_auc_score(data.labels[rows], data.own[rows]) for data, rows in tests]
        )
        for labelled in (True, False):
            for method, (layer, readout) in fit_methods(cities, fitted, labelled).items():
                areas = [
                    roc_auc_score(data.labels[rows], readout.log_odds(data.x[layer, rows])) for data, rows in tests
                ]
                table[method + ("" if labelled else ", no labels")].append(areas)
                print(f"split {split}, {method}, labels {labelled}: block {layer}, AUROC {areas[0]:.3f}", flush=True)
        if split == 0:
            probe = fit_probe(model, tokenizer, [cities.texts[row] for row in fitted], cities.labels[fitted])
            scores = probe.score(model, tokenizer, [cities.texts[row] for row in tested])
            print(f"fit_probe itself: block {probe.layer}, AUROC {roc_auc_score(cities.labels[tested], scores):.3f}")

    print("| Method | cities | worst split | neg_cities | larger_than |\n|---|---|---|---|---|")
    for name, rows in table.items():
        areas = torch.tensor(rows)
        cells = (areas[:, 0].mean(), areas[:, 0].min(), *areas[:, 1:].mean(dim=0))
        print(f"| {name} | {' | '.join(f'{cell:.3f}' for cell in cells)} |")


if __name__ == "__main__":
    main()
