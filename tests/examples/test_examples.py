"""Each example, on a tiny model instead of its real one."""

import runpy
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from tests.support.tiny import make_model, make_tokenizer, steer

EXAMPLES = Path(__file__).parents[2] / "examples"
SHOWN = {
    "quickstart.py": "Strength -1",
    "probe.py": "  Lyon is in Japan.",
    "check_replies.py": "P(right) ",
    "rewrite.py": "  steered: ",
    "arithmetic.py": "seaside - cheerful: 'When I opened",
    "decay.py": "decaying: 'Here is",
    "chat.py": "random vector",
    "take_away.py": "cap: ",
    "train.py": "Base weights unchanged: True",
}


@pytest.fixture(scope="module")
def roomy_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("roomy")
    make_model(max_position_embeddings=1024).save_pretrained(folder)
    make_tokenizer(chat=True).save_pretrained(folder)
    return folder


def run_example(name, *arguments):
    sys.argv = [name, *arguments]
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_every_example_is_run():
    assert {path.name for path in EXAMPLES.glob("*.py")} == {*SHOWN, "gate.py", "share.py"}


@pytest.mark.filterwarnings("ignore:No layer beats chance")
@pytest.mark.parametrize("name", SHOWN)
@pytest.mark.heavy
def test_an_example_runs(name, roomy_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    run_example(name, f"--model={roomy_folder}", *["--no-topic-check"] * (name == "chat.py"))
    assert SHOWN[name] in capsys.readouterr().out.replace(': "', ": '")  # repr picks its quotes by the text


@pytest.mark.filterwarnings("ignore:.*beats? chance")
@pytest.mark.heavy
def test_a_probe_gates_a_saved_adapter(roomy_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    steer(AutoModelForCausalLM.from_pretrained(roomy_folder)).save_pretrained("adapter")
    run_example("gate.py", "--adapter=adapter")
    assert capsys.readouterr().out.count("P(medical) ") == 4


@pytest.mark.slow
def test_sharing_pushes_a_card_with_evidence(hub, roomy_folder, tmp_path):
    hub.host("tiny/roomy", roomy_folder)
    done = hub.run(run_example, "share.py", "me/cheerful", "--model=tiny/roomy", home=tmp_path)
    files = hub.repos["me/cheerful"].files()
    assert "The hotel was" in done.stdout
    assert b"| few-shot prompt |" in files["README.md"]
    assert files["hf_icv_evaluation.png"].startswith(b"\x89PNG")
