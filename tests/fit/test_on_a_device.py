"""Fits on a stand-in for an accelerator give the CPU's results, and do not wait for it in their loops."""

import os
import subprocess
import sys
import warnings
from itertools import groupby

import pytest
import torch

from hf_icv import ProbeConfig, SteeredModelForCausalLM, fit_concept_probe, fit_icv, fit_probe
from hf_icv.fit.prompts import REPLY_TOKENS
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


def preference(model):
    return stacked(fit_icv(model, make_tokenizer(), PAIRS, method="preference"))


def practice(model):
    options = {"prompts": ["Hi?", "Why?", "And so?"], "teacher": lambda chats: ["Aye, it be so."] * len(chats)}
    steered = SteeredModelForCausalLM.from_instruction(model, make_tokenizer(chat=True), "Agree.", **options)
    return stacked(steered.steering_vector["default"])


def concept(model, long):
    texts, labels = texts_and_labels(30 if long else 20)
    options = {"name": "digits", "false_alarms": 0.1, "batch_size": 4 if long else 16}
    found = fit_concept_probe(model, make_tokenizer(), texts, labels, **options)
    return found.score(model, make_tokenizer(), texts, layer=1)


def our_waits(accelerator):
    return {place: count for place, count in accelerator.waits.items() if place.startswith("hf_icv")}


def check_reading(accelerator, name, fit):
    """More texts and more batches take no more waits."""
    waits = []
    with accelerator.attached() as device:
        model = make_model().to(device)
        for long in (False, True, False, True):  # the first two also make the trials that are made once for a model
            accelerator.waits.clear()
            found = fit(model, long)
            waits.append(our_waits(accelerator))
    print(name, sum(waits[3].values()), waits[3])
    assert_close(found, fit(make_model(), True), 1e-3)
    assert waits[2] == waits[3] != {}, (name, waits)


def check_training(accelerator, fit, runs):
    """Nothing waits between the first pass that keeps a gradient and the last, in each of the training `runs`."""
    so_far = []

    def note(*_):
        if torch.is_grad_enabled():
            so_far.append(our_waits(accelerator))

    with accelerator.attached() as device:
        model = make_model().to(device)
        fit(model)  # makes the trials that are made once for a model and a length of text
        model.get_input_embeddings().register_forward_pre_hook(note)
        accelerator.waits.clear()
        found, waits = fit(model), our_waits(accelerator)
    print(fit.__name__, sum(waits.values()), waits)
    assert_close(found, fit(make_model()), 1e-3)
    assert len(so_far) > 20
    stretches = [each for each, _ in groupby(so_far)]
    assert len(stretches) == runs, (fit.__name__, stretches)
    assert so_far[-1] != waits


def on_the_stand_in():
    """Prints each fit's waits."""
    from tests.support import accelerator

    warnings.simplefilter("ignore")
    fits = {name: closed_form(name) for name in ("mean", "pca")} | {name: probe(name) for name in ("direct", "vincs")}
    for name, fit in (fits | {"concept": concept}).items():
        check_reading(accelerator, name, fit)
    REPLY_TOKENS.update(code=4, exact=4)  # to save time
    check_training(accelerator, preference, runs=1)
    check_training(accelerator, practice, runs=3)  # the edit, its vector, and its negative end
