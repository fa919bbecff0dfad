"""Find each row's prompt among a call's arguments, so that a gate can read it."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from hf_icv.backbone.core import Core
from hf_icv.model.generation import generation_setting
from hf_icv.runtime.frame import positions_of

_CURE = "Or remove the gate with set_gate(None)."
_NO_LABEL = -100
_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


class Prompts(NamedTuple):
    """The text in each row of a batch, without padding and without the tokens that keep a place for an image."""

    texts: list[tuple[int, ...]]
    columns: list[list[int]]
    """Where each of a text's tokens lies in its row."""
    width: int
    device: torch.device
    only_text: bool


def prompts_of_forward(
    core: Core, args: Sequence[Any], kwargs: Mapping[str, Any], lengths: Tensor | None, *, with_replies: bool
) -> Prompts:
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
    if with_replies:
        return _texts(core, ids, shown)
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


def prompts_of_request(core: Core, ids: Sequence[int], device: torch.device) -> Prompts:
    row = torch.tensor([ids], device="cpu")
    return _texts(core, row, torch.ones_like(row))._replace(device=device)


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
    placeholders, rows = {getattr(core.config, name, None) for name in _PLACEHOLDERS}, ids.tolist()
    columns = [
        [at for at, token in enumerate(row) if keep[at] and token not in placeholders]
        for row, keep in zip(rows, shown.tolist(), strict=True)
    ]
    texts = [tuple(row[at] for at in own) for row, own in zip(rows, columns, strict=True)]
    return Prompts(texts, columns, ids.shape[1], ids.device, all(map(placeholders.isdisjoint, rows)))
