"""`SteeringVector`: one direction per block, with arithmetic."""

import math
import operator
from collections.abc import Mapping
from numbers import Real
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Origin(NamedTuple):
    """What is known of where a vector came from. It follows the vector through sums and products."""

    model_hint: str | None = None
    bases: tuple[Any, ...] = ()
    """Records of the models that it was fitted on."""
    rule: str | None = None
    """The one that its maker meant."""
    uncalibrated: bool = False
    """Whether its length says nothing of how hard to steer."""
    files: tuple[str, ...] = ()
    """The names of those that it was read from."""
    rows: int | None = None
    """Of the matrix that it was read from, if it was assumed that the first is the embeddings'."""

    def joined(self, other: "Origin") -> "Origin":
        bases = (*self.bases, *(base for base in other.bases if base not in self.bases))
        hint, rule = self.model_hint or other.model_hint, self.rule or other.rule
        files = tuple(dict.fromkeys(self.files + other.files))
        return Origin(hint, bases, rule, self.uncalibrated or other.uncalibrated, files, self.rows or other.rows)


class SteeringVector:
    """An immutable set of directions, with one for each block that it steers.

    Vectors support `+`, `-`, `==` and multiplication by a number. In a sum, a missing block counts as zero.

    Args:
        directions: A mapping from a block's index, counted from 0, to a tensor of shape `[hidden]`.
        model_hint: The type of model that a GGUF file says the vector is for. Using it on another type raises an error.
            It is also available as an attribute.
    """

    __slots__ = ("_directions", "_origin")
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to `__rmul__`

    def __init__(self, directions: Mapping[int, Tensor], *, model_hint: str | None = None) -> None:
        if not isinstance(directions, Mapping):
            raise TypeError(f"directions must map block indices to tensors, got {type(directions).__name__}.")
        if not directions:
            raise ValueError("directions is empty. A steering vector needs a direction for at least one block.")
        checked = dict(_check_direction(layer, direction) for layer, direction in directions.items())
        widths = sorted({len(direction) for direction in checked.values()})
        if len(widths) > 1:
            raise ValueError(f"The directions have widths {widths}. All must have the model's hidden size.")
        self._directions = dict(sorted(checked.items()))
        self._origin = Origin(model_hint)

    @property
    def model_hint(self) -> str | None:
        return self._origin.model_hint

    @property
    def directions(self) -> Mapping[int, Tensor]:
        """Float32 copies of the directions, in block order."""
        return MappingProxyType({layer: direction.clone() for layer, direction in self._directions.items()})

    @property
    def hidden_size(self) -> int:
        """The length of each direction."""
        return len(next(iter(self._directions.values())))

    def __add__(self, other: "SteeringVector") -> "SteeringVector":
        if not isinstance(other, SteeringVector):
            return NotImplemented
        if other.hidden_size != self.hidden_size:
            raise ValueError(
                f"Cannot combine vectors of width {self.hidden_size} and {other.hidden_size}. "
                "Fit both on the same model."
            )
        mine, theirs, zero = self._directions, other._directions, torch.zeros(())
        sums = {layer: mine.get(layer, zero) + theirs.get(layer, zero) for layer in mine | theirs}
        return vector_from(sums, self._origin.joined(other._origin))

    def __sub__(self, other: "SteeringVector") -> "SteeringVector":
        return self + -other if isinstance(other, SteeringVector) else NotImplemented

    def __neg__(self) -> "SteeringVector":
        return self * -1

    def __mul__(self, factor: float) -> "SteeringVector":
        if not isinstance(factor, Real):
            return NotImplemented
        if not math.isfinite(factor):
            raise ValueError(f"Cannot scale a vector by {factor}. Use a finite number.")
        scaled = {layer: row * float(factor) for layer, row in self._directions.items()}
        return vector_from(scaled, self._origin)

    __rmul__ = __mul__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SteeringVector):
            return NotImplemented
        mine, theirs = self._directions, other._directions
        return mine.keys() == theirs.keys() and all(torch.equal(mine[layer], theirs[layer]) for layer in mine)

    def __repr__(self) -> str:
        return f"SteeringVector(layers={list(self._directions)}, hidden_size={self.hidden_size})"


def vector_from(directions: Mapping[int, Tensor], origin: Origin) -> SteeringVector:
    vector = SteeringVector(directions)
    vector._origin = origin
    return vector


def origin_of(vector: SteeringVector) -> Origin:
    return vector._origin


def _check_direction(layer: int, direction: Tensor) -> tuple[int, Tensor]:
    if not hasattr(layer, "__index__") or layer < 0:
        raise ValueError(
            f"{layer!r} is not a zero-based block index. A vector does not know the model's depth, so its "
            "keys are integers from 0 up."
        )
    with torch.inference_mode(False):  # a tensor made in inference mode could not join a backward pass
        direction = torch.as_tensor(direction).detach().to("cpu", torch.float32, copy=True)
    if direction.ndim != 1 or not len(direction):
        raise ValueError(f"The direction for block {layer} has shape {list(direction.shape)}, not [hidden].")
    if not direction.isfinite().all():
        raise ValueError(f"The direction for block {layer} holds NaN or infinity. Fit the vector again.")
    return operator.index(layer), direction
