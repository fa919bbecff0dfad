"""Adapters and probes as format version 1 saved them must load for good. Never regenerate these fixtures."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_icv import CosineDecay, Probe, SteeredModelForCausalLM
from tests.support.tiny import assert_close, generate

FIXTURES = Path(__file__).parents[1] / "fixtures/format-1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def beside_the_base(monkeypatch):
    monkeypatch.chdir(FIXTURES)


def test_an_adapter(tmp_path):
    steered = AutoModelForCausalLM.from_pretrained("adapter")
    inputs = AutoTokenizer.from_pretrained("adapter")([EXPECTED["prompt"]], return_tensors="pt")
    assert_close(generate(steered, inputs, 4)[1][0, :, :8], torch.tensor(EXPECTED["logits"]))
    steered.save_pretrained(tmp_path)
    config = SteeredModelForCausalLM.from_pretrained(tmp_path).steering_config["default"]
    assert (config.decay, config.recipe.method, config.evaluation.pairs) == (CosineDecay(3, 0.25), "pca", 5)


def test_a_probe():
    probe, base = (
        Probe.from_pretrained("probe"),
        (AutoModelForCausalLM.from_pretrained("base"), AutoTokenizer.from_pretrained("base")),
    )
    for layer, scores in EXPECTED["scores"].items():
        assert_close(probe.score(*base, EXPECTED["statements"], layer=int(layer)), torch.tensor(scores))
    assert probe.layer == EXPECTED["layer"]
    assert_close(probe.as_steering_vector().directions[probe.layer], torch.tensor(EXPECTED["vector"]))
