"""`ChoiceReport`: what `evaluate_choices` measured."""

from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor

from hf_icv.records import Count, Record, optional
from hf_icv.store.findings import Finding, Picture, Table, as_label, panels
from hf_icv.store.report import Estimate


class ChoiceResult(Record):
    """The figures for one `strength`, or for a baseline, which has none."""

    name: str
    strength: float | None
    mean: Estimate
    """Of P(target) / (P(target) + P(source)) over the questions."""
    by_answer: dict[str, float]
    """That mean over the questions whose target is each answer."""
    auroc: float | None
    """How well the leaning towards one of two answers ranks the questions. Shifting every leaning leaves it alone."""
    probabilities: tuple[float, ...] = optional(())
    """One for each question."""


class ChoiceReport(Finding):
    """The result of `evaluate_choices`. Print it for a table, or `plot` it."""

    field: ClassVar[str] = "choices"

    pairs: Count
    results: Annotated[tuple[ChoiceResult, ...], Field(min_length=1, max_length=256)]
    """One for each strength, in the order that they were given, and then the baselines."""
    wrong_way: float | None
    """The share of questions whose target is less likely at the highest strength than at the lowest."""
    leans_towards: str | None = optional()
    """The answer that a higher strength favours whatever the question, if that is mostly what it does."""

    @property
    def strengths(self) -> tuple[float, ...]:
        """Those of the rows of `probability`."""
        return tuple(result.strength for result in self.results if result.strength is not None)

    @property
    def probability(self) -> Tensor:
        """[strengths, pairs]: P(target) / (P(target) + P(source))."""
        return torch.tensor([result.probabilities for result in self.results if result.strength is not None])

    def tables(self) -> list[Table]:
        answers, ranked = list(self.results[0].by_answer), self.results[0].auroc is not None
        columns = ["Condition", "P(target)", *(f"Where it is {answer!r}" for answer in answers), *["AUROC"] * ranked]
        rows = [
            [each.name, str(each.mean), *(f"{x:.2f}" for x in (*each.by_answer.values(), each.auroc) if x is not None)]
            for each in self.results
        ]
        return [(columns, rows)]

    def method(self) -> str:
        sentences = [f"The target's share of the two choices' probability, on {self.pairs} questions."]
        if self.wrong_way is not None:
            sentences.append(f"From the lowest strength to the highest, {self.wrong_way:.0%} move the wrong way.")
        if self.leans_towards is not None:
            sentences.append(f"The adapter mostly moves the leaning towards {self.leans_towards!r}, and not the trait.")
        return " ".join([*sentences, "Brackets hold 95% intervals."])

    def plot(self, file: Picture) -> None:
        swept = sorted((each for each in self.results if each.strength is not None), key=lambda x: x.strength or 0)
        baselines, answers = [each for each in self.results if each.strength is None], list(self.results[0].by_answer)
        figure, every = panels(max(2, 1 + len(answers)))
        for axes, answer in zip(every, [None, *answers], strict=False):
            values = [each.mean.value if answer is None else each.by_answer[answer] for each in swept + baselines]
            axes.plot([each.strength for each in swept], values[: len(swept)], marker="o", label="steered")
            for index, (each, value) in enumerate(zip(baselines, values[len(swept) :], strict=True), start=1):
                axes.axhline(value, color=f"C{index}", linestyle="--", linewidth=1.2, label=as_label(each.name))
            title = "P(target)" if answer is None else as_label(f"Where it is {answer!a}")
            axes.set(title=title, xlabel="Strength", ylim=(-0.03, 1.03))
        for axes in every[1 + len(answers) :]:  # it only leaves room for the legend
            axes.set_visible(False)
        figure.legend(*every[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(file, dpi=90)

    def for_card(self, *, samples: bool) -> Self:
        results = tuple(result.having(probabilities=()) for result in self.results)
        return self.having(results=results)
