"""Two gloo processes on loopback."""

import csv
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from hf_icv import Probe, SteeredModelForCausalLM, SteeringConfig, fit_icv, fit_probe
from hf_icv.fit.prompts import REPLY_TOKENS
from hf_icv.research.quirky.data import write_examples
from hf_icv.research.quirky.generate import arithmetic
from tests.support.hub import free_port
from tests.support.tiny import LABELS, PAIRS, STATEMENTS, assert_close, make_model, make_tokenizer

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def in_two_processes(function, folder):
    """Each one's exit status and stderr. No launcher is there to end a process that hangs."""
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "2", "PYTHONPATH": str(ROOT)}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", f"import runpy; runpy.run_path({__file__!r})[{function.__name__!r}]({rank})"],
            env=os.environ | LOOPBACK | job | {"RANK": str(rank), "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
            cwd=folder,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        errors = [process.communicate(timeout=240)[1] for process in processes]
        return [(process.returncode, error) for process, error in zip(processes, errors, strict=True)]
    finally:
        for process in processes:
            process.kill()


def fits(model):
    """Five pairs split unevenly, and one pair leaves a process with none."""
    tokenizer = make_tokenizer()
    vectors = {
        f"{method} of {count}": fit_icv(model, tokenizer, PAIRS[:count], method=method)
        for method in ("mean", "pca")
        for count in (5, 1)
    }
    vectors["unpaired"] = fit_icv(model, tokenizer, sources=["Bad."], targets=["Good.", "Fine!", "Yes"])
    with warnings.catch_warnings(action="ignore"), patch.dict(REPLY_TOKENS, long=9, code=8, exact=7):
        options = {"prompts": [f"Why {number}?" for number in range(9)], "batch_size": 4}
        practised = SteeredModelForCausalLM.from_instruction(model, make_tokenizer(chat=True), "Shout.", **options)
    vectors["practice"] = practised.steering_vector["default"]
    results = {name: torch.stack(list(vector.directions.values())) for name, vector in vectors.items()}
    for name, labels in (("labelled", LABELS[:29]), ("unlabelled", None)):
        with warnings.catch_warnings(action="ignore"):
            probe = fit_probe(model, tokenizer, STATEMENTS[:29], labels)
        results[name] = torch.stack([probe.score(model, tokenizer, STATEMENTS, layer=layer) for layer in range(3)])
    return results


def fit_and_save(rank):
    model, tokenizer, read = make_model(), make_tokenizer(), []
    torch.save(fits(model), f"{rank}.pt")
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: read.append(len(args[0])))
    vector = fit_icv(model, tokenizer, [(f"{n} bad", f"{9 - n} fine") for n in range(5)], batch_size=1)
    assert sum(read) == (4, 6)[rank]
    SteeredModelForCausalLM(model, SteeringConfig(scale=1), vector).save_pretrained(f"adapter-{rank}")

    def teacher(chats):
        assert rank == 0
        return ["Yes."] * len(chats)

    with patch.dict(REPLY_TOKENS, code=2, exact=2):
        options = {"teacher": teacher, "practice_file": f"practice-{rank}.jsonl"}
        taught = SteeredModelForCausalLM.from_instruction(model, make_tokenizer(chat=True), "Agree.", **options)
    assert Path(options["practice_file"]).exists() == (rank == 0)
    assert taught.steering_config["default"].recipe.lessons > 20

    with pytest.raises(ValueError, match="different examples"):
        fit_icv(model, tokenizer, PAIRS[rank:])
    if rank == 0:
        fit_icv(model, tokenizer, PAIRS, distributed=False)


@pytest.mark.heavy
def test_two_processes_get_the_result_of_one_and_the_main_one_writes(tmp_path):
    outcomes = in_two_processes(fit_and_save, tmp_path)
    assert [status for status, _ in outcomes] == [0, 0], outcomes
    expected = fits(make_model())
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, 1e-3)
    assert [path.name for path in tmp_path.glob("adapter-*")] == ["adapter-0"]


def fail_then_die(rank):
    model, tokenizer = make_model(), make_tokenizer()
    fit_icv(model, tokenizer, PAIRS)
    if rank == 1:
        model.model.layers[1].mlp.down_proj.weight.data.fill_(torch.nan)
    with pytest.raises((ValueError, RuntimeError), match=("Process 1 of 2 failed.*", "^")[rank] + "Block 1 gave"):
        fit_probe(model, tokenizer, STATEMENTS, LABELS)
    if rank == 1:
        model.register_forward_pre_hook(lambda *_: os._exit(9))
    fit_icv(model, tokenizer, PAIRS)


@pytest.mark.slow
def test_a_worker_that_fails_or_dies_ends_the_job(tmp_path):
    (main, error), (worker, _) = in_two_processes(fail_then_die, tmp_path)
    assert (main, worker) == (1, 9), error
    assert "Connection" in error


def launch(launcher, command, folder):
    """What the command prints, which must be one result."""
    start = {
        "torchrun": f"torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={free_port()}",
        # Without MPI, this is how it starts several processes on one machine, with or without GPUs.
        "accelerate": "accelerate.commands.launch --multi_gpu --num_processes=2 --num_machines=1 --mixed_precision=no "
        f"--dynamo_backend=no --main_process_ip=127.0.0.1 --main_process_port={free_port()}",
    }[launcher]
    arguments = f"-m {start} -m hf_icv {command} --out=made --json --device=cpu".split()
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | LOOPBACK, cwd=folder, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout)


@pytest.mark.slow
def test_practice_under_accelerate_launch_gives_one_processs_adapter(base_folder, saved_model, tmp_path):
    prompts = [f"Why {number}?" for number in range(20)]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    launch(
        "accelerate", f"fit --instruction Shout. --prompts prompts.txt --batch-size 6 --model {base_folder}", tmp_path
    )
    with warnings.catch_warnings(action="ignore"):
        alone = SteeredModelForCausalLM.from_instruction(
            saved_model, AutoTokenizer.from_pretrained(base_folder), "Shout.", prompts=prompts, batch_size=6
        )
    assert_close(SteeredModelForCausalLM.from_pretrained(tmp_path / "made").state_dict(), alone.state_dict(), 1e-3)


@pytest.mark.slow
def test_quirky_train_ends_under_torchrun(base_folder, tmp_path):
    write_examples(arithmetic("addition", 200, 0, 2), tmp_path / "data.jsonl")
    command = f"quirky train addition --data data.jsonl --examples 64 --max-examples 8 --model {base_folder}"
    assert launch("torchrun", command, tmp_path)["problems"] > 0
    assert any(
        tensor.any()
        for name, tensor in load_file(tmp_path / "made/adapter_model.safetensors").items()
        if "lora_B" in name
    )


@pytest.mark.parametrize(
    ("launcher", "command"), [("torchrun", "fit pairs.csv --method pca"), ("accelerate", "probe fit statements.csv")]
)
@pytest.mark.slow
def test_the_commands_run_under_a_launcher_and_print_once(base_folder, saved_model, tmp_path, launcher, command):
    tables = {
        "pairs.csv": [("source", "target"), *PAIRS],
        "statements.csv": [("statement", "label"), *zip(STATEMENTS, LABELS, strict=True)],
    }
    for name, rows in tables.items():
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    assert launch(launcher, f"{command} --model={base_folder}", tmp_path)["out"] == "made"
    tokenizer = AutoTokenizer.from_pretrained(base_folder)
    if "probe" in command:
        with warnings.catch_warnings(action="ignore"):
            probes = Probe.from_pretrained(tmp_path / "made"), fit_probe(saved_model, tokenizer, STATEMENTS, LABELS)
        assert_close(*(probe.score(saved_model, tokenizer, STATEMENTS) for probe in probes), 1e-3)
    else:
        alone = SteeredModelForCausalLM.from_demonstrations(saved_model, tokenizer, PAIRS, method="pca")
        assert_close(SteeredModelForCausalLM.from_pretrained(tmp_path / "made").state_dict(), alone.state_dict())
