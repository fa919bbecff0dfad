"""Find the scale at which a vector does a given amount of change, measured as KL from the base model."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from huggingface_hub.utils.tqdm import tqdm

from hf_icv.icv.demonstrations import check_prompt
from hf_icv.linalg.roots import solve_increasing
from hf_icv.models.encoding import Encoded, Prompt, check_fits, encode_prompt
from hf_icv.models.runner import Runner
from hf_icv.models.sampling import continue_prompts
from hf_icv.steering.plan import Shift
from hf_icv.steering.trial import Divergence, Trial

DEFAULT_KL = 0.3
CONTINUATION_TOKENS = 12
MAX_PROMPTS = 32


@dataclass(frozen=True)
class DoseCurve:
    """What calibration chose, and every point that it measured on the way, in order of scale."""

    scale: float
    kl: float
    scales: tuple[float, ...]
    kls: tuple[float, ...]


def encode_prompts(
    tokenizer: Any, prompts: Iterable[Prompt], context: int | None, *, chat: bool, new_tokens: int
) -> list[tuple[int, ...]]:
    if isinstance(prompts, str):
        raise TypeError("prompts must be a list of prompts, not one string. Put it in a list.")
    encoded = []
    for index, prompt in enumerate(prompts):
        ids = encode_prompt(tokenizer, check_prompt(prompt, f"prompts[{index}]"), chat=chat)
        check_fits(len(ids) + new_tokens, context, f"prompts[{index}] with {new_tokens} new tokens")
        encoded.append(ids)
    if not encoded:
        raise ValueError("prompts is empty. Give a few prompts like the ones that you will use.")
    return encoded


def sample_continuations(
    runner: Runner, prompts: Sequence[tuple[int, ...]], new_tokens: int
) -> list[Encoded]:
    """Samples from the model's own distribution, for up to `MAX_PROMPTS` evenly spaced prompts."""
    chosen = prompts[:: math.ceil(len(prompts) / MAX_PROMPTS)]
    unshaped = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    return continue_prompts(runner.model, chosen, max_new_tokens=new_tokens, do_sample=True, **unshaped)


def check_target_kl(target_kl: float) -> None:
    if not isinstance(target_kl, int | float) or not 0 < target_kl < math.inf:
        raise ValueError(f"target_kl must be a positive number of nats, such as 0.3, not {target_kl!r}.")


def find_scale(trial: Trial, shift: Shift, texts: Sequence[Encoded], target_kl: float) -> DoseCurve:
    """Search for the weight of `shift` that gives `target_kl` on the texts, with no decay."""
    divergence = Divergence(trial, texts)
    measured: dict[float, float] = {}
    with tqdm(desc="Calibrating", unit="dose", leave=False) as bar:

        def kl_at(scale: float) -> float:
            weight = torch.full_like(shift.weight, scale)
            measured[scale] = divergence(replace(shift, weight=weight, decay=None))
            bar.update()
            return measured[scale]

        scale = solve_increasing(kl_at, target_kl, start=0.1)
    if scale is None:
        finite = [kl for kl in measured.values() if math.isfinite(kl)] or [math.nan]
        raise ValueError(
            f"No scale gives a KL of {target_kl}: those from {min(measured):.2g} to {max(measured):.2g} gave "
            f"{min(finite):.3g} to {max(finite):.3g}. Ask for a target_kl in that range, steer more layers, or "
            "check that the vector is not zero and the model's logits are finite."
        )
    scales = tuple(sorted(measured))
    return DoseCurve(scale, measured[scale], scales, tuple(measured[point] for point in scales))
