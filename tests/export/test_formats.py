import gguf
import numpy as np
import pytest
import torch

from hf_icv import SteeredModelForCausalLM, SteeringConfig, StepDecay, export_adapter, read_control_vector
from hf_icv.cli.app import main
from tests.support.tiny import assert_close, make_model, make_vector, steer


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


@pytest.mark.parametrize(
    ("hint", "model_type", "warns"),
    [("qwen2", "llama", True), ("llama", "llama", False), ("llama", "mistral", False), ("gptneox", "gpt_neox", False)],
)
def test_a_gguf_for_another_type_of_model_warns(tmp_path, recwarn, hint, model_type, warns):
    vector = read_control_vector(control_vector(tmp_path / "a.gguf", **{"controlvector.model_hint": hint}))
    SteeredModelForCausalLM(make_model(model_type), SteeringConfig(), -2 * vector + make_vector())
    assert any(f"{hint!r} model, and this one is a {model_type!r}" in str(each.message) for each in recwarn) == warns
