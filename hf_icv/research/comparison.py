"""`Comparison`: AUROCs of several probes on several test sets."""

from collections.abc import Iterator

from hf_icv.records import Record
from hf_icv.store.report import Estimate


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

    def tables(self) -> Iterator[tuple[list[str], list[list[str]]]]:
        """At each probe's layer, over all layers, and then the effects if there are any."""
        tests = list(self.test_examples)
        chosen = {f"{p.name}{'' if p.layer is None else f' ({p.layer})'}": p.at_layer for p in self.probes}
        chosen["the model's output"] = self.own_output
        means = {probe.name: probe.all_layers for probe in self.probes}
        for heading, rows in (("At its block", chosen), ("Mean over blocks", means)):
            yield [heading, *tests], [[name, *(str(row[test]) for test in tests)] for name, row in rows.items()]
        if self.effects:
            test = tests[-1]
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
