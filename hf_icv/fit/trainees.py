"""What training moves, for each kind of intervention: one tensor, in units at which one rate suits every model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from hf_icv.backbone.batches import Batch
from hf_icv.backbone.devices import send
from hf_icv.interventions.base import Intervention
from hf_icv.interventions.low_rank import LowRank
from hf_icv.passes.runner import Runner
from hf_icv.tokens.encoding import Encoded

RANK = 16

_SAMPLED_TOKENS = 32  # of each text
_WRITE_UNIT = 0.4  # of the directions' unit
_READ_UNIT = 4.8  # so that a step of 1 in every coordinate can move a tanh's input by about 4
_REVERSAL = 0.3  # of the vector. Much more makes text loop.
_READ_START = 0.3  # the spread of a tanh's input before training


class Trainee(NamedTuple):
    start: Tensor
    """In `unit`s."""
    unit: Tensor
    build: Callable[[Tensor], Intervention]
    """From a tensor like `start * unit`."""


def vector(rule: type[Intervention], layers: list[int], sample: Tensor, seed: int, start: Tensor | None) -> Trainee:
    """Directions [layers, hidden], given a `sample` of activations [layers, tokens, hidden]."""
    unit = spreads(sample) / len(layers)
    # Not quite nothing, since a rule may divide by the vector's length.
    scaled = 1e-3 * _noise(seed, len(layers), sample.shape[-1]).to(unit) if start is None else start.to(unit) / unit
    return Trainee(scaled, unit, lambda directions: rule(layers, directions=directions))


def low_rank(layers: list[int], sample: Tensor, seed: int) -> Trainee:
    """[layers, 2 + 3 × rank, hidden]: an end, the reads, and how the negative end differs from its mirror image."""
    count, _, width = sample.shape
    units = normalize(sample, dim=-1)
    # Reading how an activation differs from the usual one learns faster, since all of them have much in common.
    centres = units.median(dim=1).values
    deviations = (units - centres[:, None]).norm(dim=-1).median(dim=1).values[:, None].clamp_min(1e-3) / width**0.5
    end_unit, read_unit = _end_unit(sample), torch.stack([_READ_UNIT / (width * deviations)] * RANK, dim=1)
    sizes = torch.tensor([1e-3] + [1e-2] * RANK + [_READ_START * width**0.5 / _READ_UNIT] * RANK)
    start = pad(sizes[:, None] * _noise(seed, count, len(sizes), width), (0, 0, 0, 1 + RANK))
    unit = torch.cat([end_unit, read_unit, end_unit], dim=1)
    return Trainee(start.to(sample), unit, partial(_low_rank, layers, centres))


def negative_end(edit: LowRank, sample: Tensor) -> Trainee:
    """The negative end of an edit whose other tensors stay as they are. It starts as a weak reversal of the vector."""
    directions, unit = edit.tensors["directions"], _end_unit(sample)

    def build(end: Tensor) -> LowRank:
        negative = {"negative_offsets": end[:, 0] - directions, "negative_writes": end[:, 1:]}
        return LowRank(edit.layers, **edit.tensors | negative)

    return Trainee(pad(_REVERSAL * directions[:, None], (0, 0, 0, RANK)) / unit, unit, build)


def _end_unit(sample: Tensor) -> Tensor:
    """[layers, 1 + rank, 1]: for an end of a low-rank edit, which is a constant shift and then the writes."""
    shift_unit = spreads(sample) / len(sample)
    return torch.stack([shift_unit, *[_WRITE_UNIT * shift_unit] * RANK], dim=1)


def _low_rank(layers: list[int], centres: Tensor, rows: Tensor) -> LowRank:
    end, reads, difference = rows.split([1 + RANK, RANK, 1 + RANK], dim=1)
    return LowRank(
        layers,
        directions=end[:, 0],
        offsets=torch.zeros_like(end[:, 0]),
        reads=reads,
        thresholds=-(reads * centres[:, None]).sum(dim=-1),
        writes=end[:, 1:],
        negative_offsets=difference[:, 0],
        negative_writes=end[:, 1:] + difference[:, 1:],
    )


def _noise(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def sample_activations(runner: Runner, texts: Sequence[Encoded], layers: list[int]) -> Tensor:
    """[layers, tokens, hidden], of the last of each text's own tokens."""

    def own_tokens(batch: Batch) -> Tensor:
        spans = (slots[texts[member].start :] for member, slots in zip(batch.members, batch.slots, strict=True))
        chosen = torch.tensor([slot for span in spans for slot in span[-_SAMPLED_TOKENS:]], dtype=torch.long)
        return torch.stack(
            runner.read_blocks(
                batch, layers, lambda hidden: hidden[send(chosen, hidden.device)].float().to(runner.device)
            )
        )

    return torch.cat([part for _, part in runner.map(own_tokens, texts)], dim=1)


def spreads(sample: Tensor) -> Tensor:
    """[layers, 1]: how much a typical coordinate varies across the tokens, ignoring the few huge ones."""
    return sample.std(dim=1).median(dim=1, keepdim=True).values.clamp_min(1e-12)
