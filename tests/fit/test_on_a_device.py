"""Fits on a stand-in for an accelerator give the CPU's results, and do not wait for it in their loops."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

from hf_icv import ProbeConfig, SteeredModelForCausalLM, fit_concept_probe, fit_icv, fit_probe
from hf_icv.fit.methods import preference
from hf_icv.fit.methods.practice import method as practice
from tests.support.concepts import texts_and_labels
from tests.support.hub import ROOT
from tests.support.tiny import LABELS, PAIRS, STATEMENTS, assert_close, make_model, make_tokenizer


@pytest.mark.slow
def test_fits_stay_on_the_device(tmp_path):
    code = "from tests.fit import test_on_a_device as t; t.on_the_stand_in()"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    print(done.stdout)


def stacked(vector):
    return torch.stack(list(vector.directions.values()))


def closed_form(method):
    return lambda model, long: stacked(
        fit_icv(model, make_tokenizer(), PAIRS, method=method, batch_size=1 if long else 8)
    )


def probe(method):
    def scores(model, long):
        tokenizer, config = make_tokenizer(chat=True), ProbeConfig(method=method)
        found = fit_probe(model, tokenizer, STATEMENTS, LABELS, config=config, batch_size=16 if long else 64)
        return found.assess(model, tokenizer, STATEMENTS[:5], layer=1).probability

    return scores


def refined(model, long):
    preference._STEPS = 4 if long else 2
    return stacked(fit_icv(model, make_tokenizer(), PAIRS, method="preference"))


def practised(model, long, imitation=practice.Imitation):
    practice.Imitation = lambda *given: imitation(*given, steps=4 if long else 2)
    options = {"prompts": ["Hi?", "Why?", "And so?"], "teacher": lambda chats: ["Aye, it be so."] * len(chats)}
    steered = SteeredModelForCausalLM.from_instruction(model, make_tokenizer(chat=True), "Agree.", **options)
    return stacked(steered.steering_vector["default"])


def concept(model, long):
    texts, labels = texts_and_labels(30 if long else 20)
    options = {"name": "digits", "false_alarms": 0.1, "batch_size": 4 if long else 16}
    found = fit_concept_probe(model, make_tokenizer(), texts, labels, **options)
    return found.score(model, make_tokenizer(), texts, layer=1)


def on_the_stand_in():
    """Prints each fit's waits."""
    from tests.support import accelerator

    warnings.simplefilter("ignore")
    fits = {name: closed_form(name) for name in ("mean", "pca")} | {name: probe(name) for name in ("direct", "vincs")}
    for name, fit in (fits | {"preference": refined, "practice": practised, "concept": concept}).items():
        ours = []
        with accelerator.attached() as device:
            model = make_model().to(device)
            for long in (True, False, True):  # the first also makes the trials that are made once for a model
                accelerator.waits.clear()
                found = fit(model, long)
                ours.append({place: count for place, count in accelerator.waits.items() if place.startswith("hf_icv")})
        print(name, sum(ours[2].values()), ours[2])
        assert_close(found, fit(make_model(), True), 1e-3)
        assert ours[1] == ours[2] != {}, (name, ours)  # more texts, batches or steps, and no more waits
