"""The real Hub client, in fresh processes, against a Hub on loopback."""

import json
import re
import socket
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from hf_icv import ExponentialDecay, Probe, SteeredModelForCausalLM, fit_probe
from hf_icv.store.fetch import Source
from tests.support.hub import Repo
from tests.support.tiny import LABELS, STATEMENTS, generate, steer

pytestmark = pytest.mark.heavy

INPUTS = {"input_ids": torch.tensor([[9, 10, 11]])}


def logits(model):
    return generate(model, INPUTS)[1]


def push_everything(shared, base_folder):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained("tiny/base"),
        AutoTokenizer.from_pretrained("tiny/base"),
    )
    versions = [steer(model, seed, decay=ExponentialDecay(0.8)) for seed in range(4)]
    first = versions[0].push_to_hub("me/x", private=True, commit_message="First", token="hf_explicit")
    versions[1].push_to_hub("me/x")
    versions[2].push_to_hub("me/x", revision="next")
    assert versions[3].push_to_hub("me/x", create_pr=True).pr_revision == "refs/pr/1"
    probe = fit_probe(model, tokenizer, STATEMENTS, LABELS)
    probe.push_to_hub("me/truth")
    probe.save_pretrained(Path(shared, "probe"))
    by_revision = dict(zip([str(first.oid), None, "next", "refs/pr/1"], map(logits, versions), strict=True))
    torch.save((by_revision, probe.score(model, tokenizer, STATEMENTS)), Path(shared, "expected.pt"))

    with pytest.raises(FileExistsError, match=r"Refusing to overwrite config\.json in the Hub repo"):
        versions[0].push_to_hub("tiny/base")
    local = steer(AutoModelForCausalLM.from_pretrained(base_folder))
    with pytest.raises(ValueError, match="needs the base model's Hub id"):
        local.push_to_hub("me/refused")
    local.push_to_hub("me/noted", base_model="tiny/base")


def load_everything(shared):
    by_revision, scores = torch.load(Path(shared, "expected.pt"))
    for revision, expected in by_revision.items():
        for loaded in (
            SteeredModelForCausalLM.from_pretrained("me/x", revision=revision),
            AutoModelForCausalLM.from_pretrained("me/x", revision=revision),
            pipeline("text-generation", model="me/x", revision=revision).model,
        ):
            assert torch.equal(logits(loaded), expected)
    pipe = pipeline("text-generation", model="me/x")
    chats = [[{"role": "user", "content": text}] for text in ("Hi", "Good day")]
    options = {"max_new_tokens": 4, "do_sample": False}
    assert pipe(chats, batch_size=2, **options) == [pipe(chat, **options) for chat in chats]
    for place in ("me/truth", Path(shared, "probe")):
        assert torch.equal(
            Probe.from_pretrained(place).score(loaded.get_base_model(), pipe.tokenizer, STATEMENTS), scores
        )


def load_without_a_hub(shared):
    by_revision, _ = torch.load(Path(shared, "expected.pt"))
    assert torch.equal(
        logits(SteeredModelForCausalLM.from_pretrained("me/x", local_files_only=True)), by_revision[None]
    )
    assert torch.equal(logits(SteeredModelForCausalLM.from_pretrained("me/x")), by_revision[None])
    with pytest.raises(ConnectionError, match="Cannot reach the Hub for 'me/uncached'"):
        SteeredModelForCausalLM.from_pretrained("me/uncached")


def test_push_then_load_in_a_fresh_process(hub, base_folder, tmp_path):
    hub.repos["me/noted"] = Repo()
    hub.repos["me/noted"].commit({"README.md": b"Written on the Hub."})
    base_commit = hub.repos["tiny/base"].refs["main"]
    hub.run(push_everything, str(tmp_path), str(base_folder), home=tmp_path / "author")

    repo = hub.repos["me/x"]
    assert (repo.private, repo.messages[0]) == (True, "First")
    assert repo.files().keys() == {"config.json", "steering.safetensors", "README.md"}
    assert len(repo.files()["steering.safetensors"]) < 1000
    assert json.loads(repo.files()["config.json"])["base_revision"] == base_commit
    assert [token for _, path, token in hub.requests if "/commit/" in path][:2] == [
        "Bearer hf_explicit",
        "Bearer hf_dummy",
    ]
    assert "me/refused" not in hub.repos
    assert hub.repos["tiny/base"].refs["main"] == base_commit
    assert b"Written on the Hub." in hub.repos["me/noted"].files()["README.md"]
    uploaded = b"".join(file for name in ("me/x", "me/noted", "me/truth") for file in hub.repos[name].files().values())
    assert str(base_folder.parent).encode() not in uploaded
    assert STATEMENTS[0].encode() not in uploaded

    hub.repos["tiny/base"].commit({"model.safetensors": b"the base has moved on"})
    done = hub.run(load_everything, str(tmp_path), home=tmp_path / "reader")
    assert not re.search(r"hf_icv|Steer|\[transformers\]", done.stderr)

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        hub.run(load_without_a_hub, str(tmp_path), home=tmp_path / "reader", HF_ENDPOINT=endpoint)


def look_for_files():
    source = Source("tiny/base")
    assert source.find("adapter_config.json", 1000) is None
    assert source.has("model.safetensors")


def test_a_mirrors_bare_404_means_that_the_file_is_absent(hub, tmp_path):
    hub.names_errors = False
    hub.run(look_for_files, home=tmp_path)


def load_strangers(base_folder, messages):
    Path("local").mkdir()
    Path("local/model").symlink_to(base_folder)
    for repo_id, message in messages.items():
        with pytest.raises((ValueError, OSError), match=message):
            SteeredModelForCausalLM.from_pretrained(repo_id)
    with pytest.raises(ValueError, match="may not point at your disk"):
        AutoTokenizer.from_pretrained("them/absolute")
    with pytest.raises(OSError, match="no such revision"):
        SteeredModelForCausalLM.from_pretrained("them/absolute", revision="nope")
    assert SteeredModelForCausalLM.from_pretrained("them/lora").get_base_model().peft_config["default"].r == 2


def test_a_strangers_repo_reaches_nothing_but_the_hub(hub, saved_model, base_folder, tmp_path):
    steer(saved_model, base_model_name_or_path="tiny/base").save_pretrained(tmp_path / "adapter")
    config = json.loads((tmp_path / "adapter/config.json").read_text())
    get_peft_model(saved_model, LoraConfig(r=2)).save_pretrained(tmp_path / "lora")
    hub.host("tiny/lora", tmp_path / "lora")
    hub.host("tiny/importing", tmp_path / "lora")
    importing = {"peft_type": "LORA", "megatron_config": {"a": 1}, "megatron_core": "this"}
    hub.repos["tiny/importing"].commit({"adapter_config.json": json.dumps(importing).encode()})
    hub.host("tiny/redirecting", base_folder)
    hub.host("tiny/redirecting", tmp_path / "lora")
    hub.repos["tiny/pickled"] = Repo()
    hub.repos["tiny/pickled"].commit(
        {"config.json": (base_folder / "config.json").read_bytes(), "pytorch_model.bin": b""}
    )

    cases = {
        "absolute": ({"base_model_name_or_path": str(base_folder)}, "may not point at your disk"),
        "relative": ({"base_model_name_or_path": "local/model"}, "may not point at your disk"),
        "url": ({"base_model_name_or_path": f"{hub.url}/elsewhere"}, "not a Hub repo"),
        "revision": ({"base_revision": "../../elsewhere"}, "no branch, tag or commit"),
        "local-lora": ({"lora_name_or_path": str(tmp_path / "lora")}, "may not point at your disk"),
        "importing": ({"lora_name_or_path": "tiny/importing"}, "not a plain LoRA"),
        "pickled": ({"base_model_name_or_path": "tiny/pickled"}, "loads no pickle"),
        "redirecting": ({"base_model_name_or_path": "tiny/redirecting"}, "holds a PEFT adapter"),
        "huge": ({"padding": "x" * 2**22}, "over the limit"),
        "lora": ({"lora_name_or_path": "tiny/lora"}, None),
    }
    for name, (changes, _) in cases.items():
        hub.host(f"them/{name}", tmp_path / "adapter")
        hub.repos[f"them/{name}"].commit({"config.json": json.dumps(config | changes).encode()})
    messages = {f"them/{name}": message for name, (_, message) in cases.items() if message}
    hub.run(
        load_strangers,
        str(base_folder),
        messages | {"them/absent": "was not found"},
        home=tmp_path / "reader",
    )

    fetched = [path for method, path, _ in hub.requests if method == "GET"]
    assert not [path for path in fetched if re.search(r"elsewhere|\.bin$|them/huge/resolve", path)]
