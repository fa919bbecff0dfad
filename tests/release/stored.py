"""What release 0.1.0 (commit b1c524f) wrote and computed, and how to compare with it.

Nothing in `tests/fixtures/release-1` is ever regenerated: when a test of this folder fails, a user's code or saved
adapter has broken. These tests use public names alone, and none of the other tests' tools, so that they can stay as
they are.

Float kernels differ between CPUs, so stored numbers have a tolerance. `HF_ICV_EXACT=1` makes it zero, which holds
with one thread, on the kind of CPU and the version of torch that computed them.
"""

import copy
import json
import os
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

FIXTURES = Path(__file__).parents[1] / "fixtures/release-1"
EXACT = os.environ.get("HF_ICV_EXACT") == "1"


def load_base(dtype=torch.float32):
    """A random Llama of four blocks, which the caller may change."""
    return copy.deepcopy(_base(dtype))


@cache
def _base(dtype):
    return AutoModelForCausalLM.from_pretrained(FIXTURES / "base", dtype=dtype)


@cache
def load_tokenizer():
    """It has one token a character, and a chat template."""
    return AutoTokenizer.from_pretrained(FIXTURES / "base")


@cache
def read_json(name):
    return json.loads((FIXTURES / name).read_text(encoding="utf-8"))


@cache
def read_tensors(name):
    return load_file(FIXTURES / name)


def across_cpus(tolerance):
    return 0 if EXACT else tolerance


def assert_close(actual, released, tolerance=2e-5):
    torch.testing.assert_close(actual, released, atol=across_cpus(tolerance), rtol=across_cpus(tolerance))


def assert_has_fields(actual, released, tolerance=0, path="result"):
    """`actual` has everything that the JSON value `released` has, at any depth. It may have more fields."""
    if isinstance(released, dict):
        for key, value in released.items():
            field = actual[int(key)] if key.isdigit() else getattr(actual, key)
            assert_has_fields(field, value, tolerance, f"{path}.{key}")
    elif isinstance(released, list):
        assert len(actual) == len(released), f"{path} has {len(actual)} items, and had {len(released)}"
        for index, value in enumerate(released):
            assert_has_fields(actual[index], value, tolerance, f"{path}[{index}]")
    else:
        margin = across_cpus(tolerance)
        expected = pytest.approx(released, rel=margin, abs=margin) if isinstance(released, float) else released
        assert actual == expected, f"{path} is {actual!r}, and was {released!r}"
