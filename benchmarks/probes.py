"""Truth probes, fitted on 200 statements of each of three public files and tested on subjects left out whole.

    python -m benchmarks.probes DIR [default] [methods] [weights]

DIR holds cities.csv, neg_cities.csv and larger_than.csv from github.com/saprmarks/geometry-of-truth (datasets/).
"default" goes through `fit_probe` and `assess`. The other parts capture activations once, and share them among fits.
"weights" sweeps VINC-S, and always on the development statements.
"""

import argparse
import itertools
from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial
from pathlib import Path
from statistics import fmean

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from benchmarks.statements import PUBLIC, Rows, public, written
from benchmarks.tasks import MEDIUM, load
from hf_icv import ProbeConfig, fit_probe
from hf_icv.maths.metrics import calibration_error
from hf_icv.maths.vincs import CONCEPTS, Weights
from hf_icv.passes.capture import capture
from hf_icv.passes.runner import Runner
from hf_icv.probes.readout import earliest_informative
from hf_icv.probes.truth.contrast import ContrastPairs, Vincs, in_pairs
from hf_icv.probes.truth.direct import Direct
from hf_icv.probes.truth.method import TruthMethod
from hf_icv.probes.truth.statements import answer_log_odds, encode_contrasts
from hf_icv.probes.truth.templates import CHAT_QUESTION, STYLES
from hf_icv.probes.validation import hold_out, set_aside
from hf_icv.text.copies import families

FITTED = 200
ROWS = {"test": (slice(FITTED), slice(FITTED, 500)), "development": (slice(-300, -100), slice(-100, None))}

Scorer = Callable[["Statements"], Tensor]

CONTRASTS, DIRECT = Vincs(STYLES["default"], False), Direct((CHAT_QUESTION,), True)


class Statements:
    """Labelled statements, and what the model makes of them."""

    def __init__(self, model: str, rows: Rows) -> None:
        self.model, self.tokenizer = load(model)
        self.runner = Runner(self.model)
        self.texts, self.labels = [text for text, _ in rows], torch.tensor([label for _, label in rows]).double()

    def read(self, method: TruthMethod) -> Tensor:
        """[layers, examples, texts, hidden]"""
        texts = method.encode(self.tokenizer, self.texts, self.runner.layout)
        return torch.cat(list(capture(self.runner, texts, range(self.runner.layout.depth), "last"))).cpu().movedim(2, 0)

    @cached_property
    def contrasts(self) -> Tensor:
        return self.read(CONTRASTS)

    @cached_property
    def direct(self) -> Tensor:
        return self.read(DIRECT)

    @cached_property
    def own(self) -> Tensor:
        asked = encode_contrasts(self.tokenizer, self.texts, [CHAT_QUESTION], True, self.runner.layout)
        return answer_log_odds(self.runner, asked)

    @cached_property
    def embeddings(self) -> Tensor:
        table = self.model.get_input_embeddings().weight.detach()
        return torch.stack([table[ids].mean(dim=0) for ids in self.tokenizer(self.texts)["input_ids"]])


class Benchmark:
    def __init__(self, folder: Path, model: str, split: str) -> None:
        fitted, tested = ROWS[split]
        files = {name: public(folder, name) for name in PUBLIC}
        self.train = Statements(model, [row for rows in files.values() for row in rows[fitted]])
        self.files = torch.arange(len(PUBLIC)).repeat_interleave(FITTED)
        sets = {name: rows[tested] for name, rows in files.items()} | written(split)
        self.tests = {name: Statements(model, rows) for name, rows in sets.items()}

    def default(self) -> None:
        train = self.train
        probe = fit_probe(train.model, train.tokenizer, train.texts, train.labels)
        control = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(train.embeddings, train.labels)
        print(probe)
        heading("Set", "Probe", "Own answer", "Embeddings", "Flagged", "Confidently wrong", "ECE")
        table = {}
        for name, data in self.tests.items():
            found = probe.assess(data.model, data.tokenizer, data.texts)
            wrong = (found.probability - data.labels).abs() > 0.8
            scores = found.probability, data.own, control.decision_function(data.embeddings)
            shares = (mask.double().mean() for mask in (found.unfamiliar, wrong))
            error = calibration_error(found.probability, data.labels)
            table[name] = [*(roc_auc_score(data.labels, each) for each in scores), *map(float, shares), error]
            print_row(name, table[name])
        for name, names in (("Mean of the files", PUBLIC), ("Mean of those left out", table.keys() - PUBLIC)):
            print_row(name, map(fmean, zip(*(table[name] for name in names), strict=True)))

    def methods(self) -> None:
        for title, files in (("All three files", 3), ("cities alone", 1)):
            self.table(title, self.fit_all(self.files < files))

    def weights(self) -> None:
        grid = [Weights(1, beta, 1, sigma) for beta in (0, 0.5, 2, 8) for sigma in (1, 4, 16, 64, 256)]
        for title, files in (("All three files", 3), ("cities alone", 1)):
            fits = {str(tuple(weights)): ProbeConfig("vincs", *weights) for weights in grid}
            self.table(title, self.fit_contrasts(self.files < files, fits, labelled=True))

    def table(self, title: str, scorers: dict[str, Scorer]) -> None:
        heading(title, *PUBLIC, "Left out, affirmed", "Left out, negated")
        for name, score in scorers.items():
            areas = [roc_auc_score(data.labels, score(data)) for data in self.tests.values()]
            print_row(name, [*areas[:3], fmean(areas[3::2]), fmean(areas[4::2])])

    def split(self, rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The places of those fitted on and those checked, as `fit_probe` splits them."""
        places = rows.nonzero()[:, 0]
        texts = [self.train.texts[place] for place in places]
        held_out, checked = hold_out(texts, labels[rows], 0.2, 0, families(texts))
        return places[~held_out], places[checked]

    def fit_all(self, rows: Tensor) -> dict[str, Scorer]:
        def named(*methods: str) -> dict:
            return {method: ProbeConfig(method) for method in methods}

        supervised = self.fit_contrasts(rows, named("vincs", "crc", "mean_diff", "ccs", "logistic"), labelled=True)
        unsupervised = self.fit_contrasts(rows, named("vincs", "crc", "ccs"), labelled=False)
        scorers = self.fit_direct(rows) | supervised | {f"{name}, no labels": fit for name, fit in unsupervised.items()}
        return scorers | {"the model's own answer": lambda data: data.own}

    def fit_contrasts(self, rows: Tensor, fits: dict, *, labelled: bool) -> dict[str, Scorer]:
        train = self.train
        labels = train.labels if labelled else (train.own > train.own[rows].median()).double()
        fitted, _ = self.split(rows, labels)
        texts = [train.texts[place] for place in fitted]
        aside = set_aside(texts, labels[fitted], torch.ones(len(texts), dtype=torch.bool), 0, families(texts))

        def layer_fit(layer: int, part: Tensor) -> ContrastPairs:
            return ContrastPairs(in_pairs(train.contrasts[layer, part]), labels[part], CONCEPTS, supervised=labelled)

        areas: dict[str, dict[int, float]] = {name: {} for name in fits}
        for layer, x in enumerate(train.contrasts):
            trial = layer_fit(layer, fitted[~aside])
            for name, how in fits.items():
                areas[name][layer] = roc_auc_score(
                    labels[fitted[aside]], CONTRASTS.log_odds(trial.readout(how), x[fitted[aside]])
                )

        def scorer(layer: int, how: ProbeConfig) -> Scorer:
            readout = layer_fit(layer, fitted).readout(how)
            return lambda data: CONTRASTS.log_odds(readout, data.contrasts[layer])

        return {name: scorer(earliest_informative(areas[name]), how) for name, how in fits.items()}

    def fit_direct(self, rows: Tensor) -> dict[str, Scorer]:
        """The default method, and what else can be done with its readings."""
        train, (fitted, checked) = self.train, self.split(rows, self.train.labels)
        labels, files = train.labels[fitted], self.files[fitted]
        none = torch.zeros(len(labels), dtype=torch.bool)
        fits = [DIRECT.fit_layer(x[fitted], Rows(labels, True, none, none, none), ProbeConfig()) for x in train.direct]
        layer = DIRECT.choose_layer({layer: fit.unseen for layer, fit in enumerate(fits)}, labels)

        def worst_file(scores: Tensor) -> float:
            kept = (checked[self.files[checked] == file] for file in files.unique())
            return min(roc_auc_score(train.labels[part], scores[part]) for part in kept)

        def by_worst_file(score: Callable[[int, Statements], Tensor]) -> Scorer:
            return partial(score, max(range(len(fits)), key=lambda layer: worst_file(score(layer, train))))

        def regressed(layer: int, data: Statements) -> Tensor:
            return DIRECT.log_odds(fits[layer].readout, data.direct[layer])

        def least_squares(place: int, polarity: bool, layer: int, data: Statements) -> Tensor:
            """The difference in means, or with `polarity` TTPD's general direction (Bürger et al., 2024)."""
            x, truth = train.direct[layer, fitted, place].double(), 2 * labels - 1
            for file in files.unique():
                x[files == file] -= x[files == file].mean(dim=0)
            design = torch.stack([truth, truth * torch.where(files == 1, -1, 1)][: 1 + polarity], dim=1)
            return data.direct[layer, :, place].double() @ (torch.linalg.pinv(design) @ x)[0]

        return {
            "direct": partial(regressed, layer),
            "direct, block by the worst file": by_worst_file(regressed),
            "means at the full stop": by_worst_file(partial(least_squares, 1, False)),
            "means before the answer": by_worst_file(partial(least_squares, 3, False)),
            "TTPD at the full stop": by_worst_file(partial(least_squares, 1, True)),
        }


def heading(*columns: str) -> None:
    print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}")


def print_row(name: str, values: Iterable[float]) -> None:
    print(f"| {' | '.join(itertools.chain([name], (f'{value:.3f}' for value in values)))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", default=["default", "methods"], help="default, methods or weights.")
    parser.add_argument("--model", default=MEDIUM, help="A chat model.")
    parser.add_argument("--split", choices=ROWS, default="test", help="Tune on development alone.")
    arguments = parser.parse_args()
    benchmark = cache(partial(Benchmark, arguments.folder, arguments.model))
    for part in arguments.parts:
        getattr(benchmark("development" if part == "weights" else arguments.split), part)()


if __name__ == "__main__":
    main()
