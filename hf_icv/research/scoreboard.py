"""Compare probe methods, or settings of α, β, γ and σ, on shared statistics and shared resamples."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeAlias

import torch
from torch import Tensor

from hf_icv.maths.metrics import auroc, mean_with_interval, wins
from hf_icv.maths.vincs import Weights
from hf_icv.probes.readout import Readout, earliest_informative
from hf_icv.probes.truth.config import ProbeConfig
from hf_icv.probes.truth.contrast import ContrastPairs, margins
from hf_icv.records import Record
from hf_icv.store.report import Estimate

_LEVELS = (0.0, 0.25, 1.0, 4.0)
_POINTS = list(itertools.product((0.0, 1.0), _LEVELS, (0.0, 1.0), _LEVELS))  # α is off or on
Candidate: TypeAlias = Callable[[ContrastPairs], Readout]
LayerScores: TypeAlias = dict[str, list[Tensor]]
"""For each name, [candidates, examples] on the validation set and then on each test set."""

_METHODS = {
    "VINC-S": "vincs",
    "CRC": "crc",
    "difference in means": "mean_diff",
    "CCS": "ccs",
    "logistic regression": "logistic",
}
_RANDOM_DIRECTIONS = 20


class Areas(Record):
    """An AUROC, or a difference of AUROCs, for each test set."""

    at_layer: dict[str, Estimate]
    """At the earliest informative layer."""
    all_layers: dict[str, Estimate]
    """Averaged over the layers."""


class ProbeResult(Areas):
    name: str
    weights: tuple[float, float, float, float] | None
    layer: int | None
    """`None` for a mean over random directions, each of which has its own."""
    by_layer: dict[str, tuple[float, ...]]


class Comparison(Record):
    layers: tuple[int, ...]
    fitted_examples: int
    validation_examples: int
    test_examples: dict[str, int]
    probes: tuple[ProbeResult, ...]
    own_output: dict[str, Estimate]
    effects: dict[str, Areas]
    """After a sweep, the mean change that adding each term makes."""

    @property
    def hardest(self) -> str:
        """The last test set, by which settings are ranked."""
        return list(self.test_examples)[-1]

    def best(self, count: int) -> Self:
        ranked = sorted(self.probes, key=lambda probe: -probe.all_layers[self.hardest].value)
        return self.having(probes=ranked[:count])

    def tables(self) -> Iterator[tuple[list[str], list[list[str]]]]:
        """At each probe's layer, over all layers, and then the effects if there are any."""
        tests = list(self.test_examples)
        chosen = {f"{p.name}{'' if p.layer is None else f' ({p.layer})'}": p.at_layer for p in self.probes}
        chosen["the model's output"] = self.own_output
        means = {probe.name: probe.all_layers for probe in self.probes}
        for heading, rows in (("At its block", chosen), ("Mean over blocks", means)):
            yield [heading, *tests], [[name, *(str(row[test]) for test in tests)] for name, row in rows.items()]
        if self.effects:
            test = self.hardest
            changes = [
                [term, _signed(e.at_layer[test]), _signed(e.all_layers[test])] for term, e in self.effects.items()
            ]
            yield [f"Change in {test} from adding", "At its block", "Mean over blocks"], changes

    def method(self) -> str:
        tested = ", ".join(f"{count} ({name})" for name, count in self.test_examples.items())
        return (
            f"AUROC. Fitted on {self.fitted_examples} examples, block chosen on {self.validation_examples} others, "
            f"tested on {tested}. Brackets hold 95% bootstrap intervals over the test examples."
        )


def _signed(change: Estimate) -> str:
    return f"{change.value:+.3f} ({change.low:+.3f} to {change.high:+.3f})"


def _setting(point: tuple[float, ...]) -> Weights | None:
    """Scaled to β + γ + σ = 1, so that proportional settings are equal. `None` if there is nothing to find."""
    variance, *others = point
    if not sum(others) or not (variance or others[1] or others[2]):
        return None
    return Weights(variance, *(round(weight / sum(others), 9) for weight in others))


SWEPT_WEIGHTS = [setting for setting in dict.fromkeys(map(_setting, _POINTS)) if setting]
_NAMES = {weights: "α={:.2g} β={:.2g} γ={:.2g} σ={:.2g}".format(*weights) for weights in SWEPT_WEIGHTS}


def with_and_without(term: str) -> Iterator[tuple[Weights, Weights]]:
    """Each distinct pair of a setting that has the term, and the same point of the grid without it."""
    place = Weights._fields.index(term)
    pairs = ((_setting(point), _setting((*point[:place], 0.0, *point[place + 1 :]))) for point in _POINTS)
    return ((on, off) for on, off in dict.fromkeys(pairs) if on and off and on != off)


def methods(seed: int) -> dict[str, list[Candidate]]:
    """Each method with its defaults, and random directions, whose signs are chosen like any probe's."""

    def random_direction(fit: ContrastPairs, number: int) -> Readout:
        generator = torch.Generator().manual_seed(seed * _RANDOM_DIRECTIONS + number)
        return fit.along(torch.randn(fit.x.shape[-1], generator=generator))

    candidates: dict[str, list[Candidate]] = {
        name: [partial(ContrastPairs.readout, config=ProbeConfig(method, seed=seed))]
        for name, method in _METHODS.items()
    }
    return candidates | {"random directions": [partial(random_direction, number=n) for n in range(_RANDOM_DIRECTIONS)]}


def swept_candidates() -> dict[str, list[Candidate]]:
    """One candidate for each setting of the weight sweep."""
    return {
        name: [partial(ContrastPairs.readout, config=ProbeConfig("vincs", *weights))]
        for weights, name in _NAMES.items()
    }


def score_layer(
    fit: ContrastPairs, candidates: Mapping[str, Sequence[Candidate]], sets: Sequence[Tensor]
) -> LayerScores:
    """Fit each candidate, and score the `sets`, each [examples, templates, 2, hidden]."""
    # A readout is linear and averages over templates, so average first, once for all candidates.
    centroids = [x.double().mean(dim=1, keepdim=True) for x in sets]
    readouts = {name: [candidate(fit) for candidate in group] for name, group in candidates.items()}
    return {
        name: [torch.stack([margins(readout, x) for readout in group]) for x in centroids]
        for name, group in readouts.items()
    }


@dataclass(frozen=True)
class Scoreboard:
    """Every candidate's scores at every layer, from which the figures follow."""

    scores: Mapping[int, LayerScores]
    validation_labels: Tensor
    test_labels: Mapping[str, Tensor]
    seed: int

    def comparison(self, fitted_examples: int, own_log_odds: Mapping[str, Tensor]) -> Comparison:
        names = list(next(iter(self.scores.values())))
        return Comparison(
            layers=tuple(self.scores),
            fitted_examples=fitted_examples,
            validation_examples=len(self.validation_labels),
            test_examples={test: len(labels) for test, labels in self.test_labels.items()},
            probes=tuple(map(self._result, names)),
            own_output={test: self._estimate(wins(own, self.test_labels[test])) for test, own in own_log_odds.items()},
            effects={term: self._effect(term) for term in Weights._fields} if names == list(_NAMES.values()) else {},
        )

    def _stacked(self, name: str, place: int) -> Tensor:
        """[candidates, layers, examples]"""
        return torch.stack([scores[name][place] for scores in self.scores.values()], dim=1)

    def _chosen(self, name: str) -> list[int]:
        """The place of each candidate's layer. Only the validation set has a say."""
        areas = auroc(self._stacked(name, 0), self.validation_labels)
        return [earliest_informative(dict(enumerate(row))) for row in areas.tolist()]

    def _areas(self, mixture: Mapping[str, float]) -> dict[str, dict[str, Estimate]]:
        """Of a weighted sum of the probes' AUROCs."""
        found: dict[str, dict[str, Estimate]] = {"at_layer": {}, "all_layers": {}}
        chosen = {name: self._chosen(name) for name in mixture}
        for place, (test, labels) in enumerate(self.test_labels.items(), start=1):
            at_layer = all_layers = torch.zeros(())
            for name, weight in mixture.items():
                scores = self._stacked(name, place)
                at_layer = at_layer + weight * wins(scores[range(len(scores)), chosen[name]], labels)
                all_layers = all_layers + weight * wins(scores, labels)
            found["at_layer"][test], found["all_layers"][test] = self._estimate(at_layer), self._estimate(all_layers)
        return found

    def _result(self, name: str) -> ProbeResult:
        chosen = self._chosen(name)
        return ProbeResult(
            name=name,
            weights=next((weights for weights in SWEPT_WEIGHTS if _NAMES[weights] == name), None),
            layer=list(self.scores)[chosen[0]] if len(chosen) == 1 else None,
            by_layer={
                test: tuple(auroc(self._stacked(name, place), labels).mean(dim=0).tolist())
                for place, (test, labels) in enumerate(self.test_labels.items(), start=1)
            },
            **self._areas({name: 1.0}),
        )

    def _effect(self, term: str) -> Areas:
        pairs, mixture = list(with_and_without(term)), dict.fromkeys(_NAMES.values(), 0.0)
        for on, off in pairs:
            mixture[_NAMES[on]] += 1 / len(pairs)
            mixture[_NAMES[off]] -= 1 / len(pairs)
        return Areas(**self._areas(mixture))

    def _estimate(self, matrix: Tensor) -> Estimate:
        value, low, high = mean_with_interval(matrix, self.seed)
        return Estimate(value=value, low=low, high=high)
