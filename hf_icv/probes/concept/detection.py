"""`Detection`: how much a concept probe finds, for each rate of false alarms."""

from typing import Annotated, ClassVar, Self

from pydantic import Field
from torch import Tensor

from hf_icv.maths.metrics import auroc, fewest_for_rate, found_at
from hf_icv.records import Count, Record
from hf_icv.store.findings import Measurement, Picture, Table, panels

Share = Annotated[float, Field(ge=0, le=1)]

_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_IN_TABLES = (0.01, 0.05)


class Rates(Record):
    false_alarms: Share
    """The share of the texts without the concept that are flagged."""
    found: Share
    """The share of those with it that are."""


class Detection(Measurement):
    """A concept probe's figures on labelled texts. Print it for a table, or `plot` it."""

    field: ClassVar[str] = "detection"

    with_concept: Count
    without: Count
    auroc: Share
    at_threshold: Rates
    """At the probe's own threshold."""
    found: Annotated[dict[float, Share], Field(max_length=64)]
    """By the rate of false alarms, with the best cutoff for these texts. A rate needs about 1 / rate texts without."""

    @classmethod
    def of(cls, scores: Tensor, labels: Tensor, threshold: float) -> Self:
        """A text whose label is NaN is left out."""
        without, with_concept = (scores[labels == label] for label in (0, 1))
        if not len(without) or not len(with_concept):
            raise ValueError("The labels must have both classes: 1 for a text with the concept, and 0 for one without.")
        alarms, found = (float((each >= threshold).double().mean()) for each in (without, with_concept))
        rates = [rate for rate in _RATES if len(without) >= fewest_for_rate(rate)]
        return cls(
            with_concept=len(with_concept),
            without=len(without),
            auroc=float(auroc(scores[~labels.isnan()], labels[~labels.isnan()])),
            at_threshold=Rates(false_alarms=alarms, found=found),
            found={rate: found_at(with_concept, without, rate) for rate in rates},
        )

    def tables(self) -> list[Table]:
        rows = [["The probe's threshold", f"{self.at_threshold.false_alarms:.1%}", f"{self.at_threshold.found:.1%}"]]
        for rate in _IN_TABLES:
            found = f"{self.found[rate]:.1%}" if rate in self.found else f"needs {fewest_for_rate(rate)} texts without"
            rows.append([f"The best for {rate:.0%}", f"at most {rate:.0%}", found])
        return [(["Cutoff", "False alarms", "Found"], rows)]

    def method(self) -> str:
        return (
            f"On {self.with_concept} texts with the concept and {self.without} without. The AUROC is {self.auroc:.3f}."
        )

    def plot(self, file: Picture) -> None:
        figure, (axes,) = panels(1)
        axes.plot([100 * rate for rate in self.found], [100 * found for found in self.found.values()], marker="o")
        axes.set(xscale="log", xlabel="False alarms (%)", ylabel="Found (%)", ylim=(0, 103))
        axes.set_xticks([100 * rate for rate in self.found], [f"{100 * rate:g}" for rate in self.found])
        axes.minorticks_off()
        figure.savefig(file, dpi=90)
