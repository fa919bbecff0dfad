"""`Intervention`: an edit of activations, with the tensors that it needs."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self, TypeAlias

import torch
from torch import Tensor

from hf_icv.interventions.vector import SteeringVector

Part: TypeAlias = Literal["block", "mlp"]
Terms: TypeAlias = Sequence[tuple[Any, ...]]
"""For each adapter that acts at a block, its λ [..., 1] and then its tensors for that block."""

TINY = 1e-20  # keeps an all-zero activation, as padding can have, from becoming 0 / 0


class Intervention(ABC):
    """An edit of the activations at some blocks. Its name in `hf_icv.registry.RULES` is a config's `rule`.

    A subclass names its tensors in `shapes`, and defines `edit`. Saving, loading, training, strengths, decays, gates,
    batching and serving follow from those two.

    Args:
        layers: The blocks that it edits, counted from 0, in rising order.
        tensors: Each of those in `shapes`, with a row for each of the `layers`.
    """

    shapes: ClassVar[Mapping[str, tuple[str, ...]]]
    """The dimensions of each tensor at one block. `"hidden"` is the model's width, and other names are free."""
    part: ClassVar[Part] = "block"
    """The part of a block whose output it edits."""
    takes_away: ClassVar[bool] = False
    """Whether λ = 1 is its whole effect, so that there is no scale to find."""
    frozen: ClassVar[Collection[str]] = ()
    """The tensors that stay as they are in a trainable model."""

    def __init__(self, layers: Sequence[int], **tensors: Tensor) -> None:
        if tensors.keys() != self.shapes.keys():
            raise ValueError(
                f"{type(self).__name__} needs the tensors {list(self.shapes)}, but there are {list(tensors)}. Use the "
                "rule that they were fitted for."
            )
        self.layers = list(layers)
        self.tensors = {name: tensors[name] for name in self.shapes}
        rows = zip(*(tensor.unbind() for tensor in self.tensors.values()), strict=False)  # `check` compares the counts
        self._rows = dict(zip(self.layers, rows, strict=False))

    @staticmethod
    @abstractmethod
    def edit(hidden: Tensor, terms: Terms) -> Tensor:
        """`hidden` [..., hidden] after the edits of all `terms`, and exactly `hidden` where every λ is 0.

        It has the model's dtype, and the terms are in float32. The result is cast back.
        """

    @classmethod
    def overwrite(cls, hidden: Tensor, terms: Terms) -> Tensor:
        """`edit`, with leave to write over `hidden`. In half precision that saves the kernel that casts the result."""
        return cls.edit(hidden, terms)

    def term(self, layer: int, weight: Tensor, ceiling: float | None) -> tuple[Any, ...]:
        """What `edit` gets of this adapter at one block, given its λ and the config's ceiling there."""
        return weight, *self._rows[layer]

    def constant_shift(self) -> SteeringVector | None:
        """What λ = 1 adds to the blocks' outputs, if that is the same for every token. Merging and exports need it."""
        return None

    def state_dict(self) -> dict[str, Tensor]:
        """The tensors as they are saved, under names such as `"directions.12"`."""
        rows = self.map(lambda tensor: tensor.detach().cpu())._rows
        return {f"{name}.{n}": row.clone() for n in rows for name, row in zip(self.shapes, rows[n], strict=True)}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], width: int) -> Self:
        """The reverse of `state_dict`, checked against the model's `width`."""
        layers = sorted({int(found[1]) for key in state if (found := re.search(r"\.([0-9]{1,6})$", key))})
        expected = {name: [f"{name}.{layer}" for layer in layers] for name in cls.shapes}
        odd = state.keys() ^ {key for keys in expected.values() for key in keys}
        uneven = (key for keys in expected.values() for key in keys if state[key].shape != state[keys[0]].shape)
        if not state:
            raise ValueError("There are no tensors.")
        if (key := min(odd) if odd else next(uneven, None)) is not None:
            names = ", ".join(f"'{name}.N'" for name in cls.shapes)
            raise ValueError(f"The tensor {key!r} is missing or out of place. Each block needs {names}, of one shape.")
        loaded = cls(layers, **{name: torch.stack([state[key] for key in keys]) for name, keys in expected.items()})
        loaded.check(width)
        return loaded

    @classmethod
    def of(cls, given: "Intervention | SteeringVector") -> Self:
        """This kind of edit, with the tensors of a vector or of another intervention."""
        if isinstance(given, Intervention):
            return cls.among(given.layers, given.tensors)
        return cls(list(directions := given.directions), directions=torch.stack(list(directions.values())))

    @classmethod
    def among(cls, layers: Sequence[int], tensors: Mapping[str, Tensor]) -> Self:
        """This kind of edit, from tensors that may include some that it does not use."""
        enough = tensors.keys() >= cls.shapes.keys()
        return cls(layers, **({name: tensors[name] for name in cls.shapes} if enough else tensors))

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """The same kind of edit, with `change` of each tensor."""
        return type(self)(self.layers, **{name: change(tensor) for name, tensor in self.tensors.items()})

    def to_bytes(self) -> bytes:
        """For digests, which are saved. So this is fixed."""
        return b"".join(tensor.detach().cpu().numpy().tobytes() for tensor in self.tensors.values())

    def check(self, width: int) -> None:
        """Refuse tensors that a model of this `width` could not use."""
        if not self.layers or self.layers != sorted(set(self.layers)) or self.layers[0] < 0:
            raise ValueError(f"layers must be blocks counted from 0, in rising order, not {self.layers}.")
        sizes = {"layers": len(self.layers), "hidden": width}
        for name, tensor in self.tensors.items():
            names = ("layers", *self.shapes[name])
            found = dict(zip(names, tensor.shape, strict=False))
            if tensor.ndim == len(names) and found.get("hidden", width) != width:
                raise ValueError(
                    f"The adapter has width {found['hidden']}, but the model's hidden size is {width}. An adapter "
                    "belongs to the model it was fitted on, so fit one on this model."
                )
            if tensor.ndim != len(names) or tensor.shape != tuple(map(sizes.setdefault, names, tensor.shape)):
                raise ValueError(
                    f"The tensor {name!r} has shape {list(tensor.shape)}, not [{', '.join(names)}] with {sizes}."
                )
            if not tensor.isfinite().all():
                raise ValueError(f"The tensor {name!r} holds NaN or infinity. Fit the adapter again.")


class VectorIntervention(Intervention):
    """An edit that has one direction for each block. Adapters of this kind can swap their rules."""

    shapes: ClassVar[Mapping[str, tuple[str, ...]]] = {"directions": ("hidden",)}
    uses_length: ClassVar[bool] = False
    """Whether a longer vector does more, so that adapters can be summed into one."""

    @property
    def vector(self) -> SteeringVector:
        """A copy of the directions."""
        return SteeringVector({layer: direction for layer, (direction, *_) in self._rows.items()})


def widened(hidden: Tensor) -> Tensor:
    """In at least float32."""
    return hidden if hidden.dtype in (torch.float32, torch.float64) else hidden.float()


def length_of(tensor: Tensor) -> Tensor:
    """[..., 1]"""
    length: Tensor = torch.linalg.vector_norm(tensor, dim=-1, keepdim=True)
    return length


def unit_of(direction: Tensor) -> Tensor:
    return direction / length_of(direction).clamp_min(TINY)


def dot(tensor: Tensor, unit: Tensor) -> Tensor:
    """[..., 1]"""
    return (tensor * unit).sum(dim=-1, keepdim=True)
