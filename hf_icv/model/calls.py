"""From the active adapters and a call's steering options to its plan and its frame."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hf_icv.adapter.adapters import BASE, AdapterSet, pick_name
from hf_icv.probes.concept.detector import Gate
from hf_icv.runtime.decay import LambdaDecay
from hf_icv.runtime.frame import Frame, all_prompt, positions_of
from hf_icv.runtime.plan import Edit, Latch, Plan
from hf_icv.runtime.settings import SETTING_NAMES

Multiplier: TypeAlias = float | Sequence[float] | Tensor
Strength: TypeAlias = Multiplier | Mapping[str, Multiplier]
Opens: TypeAlias = Callable[[Gate, bool], Tensor | Latch]
"""For which prompts a gate opens. It is told whether the call steers only above the gate's block."""

_OPTIONS = ("steering_strength", "adapter_names", "prompt_length")
_NEAR = 0.85  # of two names' letters in common

_STRONGEST = 1e12  # the square of a much longer activation overflows float32, and a norm then gives zeros
_PIPELINE = "In a pipeline, set batch_size to the number of prompts, since it gives every batch the whole list."


def edits_of_call(
    steering: AdapterSet,
    prompts: int,
    device: torch.device,
    strength: Strength,
    adapter_names: Sequence[str] | None,
    opens: Opens,
    decay: LambdaDecay | None = None,
) -> dict[str, Edit]:
    """What each adapter does in a call, in the order of their names, so that the order of activation changes no bit.

    `decay` replaces each config's.
    """
    snapshot = steering.snapshot
    if isinstance(strength, Mapping):
        if adapter_names is not None:
            raise ValueError("A steering_strength that names adapters chooses them, so leave adapter_names out.")
        multipliers = {
            pick_name(name, snapshot.adapters, active=()): _per_prompt_strength(value, prompts, device)
            for name, value in strength.items()
        }
    elif adapter_names is None:
        multipliers = dict.fromkeys(snapshot.active, _per_prompt_strength(strength, prompts, device))
    else:
        multiplier = _per_prompt_strength(strength, prompts, device)
        rows = _rows_by_adapter(adapter_names, snapshot.adapters, prompts, device)
        multipliers = {name: mask * multiplier for name, mask in rows.items()}
    edits = {name: snapshot[name].edit(multipliers[name]) for name in sorted(multipliers) if steering.enabled}
    for name, edit in list(edits.items()):
        if (gate := snapshot[name].config.gate) is not None and edit.multiplier.any():
            found = _eagerly(opens)(gate, all(min(each.layers) > gate.stored.layer for each in edits.values()))
            if isinstance(found, Latch):
                edits[name] = replace(edit, latch=found)
            else:
                edits[name] = replace(edit, multiplier=edit.multiplier * found.to(device))
    return edits if decay is None else {name: edit.with_settings(decay=decay) for name, edit in edits.items()}


def plan_of(edits: Mapping[str, Edit]) -> Plan | None:
    """`None` when there is nothing to steer with."""
    return Plan(list(edits.values())) if edits else None


def _eagerly(function: Opens) -> Opens:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def check_prompt_length(prompt_length: Any, inputs: Tensor) -> Tensor | None:
    """[1, 1] or [rows, 1]."""
    if prompt_length is None:
        return None
    lengths = torch.as_tensor(prompt_length, device=inputs.device)
    valid = not lengths.is_floating_point() and lengths.shape in ((), (len(inputs),))
    if not valid or (not torch.compiler.is_compiling() and (lengths < 1).any()):
        raise ValueError(f"prompt_length must be a positive integer, or one per row, not {prompt_length!r}.")
    return lengths.reshape(-1, 1)


def frame_of_forward(plan: Plan, inputs: Tensor, lengths: Tensor | None, args: Any, kwargs: Any) -> Frame:
    """Each row is a request, whose prompt has one of the `lengths` or else is the whole row."""
    if lengths is None:
        if any(edit.settings.tokens == "generated" for edit in plan.edits):
            raise ValueError("tokens='generated' has to know where the prompt ends. Pass prompt_length= to forward.")
        return Frame.of_rows(len(inputs), len(inputs), all_prompt(inputs))
    return Frame.of_rows(len(inputs), len(inputs), positions_of(inputs, args, kwargs) - (lengths - 1))


def refuse_misspelt(keywords: Iterable[str], method: str) -> None:
    """Refuse what was meant for steering. A base model takes any keyword, and ignores those that it does not know."""
    if torch.compiler.is_compiling():
        keywords = [name for name in keywords if name.startswith(("steer", "stren")) or name in SETTING_NAMES]
    for name in keywords:
        if name in SETTING_NAMES:
            raise TypeError(f"{method} takes no {name}. Pass steering_strength, or set {name} in steering_config.")
        if meant := _meant_by(name):
            raise TypeError(f"{method} takes no {name}. Did you mean {meant}?")


@cache
def _meant_by(name: str) -> str | None:
    if name in _OPTIONS:
        return None
    if name.startswith("steer") or difflib.get_close_matches(name, ["strength"], 1, _NEAR):
        return "steering_strength"
    return next(iter(difflib.get_close_matches(name, _OPTIONS, 1, _NEAR)), None)


def _per_prompt_strength(strength: Multiplier, prompts: int, device: torch.device) -> Tensor:
    """[1] for one number, and [prompts] for one each."""
    try:
        values = torch.as_tensor(strength, dtype=torch.float32, device=device)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"steering_strength must be a number, one per prompt, or a mapping of those by adapter, not {strength!r}."
        ) from None
    if values.ndim > 0 and values.shape != (prompts,):
        raise ValueError(
            f"steering_strength has shape {list(values.shape)} for a batch of {prompts}. "
            f"Give one number, or one per prompt. {_PIPELINE}"
        )
    if not torch.compiler.is_compiling() and not (values.abs() <= _STRONGEST).all():
        raise ValueError(
            f"steering_strength must be finite and within ±{_STRONGEST:g}, but it is {strength}. 1 is usual."
        )
    return values.reshape(-1)


def _rows_by_adapter(
    names: Sequence[str], known: Collection[str], prompts: int, device: torch.device
) -> dict[str, Tensor]:
    """For each adapter that is named, 1 for its prompts and 0 for the others."""
    if isinstance(names, str) or len(names) != prompts:
        raise ValueError(f"adapter_names must list one name per prompt ({prompts}), but is {names!r}. {_PIPELINE}")
    for name in names:
        if name != BASE and name not in known:
            raise ValueError(f"There is no adapter {name!r}. Choose from {[*known, BASE]}.")
    return {
        adapter: torch.tensor([name == adapter for name in names], dtype=torch.float32, device=device)
        for adapter in known
        if adapter in names
    }
