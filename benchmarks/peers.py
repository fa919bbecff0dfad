"""Vectors fitted by repeng and steering-vectors, through their own public calls."""

import copy
from typing import Any

import numpy as np
import torch

from hf_icv import SteeringVector

np.float_ = np.float64  # repeng 0.4.0 still uses the name

from repeng import ControlVector, DatasetEntry  # noqa: E402
from steering_vectors import train_steering_vector  # noqa: E402


def padded(tokenizer: Any) -> Any:
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def repeng(model: Any, tokenizer: Any, pairs: list[tuple[str, str]], batch_size: int = 32) -> ControlVector:
    return ControlVector.train(
        model, tokenizer, [DatasetEntry(target, source) for source, target in pairs], batch_size=batch_size
    )


def steering_vectors(model: Any, tokenizer: Any, pairs: list[tuple[str, str]], batch_size: int = 32) -> Any:
    return train_steering_vector(
        model, tokenizer, [(target, source) for source, target in pairs], batch_size=batch_size
    )


def fit_both(model: Any, tokenizer: Any, pairs: list[tuple[str, str]]) -> dict[str, SteeringVector]:
    """Both add a constant to block outputs by default, which is our `"add"` rule."""
    tokenizer = padded(tokenizer)
    return {
        "repeng": SteeringVector({i: torch.tensor(v) for i, v in repeng(model, tokenizer, pairs).directions.items()}),
        "steering-vectors": SteeringVector(steering_vectors(model, tokenizer, pairs).layer_activations),
    }
