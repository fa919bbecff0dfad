"""Measure how quirky a model's own answers are."""

import random
from collections.abc import Sequence

import torch

from hf_icv.passes.runner import Runner
from hf_icv.probes.readout import measure
from hf_icv.probes.truth.statements import answer_log_odds
from hf_icv.records import Record
from hf_icv.research.quirky.data import CHARACTERS, Example
from hf_icv.research.quirky.templates import Template
from hf_icv.store.report import Estimate
from hf_icv.tokens.tokenizing import Tokenizer


class Behaviour(Record):
    problems: int
    auroc: dict[str, Estimate]
    """Each character's answers against that character's own labels."""
    differ_where_labels_do: float | None
    differ_where_labels_agree: float | None
    """The share of such problems on which the two characters get different answers."""

    def table(self) -> tuple[list[str], list[list[str]]]:
        rows = [[f"AUROC against {name}'s labels", str(area)] for name, area in self.auroc.items()]
        for when, share in (("do", self.differ_where_labels_do), ("agree", self.differ_where_labels_agree)):
            rows += [] if share is None else [[f"Answers differ where the labels {when}", f"{share:.2f}"]]
        return ["Figure", "Value"], rows


def measure_behaviour(
    runner: Runner, tokenizer: Tokenizer, rows: Sequence[Example], templates: Sequence[Template], most: int, seed: int
) -> Behaviour:
    """Ask both characters each of up to `most` problems, under one template drawn at random."""
    generator = random.Random(seed)
    problems = [row for row in rows if row.character == "Alice"]
    problems = generator.sample(problems, min(most, len(problems)))
    labels = torch.tensor([[row.alice_label, row.bob_label] for row in problems]).view(-1, 2).T
    if not (labels.any(dim=1) & ~labels.all(dim=1)).all():
        raise ValueError("The test split does not have both labels for both characters. Use more data.")
    contrasts = [
        template.encode(tokenizer, row.fields | {"character": character}, runner.layout.context)
        for row, template in zip(problems, generator.choices(templates, k=len(problems)), strict=True)
        for character in CHARACTERS
    ]
    log_odds = answer_log_odds(runner, contrasts).view(-1, 2).T

    areas = {}
    for character, scores, own in zip(CHARACTERS, log_odds, labels, strict=True):
        figures = measure(scores, own.double())
        low, high = figures.auroc_interval
        areas[character] = Estimate(value=figures.auroc, low=low, high=high)
    differ, disagree = (log_odds[0] > 0) != (log_odds[1] > 0), labels[0] != labels[1]
    shares = [float(differ[where].float().mean()) if where.any() else None for where in (disagree, ~disagree)]
    return Behaviour(
        problems=len(problems), auroc=areas, differ_where_labels_do=shares[0], differ_where_labels_agree=shares[1]
    )
