from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from hf_icv import (
    SteeredModelForCausalLM,
    SteeringConfig,
    StepDecay,
    export_adapter,
    fit_concept_probe,
    read_control_vector,
)
from hf_icv.cli.app import main
from tests.support import oracles
from tests.support.concepts import texts_and_labels
from tests.support.tiny import PAIRS, assert_close, make_model, make_tokenizer, make_vector, steer

CARDS = Path(__file__).parents[2] / "model_cards"


def write_gguf(path, tensors, architecture="controlvector", **strings):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in strings.items():
        writer.add_string(key, value)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_control_vector_holds_strength_and_scale_and_steers_alike_when_read_back(saved_model, prompt, tmp_path):
    steered = steer(saved_model, rule="add", strength=-2, scale=0.25, layers=[1, -1])
    steered.save_pretrained(tmp_path / "a")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["export", str(tmp_path / "a"), "--format=gguf", f"--out={tmp_path / 'a.gguf'}"])
    reader = gguf.GGUFReader(tmp_path / "a.gguf")
    assert reader.get_field("controlvector.model_hint").contents() == "llama"
    assert [tensor.name for tensor in reader.tensors] == ["direction.1", "direction.2"]
    np.testing.assert_array_equal(reader.tensors[1].data, -0.5 * make_vector().directions[2])
    imported = SteeredModelForCausalLM(
        saved_model, SteeringConfig(rule="add"), read_control_vector(tmp_path / "a.gguf")
    )
    assert_close(imported(**prompt).logits, steered(**prompt).logits)


@pytest.mark.parametrize(("model_type", "name"), [("llama", "layers.1"), ("gpt2", "h.1"), ("opt", "decoder.layers.1")])
def test_lm_eval_gets_names_under_the_base_model(tmp_path, model_type, name):
    export_adapter(steer(make_model(model_type), rule="add", scale=3, layers=[1]), tmp_path / "a.pt", format="lm-eval")
    stored = torch.load(tmp_path / "a.pt")
    assert list(stored) == [name]
    assert_close(
        stored[name]["steering_vector"] * stored[name]["steering_coefficient"], 3 * make_vector().directions[1]
    )


@pytest.mark.parametrize(
    ("settings", "name", "message"),
    [
        ({"rule": "norm"}, "a.gguf", "rule='norm'.*--rule add"),
        ({"rule": "mlp"}, "a.pt", "rule='mlp'"),
        ({"tokens": "generated"}, "a.pt", "tokens='generated'.*--tokens all"),
        ({"decay": StepDecay(3)}, "a.gguf", "decay=StepDecay"),
        ({}, "a.gguf", "block 0.*--layers 1-2"),
        ({}, "a.bin", r"end in \.pt"),
    ],
)
def test_what_a_runtime_cannot_do_is_refused_and_writes_nothing(model, tmp_path, settings, name, message):
    with pytest.raises(ValueError, match=message):
        export_adapter(
            steer(model, **{"rule": "add"} | settings), tmp_path / name, format="gguf" if "gguf" in name else "lm-eval"
        )
    assert not list(tmp_path.iterdir())


def test_a_saved_probe_exports_its_direction(model, tokenizer, tmp_path):
    probe = fit_concept_probe(model, tokenizer, *texts_and_labels(80), name="digits", layers=[1])
    probe.save_pretrained(tmp_path / "probe")
    export_adapter(tmp_path / "probe", tmp_path / "a.gguf", format="gguf")
    assert read_control_vector(tmp_path / "a.gguf") == probe.as_steering_vector()


def test_an_existing_file_is_kept(model, tmp_path):
    (tmp_path / "model.gguf").write_text("Weights.")
    with pytest.raises(FileExistsError):
        export_adapter(steer(model, rule="add", layers=[1]), tmp_path / "model.gguf", format="gguf")
    assert (tmp_path / "model.gguf").read_text() == "Weights."


@pytest.mark.parametrize(
    ("tensors", "architecture", "message"),
    [
        ({"direction.1": np.ones(4, "float32")}, "llama", "not a control vector"),
        ({"output.weight": np.ones(4, "float32")}, "controlvector", "output.weight"),
        ({"direction.1": np.full(4, np.nan, "float32")}, "controlvector", "NaN"),
        ({"direction.1": np.ones((2, 4), "float32")}, "controlvector", "shape"),
    ],
)
def test_a_gguf_file_of_another_kind_is_named(tmp_path, tensors, architecture, message):
    with pytest.raises(ValueError, match=message):
        read_control_vector(write_gguf(tmp_path / "a.gguf", tensors, architecture))


def test_a_control_vector_cut_anywhere_is_refused(tmp_path):
    whole = write_gguf(tmp_path / "a.gguf", {"direction.1": np.ones(8, "float32")}).read_bytes()
    for length in range(len(whole)):
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            read_control_vector(tmp_path / "cut.gguf")


def control_vector(path, **strings):
    write_gguf(path, {"direction.1": np.ones(32, np.float32)}, **strings)
    return path


def test_a_gguf_for_another_mode_and_an_lfs_pointer_are_refused(tmp_path):
    with pytest.raises(ValueError, match="made for the mode 'project'"):
        read_control_vector(control_vector(tmp_path / "a.gguf", **{"glp.mode": "project"}))
    (tmp_path / "b.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="Git LFS pointer"):
        read_control_vector(tmp_path / "b.gguf")


def test_a_control_vector_is_added_unless_the_config_names_a_rule(model, prompt, tmp_path):
    vector = 0.5 * read_control_vector(control_vector(tmp_path / "a.gguf"))
    for given, meant in ((None, "add"), ("norm", "norm")):
        config = SteeringConfig() if given is None else SteeringConfig(rule=given)
        expected = oracles.steered_logits(
            model, prompt.input_ids[0], meant, lambda n, _: [(0.5 * (n == 1), np.ones(32))]
        )
        assert_close(SteeredModelForCausalLM(model, config, vector)(**prompt).logits[0], expected)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("hint", "model_type"), [("llama", "llama"), ("llama", "mistral"), ("gptneox", "gpt_neox"), ("unknown", "llama")]
)
def test_a_gguf_is_refused_only_if_it_names_another_type_of_model(tmp_path, hint, model_type):
    def wrap(hint, **meant):
        vector = read_control_vector(control_vector(tmp_path / "a.gguf", **{"controlvector.model_hint": hint}))
        SteeredModelForCausalLM(make_model(model_type), SteeringConfig(**meant), -2 * vector + make_vector())

    wrap(hint)
    with pytest.raises(ValueError, match=f"'qwen2' model, and this one is a {model_type!r}"):
        wrap("qwen2")
    wrap("qwen2", allow_other_model=True)


@pytest.mark.filterwarnings("ignore:Only .* practice")
@pytest.mark.parametrize("prompt", [(), ("Well?",)], ids=["texts", "chats"])
@pytest.mark.heavy
def test_what_the_defaults_fit_can_be_exported(model, tmp_path, prompt):
    pairs = [(*prompt, *pair) for pair in PAIRS]
    steered = SteeredModelForCausalLM.from_demonstrations(model, make_tokenizer(chat=True), pairs, prompts=["Hi"])
    export_adapter(steered, tmp_path / "a.gguf", format="gguf")
    assert list(read_control_vector(tmp_path / "a.gguf").directions) == steered.steering_config["default"].layers


@pytest.mark.parametrize("weights", sorted(CARDS.glob("*/steering.safetensors")), ids=lambda path: path.parent.name)
def test_every_shipped_adapter_is_a_control_vector_too(weights, tmp_path):
    export_adapter(weights.parent, tmp_path / "a.gguf", format="gguf")
    assert (
        list(read_control_vector(tmp_path / "a.gguf").directions)
        == SteeringConfig.from_pretrained(weights.parent).layers
    )
