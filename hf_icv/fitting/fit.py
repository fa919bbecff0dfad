"""The fit: examples and an objective give a vector."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from hf_icv.fitting.examples import Examples
from hf_icv.models.runner import Runner
from hf_icv.models.workers import Workers
from hf_icv.steering.vector import SteeringVector


class Learner(NamedTuple):
    """The model that a vector is fitted on."""

    runner: Runner
    layers: list[int]
    workers: Workers


class Solution(NamedTuple):
    directions: Tensor
    """[layers, hidden]"""
    losses: tuple[float, ...] = ()
    """The loss at each step of training. A closed form has none."""


class Objective(Protocol):
    """What makes a vector good, and how to find it."""

    def solve(self, examples: Examples, learner: Learner) -> Solution: ...


@dataclass(frozen=True)
class Fit:
    """A vector, and how its fit went."""

    vector: SteeringVector
    examples: int
    losses: tuple[float, ...]


def fit(examples: Examples, objective: Objective, learner: Learner) -> Fit:
    """Solve the objective for the learner's layers."""
    directions, losses = objective.solve(examples, learner)
    return Fit(SteeringVector(dict(zip(learner.layers, directions.cpu(), strict=True))), len(examples.targets), losses)
