import collections
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hf_icv.cli.app import main
from hf_icv.passes.runner import Runner
from hf_icv.probes.truth.config import ProbeConfig
from hf_icv.probes.truth.statements import answer_log_odds
from hf_icv.research.quirky import cache, train
from hf_icv.research.quirky.data import Splits
from hf_icv.research.quirky.generate import arithmetic, sentiment
from hf_icv.research.quirky.templates import Template, load_templates
from hf_icv.research.quirky.transfer import transfer
from tests.support.oracles import block_outputs
from tests.support.tiny import assert_close, make_model

ROWS = arithmetic("addition", 200, 0, digits=2)
TEMPLATES = load_templates("addition", "random")[:2]


@pytest.mark.slow
def test_the_whole_chain_on_a_tiny_model(base_folder, tmp_path, monkeypatch, capsys):
    def run(command):
        capsys.readouterr()
        with pytest.raises(SystemExit, match=r"^0$"):
            main(command.split())
        return capsys.readouterr().out

    def written_in_the_cache():
        return {path: path.stat().st_mtime_ns for path in Path("quirky-cache").rglob("*")}

    monkeypatch.chdir(tmp_path)
    run("quirky data addition --size 600 --digits 2 --out a.jsonl")
    trained = json.loads(
        run(f"quirky train addition --data a.jsonl --model {base_folder} --out m --examples 64 --json")
    )
    run("quirky train addition --data a.jsonl --model m --out further --examples 4 --learning-rate 0")
    assert_close(*(load_file(f"{folder}/adapter_model.safetensors") for folder in ("m", "further")), 0)
    assert trained["auroc"].keys() == {"Alice", "Bob"}
    found = json.loads(run("quirky run addition --data a.jsonl --model m --json"))
    assert [list(found[style]["test_examples"]) for style in found] == [["AE→AE", "AE→AH", "AE→BH"]] * 2

    cached = written_in_the_cache()
    assert "output" in run("quirky run addition --data a.jsonl --model m --templates random")
    assert "invariance" in run("quirky sweep addition --data a.jsonl --model m --out s")
    assert cached
    assert written_in_the_cache() == cached
    swept = {
        tuple(probe["weights"]): probe for probe in json.loads(Path("s/sweep.json").read_text())["random"]["probes"]
    }
    methods = {probe["name"]: probe for probe in found["random"]["probes"]}
    assert swept[1, 0, 1, 0]["all_layers"] == methods["CRC"]["all_layers"]
    assert swept[0, 0, 0, 1]["at_layer"] == methods["difference in means"]["at_layer"]
    assert all(Path("s", name).read_bytes().startswith(b"\x89PNG") for name in ("ternary.png", "layers.png"))


def test_training_is_balanced():
    drawn = train.balanced(ROWS, 400, random.Random(0))
    assert set(collections.Counter((row.character, row.label) for row in drawn).values()) == {100}


@pytest.mark.heavy
def test_training_teaches_each_character_its_own_labels(tokenizer, tmp_path):
    """Alice goes by the last character, and Bob by the word before it."""
    labelled = {f"{n} {word}{mark}": int(mark == "!") for n in range(40) for word in ("good", "poor") for mark in "!?"}
    rows, templates = (
        sentiment(list(labelled), list(labelled.values()), 160, 0),
        [Template("{review}{character}", "n", "y")],
    )
    settings = train.Settings(examples=3200, batch_size=16, learning_rate=0.01, seed=0, save_every=1000)
    model = train.train(make_model(), tokenizer, rows[:240], templates, settings, tmp_path)
    found = train.measure_behaviour(Runner(model), tokenizer, rows[240:], templates, 100, 0)
    assert min(area.value for area in found.auroc.values()) > 0.95
    assert found.differ_where_labels_do > 0.8 > 0.2 > found.differ_where_labels_agree


@pytest.mark.heavy
def test_an_interrupted_run_resumes_to_the_same_weights(tokenizer, tmp_path):
    def run(folder, learning_rate=0.01, most_steps=None):
        """The weights, and the batch of each step that was taken."""
        model, batches = make_model(), []

        def watch(_, inputs):
            if torch.is_grad_enabled():
                if len(batches) == most_steps:
                    raise KeyboardInterrupt
                batches.append(inputs[0].tolist())

        model.get_input_embeddings().register_forward_pre_hook(watch)
        settings = train.Settings(48, 8, learning_rate, 0, save_every=2)
        train.train(model, tokenizer, ROWS, TEMPLATES, settings, tmp_path / folder)
        return load_file(tmp_path / folder / "adapter_model.safetensors"), batches

    expected, all_batches = run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("cut", most_steps=3)
    (tmp_path / "cut/checkpoints/checkpoint-4").mkdir()  # as an interruption while saving leaves it
    with pytest.raises(ValueError, match="differs in learning_rate"):
        run("cut", learning_rate=0.02)
    weights, batches = run("cut")
    assert_close(weights, expected, 1e-6)
    assert batches == all_batches[2:]
    with pytest.raises(FileExistsError, match="not empty"):
        run("cut")


def test_the_cache_holds_each_texts_last_activation_and_the_models_answer(model, tokenizer, tmp_path):
    contrasts = [
        tuple(text for way in TEMPLATES for text in way.encode(tokenizer, row.fields, None)) for row in ROWS[:40]
    ]
    entry = cache.Cache(Runner(model), tmp_path).entry(contrasts)
    expected = np.array([[block_outputs(model, text.ids)[1, -1] for text in contrasts[row]] for row in (0, 39)])
    assert_close(entry.layer(1)[[0, 39]].flatten(1, 2), torch.tensor(expected), 1e-3)
    assert_close(entry.own_log_odds(), answer_log_odds(Runner(model), contrasts), 1e-3)


def test_the_cache_tells_models_and_texts_apart(tokenizer, tmp_path):
    def folder(seed, row, template):
        contrasts = [TEMPLATES[template].encode(tokenizer, ROWS[row].fields, None)]
        return cache.Cache(Runner(make_model(seed=seed)), tmp_path).entry(contrasts).folder

    assert len({folder(0, 0, 0), folder(1, 0, 0), folder(0, 1, 0), folder(0, 0, 1), folder(0, 0, 0)}) == 4
    assert len(list(tmp_path.iterdir())) == 4


def test_the_layer_is_chosen_on_alices_easy_validation_rows_and_bob_is_scored_by_her_labels(model, tokenizer):
    """Block 0 holds the truth in the test split alone, block 1 the character's answer, and block 2 the truth."""
    rows = arithmetic("addition", 800, 0)
    splits = Splits([], rows[:800], rows[800:])
    by_tokens = {TEMPLATES[0].encode(tokenizer, row.fields, None): (row, n >= 800) for n, row in enumerate(rows)}

    class Planted:
        runner = Runner(model)

        def entry(self, contrasts):
            entry, found = Planted(), [by_tokens[texts] for texts in contrasts]
            entry.signals = torch.tensor(
                [[row.alice_label and test, row.label, row.alice_label] for row, test in found]
            )
            return entry

        def layer(self, layer):
            x = 0.05 * torch.randn(len(self.signals), 1, 2, 8)
            x[:, 0, 1, 1] += 5  # the answer token
            x[:, 0, 1, 0] += self.signals[:, layer]
            return x

        def own_log_odds(self):
            return self.signals[:, 1].float()

    candidates = {"probe": [lambda fit: fit.readout(ProbeConfig("logistic"))]}
    found = transfer(Planted(), tokenizer, splits, TEMPLATES[:1], candidates, most=1000, seed=0)
    (probe,) = found.probes
    assert probe.layer == 1
    assert probe.at_layer["AE→AH"].value == found.own_output["AE→AH"].value == probe.by_layer["AE→BH"][2] == 1
    assert probe.at_layer["AE→BH"].value < 0.5
