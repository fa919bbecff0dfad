"""A probe knows what it has not seen, and copies are no evidence."""

import dataclasses
import json
import random
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_icv import Probe, ProbeConfig, fit_concept_probe, fit_probe
from tests.support.concepts import texts_and_labels
from tests.support.copies import VARIANTS, noise
from tests.support.tiny import make_model

pytestmark = pytest.mark.filterwarnings("ignore::hf_icv.FitWarning")

PAIRS = random.Random(0).sample([(a, b) for a in range(10, 100) for b in range(10, 100) if a != b], 300)
OWN, OWN_LABELS = [f"{a} > {b}." for a, b in PAIRS], [int(a > b) for a, b in PAIRS]
OTHER = ["Paris is in France.", "THE SUN IS COLD!", "Cats are not fish, they say.", "Zebra"]


@pytest.mark.parametrize("method", ["direct", "vincs", "logistic"])
@pytest.mark.heavy
def test_other_kinds_are_flagged_and_its_own_kind_is_not(model, tokenizer, method, tmp_path):
    config = ProbeConfig(method, templates="So {statement}", layers=[2])
    fit_probe(model, tokenizer, OWN[:200], OWN_LABELS[:200], config=config).save_pretrained(tmp_path)
    probe = Probe.from_pretrained(tmp_path)
    found = probe.assess(model, tokenizer, OWN[200:] + OTHER)
    assert found.unfamiliar.dtype == torch.bool
    assert found.unfamiliar[:100].sum() <= 10
    assert found.unfamiliar[100:].all()
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert torch.equal(probe.score(model, tokenizer, OWN[200:] + OTHER), found.probability)
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.unfamiliar = None


@pytest.mark.parametrize("method", ["direct", "logistic"])
def test_unfamiliar_statements_are_never_sure_and_keep_their_order(model, tokenizer, method):
    probe = fit_probe(model, tokenizer, *texts_and_labels(80), config=ProbeConfig(method, layers=[1]))
    assert probe.score(model, tokenizer, texts_and_labels(20, seed=1)[0]).max() > 0.8
    strange = [f"{text} {'7' * count}" for text in OTHER for count in range(1, 9)]
    found = probe.assess(model, tokenizer, strange)
    scores, raw = found.probability, probe.projections(model, tokenizer, strange)
    raw = raw if method == "direct" else raw.diff().mean(dim=(1, 2))
    assert found.unfamiliar.sum() > 20
    assert (scores[found.unfamiliar] - 0.5).abs().max() < 0.3
    assert scores[found.unfamiliar].argsort().tolist() == raw[found.unfamiliar].argsort().tolist()


@pytest.mark.parametrize("method", ["vincs", "logistic"])
@pytest.mark.heavy
def test_the_held_out_examples_have_no_say_in_the_block(tokenizer, method):
    """On noise, a block that they had chosen would be their best one nearly every time."""
    model, best = make_model(num_hidden_layers=8), 0
    for seed in range(8):
        probe = fit_probe(model, tokenizer, *noise(seed, [str]), config=ProbeConfig(method, templates="{statement}"))
        areas = {layer: figures.auroc for layer, figures in probe.validation.layers.items()}
        best += areas[probe.layer] == max(areas.values())
    assert best <= 4


def test_the_flags_are_the_same_at_any_layer_and_for_no_statements(model, tokenizer):
    probe = fit_probe(model, tokenizer, OWN[:60], OWN_LABELS[:60])
    flags = [probe.assess(model, tokenizer, OWN[60:70] + OTHER, layer=layer).unfamiliar.tolist() for layer in range(3)]
    assert flags[0] == flags[1] == flags[2]
    assert probe.assess(model, tokenizer, []).unfamiliar.shape == (0,)


@pytest.mark.parametrize("damage", ["axes", "spread", "limit"])
def test_a_damaged_familiarity_is_refused(model, tokenizer, tmp_path, damage):
    fit_probe(model, tokenizer, OWN[:30], OWN_LABELS[:30]).save_pretrained(tmp_path)
    tensors, config = load_file(tmp_path / "probe.safetensors"), json.loads((tmp_path / "config.json").read_text())
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    if damage == "axes":
        del tensors["familiarity.axes"]
    elif damage == "spread":
        tensors["familiarity.spread"][0] = 0
    else:
        del config["familiarity_limit"]
    save_file(tensors, tmp_path / "probe.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="do not have the layers and width"):
        Probe.from_pretrained(tmp_path)


@pytest.mark.parametrize("variants", [[str] * 5, VARIANTS], ids=["repeats", "near copies"])
@pytest.mark.parametrize("kind", ["direct", "logistic", "concept"])
@pytest.mark.heavy
def test_copies_do_not_make_noise_beat_chance(model, tokenizer, kind, variants):
    def fit(texts, labels):
        if kind == "concept":
            return fit_concept_probe(model, tokenizer, texts, labels, name="noise")
        return fit_probe(model, tokenizer, texts, labels, config=ProbeConfig(kind, templates="{statement}"))

    found = [fit(*noise(seed, variants)).validation for seed in range(8)]
    assert sum(validation.beats_chance for validation in found) <= 1
    assert {validation.examples for validation in found} == {10}


def test_clusters_of_another_length_than_the_fitted_examples_are_unfamiliar(model, tokenizer):
    probe = fit_probe(model, tokenizer, OWN[:40], OWN_LABELS[:40], config=ProbeConfig("vincs", layers=[1]))
    found = probe.assess(model, tokenizer, [[("1 > 2.", "1 < 2.")]])
    assert found.unfamiliar.tolist() == [True]
    assert 0.25 < found.probability.item() < 0.75
