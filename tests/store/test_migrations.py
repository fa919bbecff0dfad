import json

import pytest
from transformers import AutoConfig

from hf_icv import SteeredModelForCausalLM
from hf_icv.store import migrations
from tests.support.tiny import steer


@pytest.mark.parametrize(("saved_as", "strength"), [(1, 21), (2, 3), (3, 2)])
def test_every_reader_applies_the_migrations_since_the_saved_version_in_order(
    saved_model, tmp_path, monkeypatch, saved_as, strength
):
    steer(saved_model, strength=2).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": saved_as}))
    steps = [lambda old: old | {"strength": old["strength"] * 10}, lambda old: old | {"strength": old["strength"] + 1}]
    monkeypatch.setattr(migrations, "MIGRATIONS", steps)
    assert AutoConfig.from_pretrained(tmp_path).strength == strength
    assert SteeredModelForCausalLM.from_pretrained(tmp_path).steering_config["default"].strength == strength
