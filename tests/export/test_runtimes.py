"""The exports, on the programs that they are for."""

import json
import shutil
import subprocess
import time
from contextlib import suppress
from urllib.request import ProxyHandler, Request, build_opener

import gguf
import pytest
import torch

from hf_icv import SteeredModelForCausalLM, SteeringConfig, SteeringVector, export_adapter
from tests.support.hub import free_port
from tests.support.serving import serving
from tests.support.tiny import DEPTH, PAIRS, VOCABULARY, assert_close, make_model, make_vector, steer

pytestmark = pytest.mark.runtimes

IDS = [1, 20, 31, 42, 53, 20, 9]


def write_llama(model, path):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(DEPTH)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"t{index}" for index in range(len(VOCABULARY) - 1)] + ["<0x0A>"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, DEPTH)
    for key, weight in model.state_dict().items():
        if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbouring coordinates, not the two halves
            weight = weight.unflatten(0, (config.num_attention_heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_probabilities(model_file, vector_file):
    port, exact = free_port(), ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-ngl", "0", "-t", "1"]
    command = ["llama-server", "-m", model_file, "--control-vector", vector_file, "--host", "127.0.0.1", "--port", port]
    body = json.dumps({"prompt": IDS, "n_predict": 1, "n_probs": len(VOCABULARY)}).encode()
    with subprocess.Popen(command + exact) as server:
        try:
            for _ in range(600):
                assert server.poll() is None, "llama-server has stopped"
                request = Request(f"http://127.0.0.1:{port}/completion", body, {"Content-Type": "application/json"})
                with suppress(OSError), build_opener(ProxyHandler({})).open(request, timeout=60) as reply:
                    found = json.load(reply)["completion_probabilities"][0]["top_logprobs"]
                    return torch.tensor([entry["logprob"] for entry in sorted(found, key=lambda e: e["id"])]).exp()
                time.sleep(0.1)
            pytest.fail("llama-server did not answer")
        finally:
            server.kill()


@pytest.mark.skipif(shutil.which("llama-server") is None, reason="needs llama.cpp")
@pytest.mark.parametrize(("layer", "moved_to"), [(1, 2), (2, 1)])
def test_llama_cpp_matches_and_a_vector_moved_by_one_layer_does_not(tmp_path, layer, moved_to):
    model, direction, found = make_model(), make_vector().directions[0], {}
    write_llama(model, tmp_path / "model.gguf")
    config = SteeringConfig(strength=0.5, scale=5, rule="add")
    steered = {at: SteeredModelForCausalLM(model, config, SteeringVector({at: direction})) for at in (layer, moved_to)}
    for at in steered:
        export_adapter(steered[at], tmp_path / f"{at}.gguf", format="gguf")
        found[at] = llama_cpp_probabilities(tmp_path / "model.gguf", tmp_path / f"{at}.gguf")
    ours = steered[layer](torch.tensor([IDS])).logits[0, -1].softmax(dim=0).detach()
    print("largest differences:", {at: float((found[at] - ours).abs().max()) for at in found})
    assert_close(found[layer], ours, 1e-4)
    assert (found[moved_to] - ours).abs().max() > 0.01


def test_lm_eval_gives_our_log_likelihoods(saved_model, base_folder, tokenizer, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    import datasets
    from lm_eval.tasks import TaskManager

    steered = steer(saved_model, rule="add", strength=0.5, scale=1.5)
    steered.save_pretrained(tmp_path / "a")
    export_adapter(tmp_path / "a", tmp_path / "a.pt", format="lm-eval")
    documents = datasets.Dataset.from_list([{"context": source, "answer": target} for source, target in PAIRS])
    task = {
        "task": "rewrites",
        "custom_dataset": lambda **_: datasets.DatasetDict(test=documents),
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "context",
        "doc_to_target": "answer",
    }

    def samples(kind, **arguments):
        options = {"task_manager": TaskManager(include_defaults=False), "device": "cpu", "bootstrap_iters": 0}
        return lm_eval.simple_evaluate(kind, arguments, [dict(task)], batch_size=2, **options)["samples"]["rewrites"]

    local = {"pretrained": str(base_folder), "dtype": "float32"}
    results = {"a": samples("steered", steer_path=str(tmp_path / "a.pt"), **local), "__base__": samples("hf", **local)}
    with serving(tmp_path / "log", str(tmp_path / "a")) as server:
        for name, expected in results.items():
            served = samples(
                "local-completions", model=name, base_url=f"{server.url}/v1/completions", tokenizer=str(base_folder)
            )
            found, wanted = (torch.tensor([each["resps"][0][0] for each in side]) for side in (served, expected))
            torch.testing.assert_close(found, wanted, atol=1e-3, rtol=0)

    def log_likelihood(model, context, answer):
        ids = tokenizer([context + answer], return_tensors="pt").input_ids
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(context), -100)
        return -model(ids, labels=labels).loss.item() * len(answer)

    assert len(results["a"]) == len(PAIRS)
    for sample in results["a"]:
        theirs, texts = sample["resps"][0][0][0], sample["arguments"][0]
        assert theirs == pytest.approx(log_likelihood(steered, *texts), abs=1e-3)
        assert theirs != pytest.approx(log_likelihood(saved_model, *texts), abs=0.01)
