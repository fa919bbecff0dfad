"""Find each row's prompt among a call's arguments, so that a gate can read it."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard

import torch
from torch import Tensor

from hf_icv.backbone.core import Core
from hf_icv.model.generation import generation_setting
from hf_icv.runtime.frame import positions_of

Prompts: TypeAlias = list[tuple[int, ...]]

_CURE = "Or remove the gate with set_gate(None)."
_NO_LABEL = -100
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


def prompts_of_forward(core: Core, args: Sequence[Any], kwargs: Mapping[str, Any], lengths: Tensor | None) -> Prompts:
    """Each row up to one of the `lengths`, or else up to its first label after a prompt, or the whole of it."""
    given = {**inspect.signature(core.forward).bind_partial(*args).arguments, **kwargs}
    ids = _ids(given)
    columns = positions_of(ids, args, kwargs)
    if columns[0, 0] > 0:
        raise ValueError(
            "A gate reads the prompt, and this call has it only in a cache. Use generate, or pass the whole "
            f"sequence with prompt_length and no cache. {_CURE}"
        )
    shown = _mask(given, ids)
    places, labels = given.get("position_ids"), given.get("labels")
    if _is_like(places, ids) and (shown[:, 1:] & shown[:, :-1] & (places.diff() < 0)).any():
        raise ValueError(f"A gate decides for a whole row, and these rows hold several texts. Pad, not pack. {_CURE}")
    if lengths is not None:
        shown = shown & (columns < lengths)
    elif _is_like(labels, ids) and core.can_generate():
        prompt = shown & ((labels.to(ids.device) != _NO_LABEL) & shown).cumsum(dim=1).eq(0)
        shown = torch.where(prompt.any(dim=1, keepdim=True), prompt, shown)
    return _texts(core, ids, shown)


def prompts_of_generate(core: Core, kwargs: Mapping[str, Any]) -> Prompts:
    """Each prompt without its padding, which is found as `generate` finds it if there is no mask."""
    ids = _ids(kwargs)
    shown = _mask(kwargs, ids)
    if kwargs.get("attention_mask") is None:
        pad, ends = (generation_setting(core, kwargs, name) for name in ("pad_token_id", "eos_token_id"))
        if pad is not None and (ends is None or pad not in torch.as_tensor(ends)):
            shown = ids != pad
    return _texts(core, ids, shown)


def _ids(given: Mapping[str, Any]) -> Tensor:
    ids: Tensor | None = given.get("input_ids") if given.get("inputs") is None else given["inputs"]
    if ids is None or given.get("inputs_embeds") is not None:
        raise ValueError(f"A gate reads the prompt's tokens. Pass input_ids, and no inputs_embeds. {_CURE}")
    return ids


def _mask(given: Mapping[str, Any], ids: Tensor) -> Tensor:
    if (mask := given.get("attention_mask")) is None:
        return torch.ones_like(ids, dtype=torch.bool)
    if not _is_like(mask, ids):
        raise ValueError(
            "A gate reads one whole prompt in each row. Pass all of its input_ids, with an attention_mask of the "
            f"same shape. {_CURE}"
        )
    return mask.to(ids.device).bool()


def _is_like(value: Any, ids: Tensor) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.shape == ids.shape


def _texts(core: Core, ids: Tensor, shown: Tensor) -> Prompts:
    """Tokens that only keep a place for an image or a sound are left out."""
    placeholders = {getattr(core.config, name, None) for name in _PLACEHOLDERS}
    rows = zip(ids.cpu(), shown.cpu(), strict=True)
    return [tuple(token for token in row[keep].tolist() if token not in placeholders) for row, keep in rows]
