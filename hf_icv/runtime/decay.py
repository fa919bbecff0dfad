"""Schedules that weaken λ as generation goes on."""

import math
import re
import reprlib
from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from numbers import Integral, Real
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import LogitsProcessor

_NUMBER = r"\d+|\d*\.\d+"


class LambdaDecay(LogitsProcessor, ABC):
    """The base class of schedules that weaken steering as generation goes on. A subclass defines `factor`.

    Give a schedule as a config's `decay`, or pass it to `generate` in `logits_processor`. It holds no state, so you can
    reuse it. It never runs as a logits processor, which would be too late for the pass that it controls, and out of
    order in assisted decoding. Instead, the steered model evaluates it at each token's position.
    """

    @abstractmethod
    def factor(self, step: Tensor) -> Tensor:
        """The factor on the vector at each integer step. Step t produces new token t, and 0 also covers the prompt."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> NoReturn:
        raise ValueError(
            f"{type(self).__name__} was given to a model that is not steered, where it would do nothing. "
            "Call generate on the SteeredModelForCausalLM, with the decay directly in logits_processor."
        )


@dataclass(frozen=True)
class ExponentialDecay(LambdaDecay):
    """At step t, the factor is max(`floor`, `rate`ᵗ). The rate, and every schedule's floor, must be from 0 to 1."""

    rate: float
    floor: float = 0.0

    def __post_init__(self) -> None:
        _check_fraction(self, "rate")
        _check_fraction(self, "floor")

    def factor(self, step: Tensor) -> Tensor:
        return torch.pow(self.rate, step.float()).clamp_min(self.floor)


@dataclass(frozen=True)
class _FiniteDecay(LambdaDecay):
    """Falls from 1 at step 0 to `floor` at `steps`, and stays there."""

    steps: int
    floor: float = 0.0

    def __post_init__(self) -> None:
        if isinstance(self.steps, bool) or not isinstance(self.steps, Integral) or not 0 < self.steps < 2**31:
            raise ValueError(f"{type(self).__name__} needs a positive integer for steps, not {self.steps!r}.")
        object.__setattr__(self, "steps", int(self.steps))
        _check_fraction(self, "floor")

    @abstractmethod
    def _remaining(self, progress: Tensor) -> Tensor:
        """From 1 to 0, as `progress` goes from 0 to 1."""

    def factor(self, step: Tensor) -> Tensor:
        return self.floor + (1 - self.floor) * self._remaining((step / self.steps).clamp_max(1))


class LinearDecay(_FiniteDecay):
    """The factor falls in a straight line from 1 to `floor` over `steps` steps, and then stays there."""

    def _remaining(self, progress: Tensor) -> Tensor:
        return 1 - progress


class CosineDecay(_FiniteDecay):
    """The factor falls along half a cosine from 1 to `floor` over `steps` steps, and then stays there."""

    def _remaining(self, progress: Tensor) -> Tensor:
        return (1 + torch.cos(math.pi * progress)) / 2


class StepDecay(_FiniteDecay):
    """The factor is 1 for the first `steps` new tokens, and then `floor`."""

    def _remaining(self, progress: Tensor) -> Tensor:
        return (progress < 1).float()


SCHEDULES: dict[str, type[ExponentialDecay | LinearDecay | CosineDecay | StepDecay]] = {
    "exponential": ExponentialDecay,
    "linear": LinearDecay,
    "cosine": CosineDecay,
    "step": StepDecay,
}


def decay_to_dict(decay: LambdaDecay) -> dict[str, Any]:
    for name, schedule in SCHEDULES.items():
        if isinstance(decay, schedule) and type(decay) is schedule:
            return {"schedule": name, **asdict(decay)}
    raise ValueError(
        f"Cannot save the decay {type(decay).__name__}: a saved adapter holds no code, so only "
        f"{', '.join(schedule.__name__ for schedule in SCHEDULES.values())} can be stored. Set the config's "
        "decay to None, and pass yours to generate in logits_processor."
    )


def decay_from_dict(stored: dict[str, Any]) -> LambdaDecay:
    settings = dict(stored)
    name = settings.pop("schedule", None)
    if name not in SCHEDULES:
        raise ValueError(f"decay has the unknown schedule {name!r}. The known ones are {list(SCHEDULES)}.")
    try:
        return SCHEDULES[name](**settings)
    except TypeError:
        raise ValueError(f"decay has settings {list(settings)} that do not fit the schedule {name!r}.") from None


def parse_decay(text: str) -> LambdaDecay | None:
    """From NAME:VALUE[:FLOOR], or from "none"."""
    if text == "none":
        return None
    name, *values = text.split(":")
    if name not in SCHEDULES or len(values) not in (1, 2) or not all(re.fullmatch(_NUMBER, v) for v in values):
        raise ValueError(
            f"{reprlib.repr(text)} is not NAME:VALUE[:FLOOR], such as exponential:0.9. The names are "
            f"{', '.join(SCHEDULES)}."
        )
    numbers: list[Any] = [int(value) if value.isdigit() else float(value) for value in values]
    return SCHEDULES[name](*numbers)


def spell_decay(decay: LambdaDecay | None) -> str:
    """For a digest: a built-in schedule by its stored form, and anything else as it shows itself."""
    if decay is None or type(decay) not in SCHEDULES.values():
        return repr(decay)
    (_, name), *settings = decay_to_dict(decay).items()
    return f"{name.title()}Decay({', '.join(f'{key}={value}' for key, value in settings)})"


def _check_fraction(decay: LambdaDecay, name: str) -> None:
    value = getattr(decay, name)
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{type(decay).__name__} needs a number from 0 to 1 for {name}, not {value!r}.")
    object.__setattr__(decay, name, float(value))
