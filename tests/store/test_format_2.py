"""An adapter as format version 2 saved it must load for good. Never regenerate this fixture."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.tiny import assert_close

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_adapter_keeps_all_that_version_2_added(tmp_path, monkeypatch):
    monkeypatch.chdir(FIXTURES / "release-1")  # beside its base
    AutoModelForCausalLM.from_pretrained(FIXTURES / "format-2/adapter").save_pretrained(tmp_path)
    steered = AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = json.loads((FIXTURES / "format-2/expected.json").read_text())
    assert_close(steered(torch.tensor([expected["ids"]])).logits[0, -1, :8], torch.tensor(expected["logits"]))

    config = steered.steering_config["default"]
    assert (config.description, config.chat_template_kwargs) == ("Agrees.", {"enable_thinking": False})
    assert (config.recipe.teacher, config.recipe.lessons, config.recipe.constants["steps"]) == ("a function", 24, 30)
    assert config.evaluation.at(1).keeps_answer.value == 0.5
