"""The commands take a rule, a method or a kind of probe that is added to the registry, or say why they cannot."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from hf_icv import SteeredModelForCausalLM, SteeringConfig, get_steered_model
from hf_icv.registry import METHODS, PROBES, RULES
from tests.extending.linear import Linear
from tests.extending.mean_probe import MeanProbe
from tests.support.tiny import WIDTH, generate, steer, write

LINEAR, MEAN_PROBE = "tests.extending.linear:Linear", "tests.extending.mean_probe:MeanProbe"


@pytest.fixture(autouse=True)
def probe(workplace, monkeypatch, saved_model):
    """Saves an adapter in `matrices`, and the probe in `mean`."""
    monkeypatch.setitem(RULES, "linear", LINEAR)
    monkeypatch.setitem(PROBES, "mean", MEAN_PROBE)
    down, up = torch.randn(2, 2, WIDTH, 3, generator=torch.Generator().manual_seed(0)) / 4
    get_steered_model(saved_model, SteeringConfig(), Linear([0, 1], down=down, up=up.mT)).save_pretrained("matrices")
    labels = [n % 2 for n in range(40)]
    texts = [f"{'zzzz' if label else 'aaaa'} {n}" for n, label in enumerate(labels)]
    probe = MeanProbe.fit(saved_model, AutoTokenizer.from_pretrained("base"), texts, labels, layer=1)
    probe.save_pretrained("mean")
    return probe


def test_inspect_shows_the_shapes_of_matrices_and_compares_the_vectors_beside_them(run, saved_model):
    steer(saved_model, rule="add").save_pretrained("vector")
    found = json.loads(run("inspect matrices vector mean --json --plot lengths.png").out)
    matrices = found["adapters"]["matrices"]
    assert (matrices["blocks"], matrices["tensors"]) == ([0, 1], {"down": [WIDTH, 3], "up": [3, WIDTH]})
    assert list(found["adapters"]["mean"]["lengths"]) == ["1"]
    assert [pair["between"] for pair in found["cosines"]] == [["vector", "mean"]]
    shown = run("inspect matrices vector").out
    assert all(part in shown for part in ("linear", "matrices is not a vector", "The length at each block"))
    assert "different base models" not in shown
    assert "none of these adapters is one" in run("inspect matrices --plot none.png", status=1).err


def test_matrices_generate_and_are_evaluated(run):
    output = run("generate matrices Hi --no-chat --temperature 0 --max-new-tokens 8 --json")
    unsteered, steered = (each["text"] for each in json.loads(output.out)["outputs"])
    model, tokenizer = SteeredModelForCausalLM.from_pretrained("matrices"), AutoTokenizer.from_pretrained("base")
    ids = generate(model, tokenizer(["Hi"], return_tensors="pt"), 8)[0]
    assert unsteered != steered == tokenizer.decode(ids[0, -8:], skip_special_tokens=True)
    results = json.loads(run("evaluate matrices -s 1 --max-new-tokens 2 --json").out)["results"]
    assert all(result["kl"] > 0 for result in results[1:])


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("export matrices --format gguf --out a.gguf", "constant vector, but this adapter has rule='linear'"),
        ("export matrices --format lora --out a", "constant vector, but this adapter has rule='linear'"),
        ("generate mean Hi", "is a mean probe"),
        ("evaluate mean", "is a mean probe"),
        ("probe score matrices statements.csv", "steering adapter"),
        ("probe score mean answers.csv", "gives a mean probe only plain texts"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(run, command, cause):
    write("answers.csv", [("question", "answer"), ("Is it?", "It is.")])
    assert cause in run(command, status=1).err


def test_another_kind_of_probe_scores_and_exports(run, probe, saved_model):
    texts = ["zzzz 77", "aaaa 77"]
    write("new.csv", [("text",), *zip(texts)])
    output = run("probe score mean new.csv --json")
    expected = probe.score(saved_model, AutoTokenizer.from_pretrained("base"), texts).tolist()
    assert json.loads(output.out) == [{"text": t, "probability": p} for t, p in zip(texts, expected, strict=True)]
    assert "unfamiliar" not in output.err
    assert "This mean probe scores whole texts" in run("probe score mean new.csv --tokens", status=2).err
    run("export mean --format lm-eval --out mean.pt")
    assert Path("mean.pt").exists()


def fit_and_push():
    """The choices of a flag are read from the registry when the command line is imported."""
    RULES["linear"], PROBES["mean"], METHODS["median"] = LINEAR, MEAN_PROBE, "tests.extending.median:Median"
    from hf_icv.cli.app import main

    commands = [f"push ../{name} me/{name} --base-model tiny/base" for name in ("matrices", "mean")]
    for command in ["fit ../pairs.csv --model ../base --out median --method median", *commands]:
        with pytest.raises(SystemExit, match=r"^0$"):
            main(command.split())


@pytest.mark.heavy
def test_an_added_method_is_a_choice_and_added_kinds_are_pushed(hub, tmp_path):
    hub.run(fit_and_push, home=tmp_path / "home")
    assert json.loads(Path("home/median/config.json").read_text())["recipe"]["method"] == "median"
    pushed = {name: hub.repos[f"me/{name}"].files() for name in ("matrices", "mean")}
    assert pushed["matrices"]["steering.safetensors"] == Path("matrices/steering.safetensors").read_bytes()
    assert json.loads(pushed["mean"]["config.json"])["kind"] == "mean"
