"""What an adapter is compared with: examples in the prompt, and a random edit that changes the model as much."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from hf_icv.adapter.config import SteeringConfig
from hf_icv.fit.calibration import find_scale
from hf_icv.fit.examples import Demonstration
from hf_icv.interventions.base import Intervention
from hf_icv.runtime.predictor import Divergence
from hf_icv.tokens.prompts import Prompt, as_turns, question_of

SHOTS = 5


def random_like(
    divergence: Divergence, config: SteeringConfig, tensors: Intervention, seed: int
) -> tuple[SteeringConfig, Intervention] | None:
    """Random tensors of the same lengths, at the KL that the adapter has at strength 1, if they can reach it."""
    generator, edit_of = torch.Generator().manual_seed(seed), divergence.predictor.edit

    def scrambled(row: Tensor) -> Tensor:
        return normalize(torch.randn(row.numel(), generator=generator), dim=0).view_as(row) * float(row.norm())

    noise = tensors.map(lambda tensor: torch.stack(list(map(scrambled, tensor))))
    kl, matched = divergence(edit_of(config.settings, tensors).with_settings(decay=None)).kl, copy.deepcopy(config)
    matched.strength = 1.0
    try:
        matched.scale = find_scale(divergence, edit_of(config.settings, noise), kl).scale if kl > 1e-6 else 0.0
    except ValueError:  # a rule that keeps the norm can only do so much
        return None
    return matched, noise


def few_shot(prompt: Prompt, demonstrations: Sequence[Demonstration], chat: bool, count: int = SHOTS) -> Prompt:
    """The prompt after a few targets, as earlier turns in a chat or as earlier lines."""
    shots = demonstrations[:count]
    if isinstance(prompt, str) and not chat:
        lines = (shot.target if shot.prompt is None else f"{question_of(shot.prompt)} {shot.target}" for shot in shots)
        return "\n".join([*lines, prompt])
    examples = []
    for shot in shots:
        question = "Write a sentence." if shot.prompt is None else question_of(shot.prompt)
        examples += [{"role": "user", "content": question}, {"role": "assistant", "content": shot.target}]
    turns = as_turns(prompt)
    system = int(turns[0]["role"] == "system")
    return [*turns[:system], *examples, *turns[system:]]
