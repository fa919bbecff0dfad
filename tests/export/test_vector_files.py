import json
import os
import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from hf_icv import SteeredModelForCausalLM, SteeringConfig, SteeringVector, export_adapter, read_vector
from hf_icv.cli.app import main
from tests.support.tiny import WIDTH, assert_close, make_model, make_tokenizer, steer

DEPTH = len(make_model().model.layers)
ROWS = torch.randn(DEPTH + 1, WIDTH, generator=torch.Generator().manual_seed(0))


def save(path, content):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, content)
    else:
        (save_file if path.suffix == ".safetensors" else torch.save)(content, path)
    return path


def hooked_logits(model, prompt, shifts):
    hooks = [model.model.layers[n].register_forward_hook(lambda _, __, out, n=n: out + shifts[n]) for n in shifts]
    logits = model(**prompt).logits
    for hook in hooks:
        hook.remove()
    return logits


@pytest.mark.parametrize(
    ("name", "content", "options", "rows"),
    [
        ("a.pt", ROWS[0].clone(), {"layer": 2}, {2: 0}),
        ("a.PT", torch.nn.Parameter(ROWS[:1, None].double()), {"layer": 0}, {0: 0}),
        ("a.npy", ROWS[0].numpy().astype(">f8"), {"layer": 1}, {1: 0}),
        ("a.safetensors", {"vector": ROWS[3]}, {"layer": 1}, {1: 3}),
        ("a.pt", {1: ROWS[0], 2: ROWS[1:2]}, {}, {1: 0, 2: 1}),
        ("a.pt", {"1": ROWS[0], "2": ROWS[1]}, {"layer": 2}, {2: 1}),
        ("a.safetensors", {"model.layers.2": ROWS[0]}, {}, {2: 0}),
        ("a.pt", ROWS, {"layer": 1}, {1: 2}),
        ("a.pt", list(ROWS), {}, {n: n + 1 for n in range(DEPTH)}),
        ("a.npy", ROWS.numpy(), {"layer": 0, "depth": DEPTH}, {0: 1}),
        ("a.npy", ROWS[:DEPTH].numpy(), {"layer": 1, "depth": DEPTH}, {1: 1}),
        ("a.safetensors", {"W_dec": ROWS, "b_dec": torch.zeros(WIDTH)}, {"layer": 1, "feature": 3}, {1: 3}),
        ("layers.2/sae.safetensors", {"W_dec": ROWS}, {"feature": 0}, {2: 0}),
        ("h.1.mlp/sae.safetensors", {"W_dec": ROWS}, {"feature": 2, "layer": 1}, {1: 2}),
    ],
)
def test_a_vector_steers_as_a_plain_hook_at_its_block(model, prompt, tmp_path, name, content, options, rows):
    expected = hooked_logits(model, prompt, {block: ROWS[row] for block, row in rows.items()})
    vector = read_vector(save(tmp_path / name, content), **options)
    assert_close(SteeredModelForCausalLM(model, SteeringConfig(), vector)(**prompt).logits, expected)


def test_a_row_of_hidden_states_is_the_output_of_the_block_before(model, prompt, tmp_path):
    states = torch.stack(model(**prompt, output_hidden_states=True).hidden_states)[:, 0, -1]
    outputs = []
    model.model.layers[1].register_forward_hook(lambda _, __, out: outputs.append(out[0, -1]))
    model(**prompt)
    assert_close(read_vector(save(tmp_path / "a.pt", states)).directions[1], outputs[0])


@pytest.mark.parametrize(("rows", "cure"), [(DEPTH, f"depth={DEPTH}"), (DEPTH - 1, "another model")])
def test_a_matrix_with_no_row_for_the_embeddings_is_never_shifted_silently(model, tmp_path, rows, cure):
    vector = 2 * read_vector(save(tmp_path / "a.pt", ROWS[:rows]), layer=0)
    with pytest.raises(ValueError, match=cure):
        SteeredModelForCausalLM(model, SteeringConfig(), vector)


@pytest.mark.parametrize(
    ("config", "block"),
    [
        ({"metadata": {"hook_name": "blocks.2.hook_resid_pre"}}, 1),
        ({"hook_name": "blocks.2.hook_resid_post", "hook_layer": 2}, 2),
        ({"hook_point": "blocks.3.hook_mlp_out"}, 3),
        ({"metadata": {"hook_name": "model.layers.0"}}, 0),
        ({"metadata": {"hook_name": "blocks.1.ln2.hook_normalized", "hook_name_out": "blocks.1.hook_mlp_out"}}, 1),
        ({"hook_name": "blocks.0.hook_resid_pre"}, None),
        ({"hook_name": "blocks.2.attn.hook_z"}, None),
        ({"hook_name": "ln_final.hook_normalized"}, None),
    ],
)
def test_saelens_says_the_block(tmp_path, config, block):
    save(tmp_path / "sae_weights.safetensors", {"W_dec": ROWS})
    (tmp_path / "cfg.json").write_text(json.dumps(config))
    if block is not None:
        assert read_vector(tmp_path, feature=1) == SteeringVector({block: ROWS[1]})
    with pytest.raises(ValueError, match="not a block's output" if block is None else f"output of block {block}"):
        read_vector(tmp_path, feature=1, layer=9)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("vector_layer_15.pt", ROWS[0], {}, "does not say which block"),
        ("a.pt", ROWS[0], {"layer": -1}, "from 0 up"),
        ("a.pt", ROWS[0], {"layer": 1, "feature": 0}, "no decoder"),
        ("a.pt", {1: ROWS[0]}, {"layer": 2}, r"nothing for layer 2.*\[1\]"),
        ("a.pt", {-1: ROWS[0]}, {}, "key '-1'"),
        ("a.pt", {1: ROWS[0], "layers.1": ROWS[1]}, {}, "different block"),
        ("a.pt", {"layers.1.self_attn": ROWS[0]}, {"layer": 1}, "self_attn"),
        ("a.pt", {1: ROWS}, {}, "several vectors"),
        ("a.pt", {}, {}, "no vector"),
        ("a.pt", "text", {}, "holds a str"),
        ("a.pt", torch.ones(2, 3, 4), {}, r"\[2, 3, 4\]"),
        ("a.pt", torch.ones(1).expand(10**9), {"layer": 0}, "over the limit"),
        ("a.pt", ROWS, {"depth": 30}, "30 blocks"),
        ("a.npy", np.arange(8), {"layer": 0}, "int64"),
        ("a.npy", np.full(8, np.nan), {"layer": 0}, "NaN"),
        ("a.bin", ROWS, {}, "must end in"),
        ("a.safetensors", {"W_dec": ROWS}, {"layer": 1}, f"from 0 to {DEPTH}"),
        ("a.safetensors", {"W_dec": ROWS}, {"feature": 1}, "does not say which block"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(tmp_path, name, content, options, message):
    with pytest.raises(ValueError, match=message):
        read_vector(save(tmp_path / name, content), **options)


@pytest.mark.parametrize("name", ["a.pt", "a.npy"])
def test_a_file_that_would_run_code_is_refused(tmp_path, name, monkeypatch):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.raises(ValueError, match="objects"):
        read_vector(save(tmp_path / name, np.array([Runs()]) if name == "a.npy" else {1: Runs()}), layer=1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["a.pt", "a.npy", "a.safetensors"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, name):
    whole = save(path := tmp_path / name, ROWS.numpy() if name == "a.npy" else {"rows": ROWS}).read_bytes()
    for length in [0, *random.Random(0).sample(range(len(whole)), 20)]:
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"truncated|damaged"):
            read_vector(path)


def test_from_vector_gives_the_same_adapter_whatever_the_vectors_length(model, tokenizer, prompt, tmp_path):
    export_adapter(steer(model, rule="add", layers=[1, 2]), tmp_path / "a.gguf", format="gguf")
    vector = read_vector(tmp_path / "a.gguf", layer=2)
    short, long = (SteeredModelForCausalLM.from_vector(model, tokenizer, n * vector, target_kl=0.05) for n in (1, 50))
    assert short.steering_config["default"].kl == pytest.approx(0.05, rel=0.02)
    assert short.steering_config["default"].scale == pytest.approx(50 * long.steering_config["default"].scale, rel=0.05)
    shift = short.steering_config["default"].scale * vector.directions[2]
    assert_close(short(**prompt).logits, hooked_logits(model, prompt, {2: shift}))


@pytest.mark.parametrize("embeddings", [0, 1])
def test_the_command_counts_the_blocks_and_the_card_names_the_file_alone(base_folder, tmp_path, embeddings):
    file, out = save(tmp_path / "secret" / "<b>.pt", ROWS[: DEPTH + embeddings]), tmp_path / "out"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(f"import {file} --layer 1 --target-kl 0.05 --model {base_folder} --out {out}".split())
    loaded = SteeredModelForCausalLM.from_pretrained(out)
    assert loaded.steering_vector["default"] == SteeringVector({1: ROWS[1 + embeddings]})
    assert "Imported from &lt;b&gt;.pt" in (out / "README.md").read_text()
    assert "secret" not in (out / "README.md").read_text() + (out / "config.json").read_text()


def test_a_chat_model_is_calibrated_on_replies(model):
    vector = SteeringVector({1: ROWS[0]})
    steered = SteeredModelForCausalLM.from_vector(model, make_tokenizer(chat=True), vector, target_kl=0.05)
    assert steered.steering_config["default"].recipe.chat


def test_a_sparse_tensor_is_read_and_a_folder_with_no_autoencoder_is_refused(tmp_path):
    torch.save((row := torch.eye(WIDTH)[3]).to_sparse(), tmp_path / "a.pt")
    assert torch.equal(read_vector(tmp_path / "a.pt", layer=1).directions[1], row)
    with pytest.raises(ValueError, match="has no sae"):
        read_vector(tmp_path)
