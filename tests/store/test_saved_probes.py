"""Probes and gates as each format version saved them must load for good. Never regenerate these fixtures."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_icv import ConceptProbe, Probe
from tests.support.tiny import assert_close

FIXTURES = Path(__file__).parents[1] / "fixtures"

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=[2, 3])
def folder(request, monkeypatch):
    monkeypatch.chdir(FIXTURES / "release-1")  # beside their base
    return FIXTURES / f"format-{request.param}"


@pytest.fixture
def expected(folder):
    return json.loads((folder / "probes.json").read_text())


@pytest.mark.parametrize("name", ["direct", "vincs", "concept"])
def test_a_probe_keeps_its_scores_and_every_field_when_it_is_saved_again(folder, expected, name, tmp_path):
    kind = ConceptProbe if name == "concept" else Probe
    kind.from_pretrained(folder / name).save_pretrained(tmp_path)
    inputs = AutoModelForCausalLM.from_pretrained("base"), AutoTokenizer.from_pretrained("base"), expected["texts"]
    assert_close(kind.from_pretrained(tmp_path).score(*inputs), torch.tensor(expected[name]))

    old, new = (json.loads((place / "config.json").read_text()) for place in (folder / name, tmp_path))
    assert {key for key in old if old[key] != new[key]} <= {"format_version", "weights", "base_model_name_or_path"}
    if name == "concept":
        assert ConceptProbe.from_pretrained(tmp_path).threshold == old.get("threshold", 0.5)
    leans_high = name == "vincs" and old["format_version"] == 2
    assert ("figures lean high" in (tmp_path / "README.md").read_text()) == leans_high


def test_a_gate_opens_where_it_did(folder, expected, tmp_path):
    AutoModelForCausalLM.from_pretrained(folder / "gated").save_pretrained(tmp_path)
    batch = AutoTokenizer.from_pretrained(tmp_path)(expected["texts"], padding=True, return_tensors="pt")
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path)(**batch).logits[:, -1, 0], torch.tensor(expected["gated"])
    )
