"""Damaged and hostile folders."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_icv import Probe, SteeredModelForCausalLM
from tests.support.tiny import make_model, steer

WEIGHTS = "steering.safetensors"


@pytest.fixture(scope="module")
def intact(base_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("intact")
    steer(AutoModelForCausalLM.from_pretrained(base_folder)).save_pretrained(folder)
    return folder


@pytest.fixture
def folder(intact, tmp_path):
    return shutil.copytree(intact, tmp_path, dirs_exist_ok=True)


def edit(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("loader", [SteeredModelForCausalLM, AutoModelForCausalLM])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99, "new_field": 1}, "format_version 99.*Upgrade"),
        ({"format_version": "1"}, "'format_version' is '1'"),
        ({"strength": "1.0"}, "'strength' is '1.0'"),
        ({"strength": True}, "'strength' is True"),
        ({"scale": float("nan")}, "'scale' is nan"),
        ({"layers": [0.5]}, "'layers.0' is 0.5"),
        ({"layers": [0] * 5000}, "'layers'.*at most 4096"),
        ({"rule": "os.system"}, "rule must be one of .* not 'os.system'"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "'chat_template' is not one"),
        ({"kind": []}, "'kind' is"),
        ({"decay": {"schedule": "os.system"}}, "unknown schedule"),
        ({"decay": {"schedule": "linear", "rate": 0.5}}, "do not fit"),
        ({"weights": "../elsewhere.safetensors"}, "'weights' is"),
        ({"weights": "pytorch_model.bin"}, "'weights' is"),
        ({"trust_remote_code": True}, "'trust_remote_code' is not part of the format"),
        (
            {"auto_map": {"AutoModelForCausalLM": "evil.Model", "AutoConfig": "evil.Config"}},
            "'auto_map' is not part",
        ),
    ],
)
def test_a_bad_field_is_named(folder, loader, changes, message):
    edit(folder, **changes)
    with pytest.raises(ValueError, match=message):
        loader.from_pretrained(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / WEIGHTS).unlink(), "weights file steering.safetensors is missing"),
        (lambda f: os.truncate(f / WEIGHTS, 300), "truncated"),
        (lambda f: os.truncate(f / WEIGHTS, 0), "truncated"),
        (lambda f: os.truncate(f / WEIGHTS, 2**30), "over the limit of 512 MiB"),
        (lambda f: torch.save({"directions.0": torch.ones(32)}, f / WEIGHTS), "not a safetensors file"),
        (lambda f: save_file({"directions.0": torch.full((32,), torch.nan)}, f / WEIGHTS), "holds NaN"),
        (lambda f: save_file({"directions.0": torch.ones(32).long()}, f / WEIGHTS), "not float32"),
        (lambda f: save_file({"directions.0": torch.ones(3)}, f / WEIGHTS), "width 3"),
        (lambda f: save_file({"directions.0": torch.ones(32)}, f / WEIGHTS), r"vector has only \[0\]"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text('{"model_type": '), "not valid JSON"),
        (lambda f: (f / "config.json").write_text("[" * 100_000), "not valid JSON"),
        (lambda f: (f / "config.json").write_text("[]"), "not an object"),
        (lambda f: os.truncate(f / "config.json", 2**23), "over the limit of 4 MiB"),
        (lambda f: edit(f, base_model_name_or_path=str(f)), "not a model"),
        (lambda f: edit(f, base_model_name_or_path=str(f / "gone")), "base model of .* is missing"),
    ],
)
def test_damage_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises((ValueError, OSError), match=message):
        SteeredModelForCausalLM.from_pretrained(folder)


def test_a_base_with_remote_code_is_not_run(folder):
    base = folder / "base"
    base.mkdir()
    (base / "evil.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    (base / "config.json").write_text(json.dumps({"model_type": "evil", "auto_map": {"AutoConfig": "evil.Config"}}))
    edit(folder, base_model_name_or_path=str(base))
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModelForCausalLM.from_pretrained(folder)
    assert not (folder / "ran").exists()


def test_a_model_is_not_taken_for_an_adapter(base_folder):
    with pytest.raises(ValueError, match=r"its model_type is 'llama'.*AutoModelForCausalLM"):
        SteeredModelForCausalLM.from_pretrained(base_folder)


@pytest.mark.parametrize("shape", [{"hidden_size": 16}, {"num_hidden_layers": 4}])
def test_a_base_of_another_shape_is_refused(folder, shape):
    with pytest.raises(ValueError, match="of width 32 and depth 3, but this model has"):
        SteeredModelForCausalLM.from_pretrained(make_model(**shape), folder)


def test_a_probes_tensors_must_each_have_their_shape(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/release-1/probe", tmp_path / "probe")
    tensors, layer = load_file(folder / "probe.safetensors"), Probe.from_pretrained(folder).layer
    width = len(tensors[f"directions.{layer}"])
    tensors |= {f"directions.{layer}": torch.ones(width, width), f"scorers.{layer}": torch.tensor(1.0)}
    save_file(tensors, folder / "probe.safetensors")
    with pytest.raises(ValueError, match="do not have the layers and width"):
        Probe.from_pretrained(folder)
