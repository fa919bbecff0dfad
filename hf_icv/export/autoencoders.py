"""Where SAELens and sparsify keep a sparse autoencoder's weights, and say which activations it was trained on."""

import re
from pathlib import Path

from hf_icv.store.format import read_config

DECODER = "W_dec"  # [features, hidden] in both

_WEIGHTS = ("sae_weights.safetensors", "sae.safetensors")
_EMBEDDINGS = ("embed_tokens", "embed_in", "wte")
_POINT = re.compile(r"(?:\w+\.)*?(?:blocks|layers|h)\.([0-9]{1,6})(?:\.(.+))?")
# How far the block whose output has these activations is from the block in their name. An MLP adds to that output.
_STEPS = {None: 0, "hook_resid_post": 0, "hook_resid_pre": -1, "hook_mlp_out": 0, "mlp": 0}


def weights_in(path: Path) -> Path:
    """The weights of the autoencoder in this folder. Any other path stays as it is."""
    weights = next((path / name for name in _WEIGHTS if (path / name).is_file()), path)
    if weights.is_dir():
        raise ValueError(f"The folder {path} has no {' or '.join(_WEIGHTS)}. Give the path of a vector's file.")
    return weights


def block_of_autoencoder(weights: Path, layer: int | None) -> int | None:
    """The block whose output its features belong to. Where its files do not say, that is `layer`."""
    named = _hook_point(weights)
    point = _POINT.fullmatch(name := named or weights.absolute().parent.name)  # sparsify names the folder after it
    if not (point or named or name in _EMBEDDINGS):
        return layer
    if not point or point[2] not in _STEPS or (block := int(point[1]) + _STEPS[point[2]]) < 0:
        raise ValueError(
            f"The autoencoder in {weights} is for {name!r}, which is not a block's output, so its features cannot "
            "be added there. Use one for the residual stream after a block, or for an MLP's output."
        )
    if layer not in (None, block):
        raise ValueError(
            f"The autoencoder in {weights} is for {name!r}, the output of block {block}, and not of layer {layer}. "
            "Leave layer out."
        )
    return block


def _hook_point(weights: Path) -> str:
    """SAELens names it in cfg.json, at a place that depends on its version."""
    config = read_config(file) if (file := weights.with_name("cfg.json")).is_file() else {}
    if isinstance(config.get("metadata"), dict):
        config |= config["metadata"]
    names = (config.get(key) for key in ("hook_name_out", "hook_name", "hook_point"))  # the first is a transcoder's
    return str(next(filter(None, names), ""))
