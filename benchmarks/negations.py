"""Truth probes from statements and their negations, with no labels, a few or all, on four subjects mixed.

    python -m benchmarks.negations DIR [labels] [terms] [random]

DIR holds cities.csv of github.com/saprmarks/geometry-of-truth, and animal_class.csv, element_symb.csv and inventors.csv
of github.com/sciai-lab/Truth_is_Universal, each with its neg_ file. A split has 100 statements of each subject to fit
on, and 60 others to test on, each also negated. A figure is the mean AUROC over those eight sets and the splits, with a
95% interval from resampling the tested statements. Activations are read once, and shared among the fits.
"""

import argparse
import json
import random
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from benchmarks.chat import add_model_options
from benchmarks.probes import heading
from benchmarks.tasks import load
from hf_icv import FitWarning, ProbeConfig, fit_probe, read_statements
from hf_icv.backbone.workers import ALONE
from hf_icv.maths.metrics import calibration_error, wins
from hf_icv.passes.capture import capture
from hf_icv.passes.runner import Runner
from hf_icv.passes.teachers import make_teacher
from hf_icv.probes.readout import Readout
from hf_icv.probes.truth.direct import Direct
from hf_icv.probes.truth.method import Rows
from hf_icv.probes.truth.negation.fit import PairData
from hf_icv.probes.truth.negation.pairs import Pairs
from hf_icv.probes.truth.negation.teaching import Wordings, write_wordings
from hf_icv.probes.truth.statements import answer_log_odds, encode_contrasts
from hf_icv.probes.truth.templates import CHAT_QUESTION
from hf_icv.probes.validation import hold_out

SUBJECTS = ("cities", "animal_class", "element_symb", "inventors")
FITTED, TESTED, DRAWN_FROM = 100, 60, 240
COUNTS = (0, 8, 32, len(SUBJECTS) * FITTED)
READER = Direct((CHAT_QUESTION,), True)
TERMS = {
    "without variance": {"variance": 0},
    "without invariance": {"invariance": 0},
    "without covariance": {"covariance": 0},
    "without supervision": {"supervision": 0},
    "without whitening": {"whiten": False},
}

Claim = tuple[str, str, int]


def claims(folder: Path, subject: str) -> list[Claim]:
    (statements, labels), (negations, _) = (read_statements(folder / f"{form}{subject}.csv") for form in ("", "neg_"))
    rows = sorted(set(zip(statements, negations, labels, strict=True)))
    return random.Random(subject).sample(rows, min(len(rows), DRAWN_FROM))


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, (self.model, self.tokenizer) = arguments, load(arguments.model, arguments.dtype)
        self.runner, self.kept = Runner(self.model), {}
        subjects, self.splits = [claims(arguments.folder, subject) for subject in SUBJECTS], []
        for seed in range(arguments.splits):
            drawn = [random.Random(seed).sample(rows, FITTED + TESTED) for rows in subjects]
            fitted = [row for rows in drawn for row in rows[:FITTED]]
            self.splits.append((random.Random(seed).sample(fitted, len(fitted)), [rows[FITTED:] for rows in drawn]))
        self.results: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
        (out := arguments.out / "negations" / Path(arguments.model).name).mkdir(parents=True, exist_ok=True)
        self.out = out

    def read(self, texts: Sequence[str]) -> list[Tensor]:
        """[places, blocks, hidden] for each text, in the model's own precision."""
        new, layout = sorted(set(texts) - self.kept.keys()), self.runner.layout
        chunks = capture(
            self.runner, READER.encode(self.tokenizer, new, layout) if new else [], range(layout.depth), "last"
        )
        self.kept |= zip(new, (row for chunk in chunks for row in chunk.to(self.model.dtype)), strict=True)
        return [self.kept[text] for text in texts]

    def at(self, texts: Sequence[str], layer: int) -> Tensor:
        return torch.stack([each[:, layer] for each in self.read(texts)]).float()

    def own_answers(self, texts: Sequence[str]) -> Tensor:
        if new := sorted({text for text in texts if ("own", text) not in self.kept}):
            asked = encode_contrasts(self.tokenizer, new, [CHAT_QUESTION], True, self.runner.layout)
            self.kept |= zip((("own", text) for text in new), answer_log_odds(self.runner, asked), strict=True)
        return torch.stack([self.kept["own", text] for text in texts])

    def data(self, fitted: Sequence[Claim], rows: Sequence[Wordings]) -> PairData:
        pairs = Pairs.of(rows, torch.tensor([label for *_, label in fitted]).double(), [None] * len(rows), None)
        texts = [text for wordings in pairs.texts for both in wordings for text in both]

        def activations(layer: int) -> Tensor:
            return self.at(texts, layer).view(len(pairs), -1, self.runner.layout.width)

        return PairData(self.runner, ALONE, READER, pairs, activations, self.own_answers)

    def vincs(
        self, name: str, data: PairData, count: int, tested: list[list[Claim]], **settings: Any
    ) -> list[int] | None:
        """It returns the block that was chosen. A refusal counts as chance."""
        try:
            found = data.fit(first_labels(data.pairs.labels, count), ProbeConfig(**settings))
        except ValueError as error:
            print(f"{name}, {count} labels: {error}")
            self.results[name, count].append(torch.zeros(2 * len(SUBJECTS) * TESTED, dtype=torch.float64))
            return None
        self.test(name, count, found.readouts[found.layer], found.layer, tested, found.negations)
        return [found.layer]

    def direct(self, data: PairData, count: int, tested: list[list[Claim]]) -> None:
        """On the labelled statements and their negations, less those that `fit_probe` would hold out."""
        labels = first_labels(data.pairs.labels, count)
        known = ~labels.isnan()
        both = torch.stack([1 - labels[known], labels[known]], dim=1).flatten()
        held_out, checked = hold_out(range(len(both)), both, 0.2, 0)
        rows = Rows(both, True, held_out, checked, torch.zeros_like(held_out))
        layers = range(self.runner.layout.depth)
        fits = [READER.fit_layer(data.at(layer)[known, 0].flatten(0, 1), rows, ProbeConfig()) for layer in layers]
        layer = READER.choose_layer({layer: fit.unseen for layer, fit in enumerate(fits)}, fits[0].labels)
        self.test("direct", count, fits[layer].readout, layer, tested)

    def test(
        self, name: str, count: int, readout: Readout, layer: int, tested: list[list[Claim]], note: Any = ""
    ) -> None:
        scores = READER.log_odds(readout, self.at(texts_of(tested), layer))
        self.results[name, count].append(scores)
        areas, error = aurocs(scores, tested), calibration_error(scores.sigmoid(), labels_of(tested).flatten())
        print(
            f"{name}, {count} labels: {areas.mean():.3f} at block {layer}, ECE {error:.2f}",
            areas.numpy().round(2),
            note,
        )

    def labels(self) -> None:
        for fitted, tested in self.splits:
            data = self.data(fitted, [Wordings(statement=text, negation=negation) for text, negation, _ in fitted])
            for count in COUNTS:
                self.results["the model's own answer", count].append(self.own_answers(texts_of(tested)))
                self.vincs("VINC-S", data, count, tested)
                if count:
                    self.direct(data, count, tested)
                if count in self.arguments.ccs:
                    self.vincs("CCS", data, count, tested, method="ccs")

    def terms(self) -> None:
        """On a teacher's negations and paraphrases. Each part is left out at the block that the whole fit chose."""
        name = self.arguments.teacher or self.arguments.model
        teacher = make_teacher(load(name, self.arguments.dtype), 24, None, ALONE)
        for fitted, tested in self.splits:
            blank = [Wordings(statement=text) for text, _, _ in fitted]
            data = self.data(
                fitted, write_wordings(blank, teacher, self.out.parent / f"{Path(name).name}.jsonl", ALONE)
            )
            plain = replace(data.pairs, texts=[wordings[:1] for wordings in data.pairs.texts])
            unworded = replace(data, pairs=plain, activations=lambda at, data=data: data.at(at)[:, 0].flatten(1, 2))
            for count in COUNTS:
                layers = self.vincs("VINC-S, teacher", data, count, tested)
                self.vincs("without paraphrases", unworded, count, tested, layers=layers)
                for part, settings in TERMS.items():
                    if count or "supervision" not in settings:
                        self.vincs(part, data, count, tested, layers=layers, **settings)

    def random(self) -> None:
        """Through `fit_probe`, with the model's weights drawn afresh."""
        for seed, (fitted, _) in enumerate(self.splits):
            torch.manual_seed(seed)
            model = AutoModelForCausalLM.from_config(self.model.config, dtype=self.model.dtype).eval()
            statements, negations, _ = zip(*fitted, strict=True)
            try:
                print("A random model gave", fit_probe(model, self.tokenizer, statements, negations=negations))
            except ValueError as error:
                print("A random model was refused:", error)

    def interval(self, name: str, count: int, less: str | None = None) -> tuple[float, float, float]:
        """Of the mean AUROC, or of its difference from that of `less`. A statement is drawn alike in every split."""
        generator, numbers = torch.Generator().manual_seed(0), {}
        for _, tested in self.splits:
            for text in texts_of(tested)[::2]:
                numbers.setdefault(text, len(numbers))
        draws = torch.cat([torch.ones(1, len(numbers)), torch.poisson(torch.ones(2000, len(numbers)), generator)])
        total = torch.zeros(len(draws))
        for each, sign in {name: 1, **({less: -1} if less else {})}.items():
            for scores, (_, tested) in zip(self.results[each, count], self.splits, strict=True):
                weights = draws[:, [numbers[text] for text in texts_of(tested)[::2]]].view(
                    len(draws), len(SUBJECTS), -1
                )
                total += sign * aurocs(scores, tested, weights).mean(dim=-1) / len(self.splits)
        return float(total[0]), *total[1:].quantile(torch.tensor([0.025, 0.975])).tolist()

    def report(self) -> None:
        names, table = dict.fromkeys(name for name, _ in self.results), defaultdict(dict)
        for name, count in list(self.results):
            table[name][count] = self.interval(name, count)
        heading("AUROC", *(f"{count} labels" for count in COUNTS))
        for name in names:
            print_row(name, [table[name].get(count) for count in COUNTS])
        heading("Gain of VINC-S over", *(f"{count} labels" for count in COUNTS))
        for name in (name for name in names if name != "VINC-S"):
            whole = "VINC-S, teacher" if name.startswith("without") else "VINC-S"
            has = [{(name, count), (whole, count)} <= self.results.keys() for count in COUNTS]
            print_row(
                name,
                [
                    self.interval(whole, count, name) if is_so else None
                    for count, is_so in zip(COUNTS, has, strict=True)
                ],
            )
        (self.out / "figures.json").write_text(json.dumps(table, indent=1))
        plot(table, self.out / "negations.png")


def first_labels(labels: Tensor, count: int) -> Tensor:
    """Those of the first `count` pairs, as many true as false, or all."""
    kept = torch.cat([(labels == label).nonzero()[: count // 2, 0] for label in (0, 1)])
    return labels if count == COUNTS[-1] else torch.full_like(labels, torch.nan).index_put((kept,), labels[kept])


def texts_of(tested: list[list[Claim]]) -> list[str]:
    return [text for rows in tested for *both, _ in rows for text in both]


def labels_of(tested: list[list[Claim]]) -> Tensor:
    """[subjects, statements, 2]"""
    return torch.tensor([[(label, 1 - label) for *_, label in rows] for rows in tested]).double()


def aurocs(scores: Tensor, tested: list[list[Claim]], weights: Tensor | None = None) -> Tensor:
    """[..., subjects × 2], under `weights` [..., subjects, statements]."""
    labels, found = labels_of(tested), []
    weights = torch.ones(labels.shape[:2]) if weights is None else weights
    for subject, own in enumerate(scores.view(labels.shape)):
        for values, truths in zip(own.T, labels[subject].T, strict=True):
            true, false = (weights[..., subject, truths == label] for label in (1, 0))
            found.append((true @ wins(values, truths) * false).sum(dim=-1) / (true.sum(dim=-1) * false.sum(dim=-1)))
    return torch.stack(found, dim=-1)


def print_row(name: str, cells: Sequence[tuple[float, float, float] | None]) -> None:
    print(f"| {name} | {' | '.join('{:.3f} ({:.3f} to {:.3f})'.format(*cell) if cell else '' for cell in cells)} |")


def plot(table: dict[str, dict[int, Any]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for name, cells in table.items():
        means, lows, highs = torch.tensor([cells[count] for count in sorted(cells)]).T
        panel = panels[int(name.startswith("without") or "teacher" in name)]
        places = [COUNTS.index(count) + 0.03 * len(panel.containers) for count in sorted(cells)]
        panel.errorbar(places, means, torch.stack([means - lows, highs - means]), marker="o", markersize=4, label=name)
    for panel, title in zip(panels, ("With the negations given", "With a teacher's, and a part left out"), strict=True):
        panel.set(title=title, xlabel="Labels", xticks=range(len(COUNTS)), xticklabels=[*COUNTS[:-1], "all"])
        if panel.containers:
            panel.legend(fontsize="small", loc="lower right")
    panels[0].set(ylabel="AUROC on held-out statements", ylim=(0.45, 1))
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=["labels", "terms", "random"], help="All by default.")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--ccs", type=int, nargs="*", default=[0], help="The numbers of labels to try it with.")
    parser.add_argument("--teacher", help="By default, the model itself.")
    add_model_options(parser)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", FitWarning)
    benchmark = Benchmark(arguments)
    for part in arguments.parts:
        getattr(benchmark, part)()
    benchmark.report()


if __name__ == "__main__":
    main()
