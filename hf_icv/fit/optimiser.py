"""Gradient steps on a vector alone, with the model frozen."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import torch
from torch import Tensor

from hf_icv.backbone.batches import Batch
from hf_icv.backbone.core import Model
from hf_icv.backbone.devices import send
from hf_icv.backbone.modes import evaluating
from hf_icv.passes.runner import Runner
from hf_icv.progress import progress
from hf_icv.runtime.predictor import Predictor, predicting
from hf_icv.tokens.encoding import Encoded

Gradient: TypeAlias = Callable[[Tensor, int], tuple[Tensor, ...]]
"""From directions [layers, hidden] and the number of the step, the loss and its gradient."""

BETAS = (0.8, 0.95)  # short memories, for a few dozen steps

_SPREAD_TOKENS = 32


@contextmanager
def training(runner: Runner) -> Iterator[Predictor]:
    """A steered predictor through which gradients can flow, whatever mode the caller is in."""
    with predicting(runner) as predictor, torch.inference_mode(False), evaluating(runner.model):
        yield predictor


def descend(
    runner: Runner, gradient: Gradient, start: Tensor, unit: Tensor, *, steps: int, rate: float
) -> tuple[Tensor, list[float]]:
    """The directions after some steps of Adam from `start`, and the loss at each step.

    The `rate` falls to zero over the second half. It and `start` are in `unit` [layers, 1].
    """
    _require_gradients(runner.model)
    theta = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([theta], betas=BETAS)
    losses = []
    for step in progress(range(steps), desc="Training the vector", unit="step"):
        loss, slope = gradient(theta.detach() * unit, step)
        slope = slope * unit
        # Losses saturate, so the gradient gives the direction and the schedule the length.
        theta.grad = slope / slope.norm().clamp_min(1e-30)
        optimizer.param_groups[0]["lr"] = rate * min(1, 2 * (1 - step / steps))
        optimizer.step()
        losses.append(loss)
    if not theta.isfinite().all():  # once, at the end, so that no step waits for the device
        raise ValueError(
            f"The gradient is not finite in {runner.dtype}. Load the model with dtype=torch.bfloat16 "
            "or torch.float32, or use method='mean'."
        )
    return theta.detach() * unit, torch.stack(losses).tolist()


def draws(count: int, size: int, steps: int, seed: int) -> list[list[int]]:
    """For each step, up to `size` indices below `count`, from shuffled passes over them."""
    generator, size = random.Random(seed), min(size, count)
    order: list[int] = []
    while len(order) < steps * size:
        order += generator.sample(range(count), count)
    return [order[step * size : (step + 1) * size] for step in range(steps)]


def spreads(runner: Runner, texts: Sequence[Encoded], layers: list[int]) -> Tensor:
    """[layers, 1]: how much a typical coordinate varies across the texts' tokens, ignoring the few huge ones."""

    def own_tokens(batch: Batch) -> Tensor:
        spans = (slots[texts[member].start :] for member, slots in zip(batch.members, batch.slots, strict=True))
        chosen = torch.tensor([slot for span in spans for slot in span[-_SPREAD_TOKENS:]], dtype=torch.long)
        return torch.stack(
            runner.read_blocks(
                batch, layers, lambda hidden: hidden[send(chosen, hidden.device)].float().to(runner.device)
            )
        )

    activations = torch.cat([part for _, part in runner.map(own_tokens, texts)], dim=1)
    return activations.std(dim=1).median(dim=1, keepdim=True).values.clamp_min(1e-12)


def _require_gradients(model: Model) -> None:
    """Call it after a forward pass, which is when weights get repacked."""
    states = (getattr(weight, "quant_state", None) for weight in model.parameters())
    if any(getattr(state, "packing_format_for_cpu", False) for state in states):
        raise ValueError(
            "On this CPU, bitsandbytes runs 4-bit layers with a kernel that passes no gradient, so refinement would "
            "go astray. Use method='mean', or load the model without quantization."
        )
