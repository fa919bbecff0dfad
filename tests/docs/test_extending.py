"""Make the changes that docs/architecture.md shows, to a copy of the source, and use the results."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
import transformers

import hf_icv
from tests.support.hub import ROOT
from tests.support.kinds import make_bert, saved
from tests.support.tiny import assert_close, make_model, make_vector, steer

RULE, ROW, FIELD, USE, HEAD = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/architecture.md").read_text(), re.M | re.S)
# For each file, the text to look for and what to put in its place.
CHANGES = {
    "steering/rules.py": {
        "class Rule(": f"{RULE}class Rule(",
        '    "mlp": Rule': f'{ROW}    "mlp": Rule',
        '"add", "mlp"]': '"add", "gain", "mlp"]',
    },
    "steering/settings.py": {"    def __post_init__": f"{FIELD}    def __post_init__"},
    "steering/plan.py": {"        return weight[": f"{USE}        return weight["},
    "models/heads.py": {"    HEADLESS,\n": f"    HEADLESS,\n{HEAD}"},
}
IDS = torch.tensor([[9, 14, 30, 21]])


@pytest.mark.slow
def test_a_rule_a_setting_and_a_kind_of_model_each_take_at_most_two_files(tmp_path):
    shutil.copytree(ROOT / "hf_icv", tmp_path / "hf_icv")
    for name, changes in CHANGES.items():
        path = tmp_path / "hf_icv" / name
        for old, new in changes.items():
            assert path.read_text().count(old) == 1
            path.write_text(path.read_text().replace(old, new))
    code = f"from tests.docs import test_extending as t; t.use_them({str(tmp_path)!r})"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()


def with_hooks(model, change):
    for block, v in zip(model.model.layers, make_vector().directions.values(), strict=True):
        block.register_forward_hook(lambda _, __, h, v=v: change(h, v))
    return model(IDS).logits


def use_them(folder):
    make_model().save_pretrained("base")

    def reloaded(steered, auto_class=transformers.AutoModelForCausalLM):
        steered.save_pretrained("saved")
        return auto_class.from_pretrained("saved")

    assert hf_icv.__file__.startswith(folder)
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    expected = with_hooks(make_model(), lambda h, v: h * (1 + 0.5 * v))
    assert_close(reloaded(steer(base, strength=0.5, rule="gain"))(IDS).logits, expected)

    offset = reloaded(steer(base, rule="add", offset=2))
    assert_close(offset(IDS).logits, with_hooks(make_model(), lambda h, v: h + 3 * v))
    settings = [model.steering_config["default"].settings for model in (offset, reloaded(steer(base, rule="add")))]
    assert len({each.digest(make_vector(), 3) for each in settings}) == 2
    assert "offset" not in (ROOT / folder / "saved/config.json").read_text()
    with pytest.raises(ValueError, match=r"offset=2\.0"):
        offset.merge_and_unload()

    auto_class = transformers.AutoModelForNextSentencePrediction
    bert, _ = saved("bert", *make_bert(auto_class))
    steered = hf_icv.get_steered_model(bert, hf_icv.SteeringConfig(), make_vector())
    for loader in (auto_class, hf_icv.SteeredModel):
        assert torch.equal(reloaded(steered, loader)(IDS).logits, steered(IDS).logits)

    os.chdir(ROOT / "tests/fixtures/format-1")  # and what the release saved is still what was evaluated
    old = hf_icv.SteeredModelForCausalLM.from_pretrained("adapter")
    old.attach_evaluation(old.steering_config["default"].evaluation)
