"""A call that names its method gives what it gave in the release. The fixtures are never regenerated."""

import pytest
import torch

from hf_icv import LinearDecay, SteeredModelForCausalLM, evaluate, fit_icv
from tests.release.stored import (
    EXACT,
    assert_close,
    assert_has_fields,
    load_base,
    load_tokenizer,
    read_json,
    read_tensors,
)

TEXTS = [
    ("It was dreadful.", "It was delightful."),
    ("Bad.", "Good!"),
    ("The soup was cold.", "The soup was hot."),
    ("I hate it", "I love it a lot"),
    ("No", "Yes"),
]
REPLIES = [
    ("How was it?", "fine.", "FINE!"),
    ("And the soup?", "it was hot.", "IT WAS HOT!"),
    ("Coming?", "not now.", "NOT NOW!"),
]
UNPAIRED = {"sources": [source for source, _ in TEXTS], "targets": [target for _, target in TEXTS[:3]]}
PROMPTS = ["The soup was", "Hi", "I think", "Once upon a"]
METHODS = ("mean", "pca", "preference")

FITS = {
    **{f"{method}, texts": {"method": method, "pairs": TEXTS} for method in METHODS},
    **{f"{method}, replies": {"method": method, "pairs": REPLIES} for method in METHODS},
    "mean, unpaired": {"method": "mean", **UNPAIRED},
    "mean, lead-in": {"method": "mean", "pairs": TEXTS, "lead_in": "Listen:", "layers": [0, -1], "batch_size": 2},
}

# The defaults of `from_demonstrations` may change, so these name every setting.
SETTINGS = {
    "prompts": PROMPTS,
    "read": "mean",
    "rule": "add",
    "layers": [1, 2],
    "tokens": "all",
    "decay": None,
    "target_kl": 0.2,
    "batch_size": None,
    "blocks": None,
    "seed": 3,
    "distributed": False,
}
RECIPES = {
    "mean, texts": {"method": "mean", "pairs": TEXTS},
    "mean, unpaired": {"method": "mean", **UNPAIRED},
    "pca, texts": {"method": "pca", "pairs": TEXTS, "read": "last", "rule": "norm", "decay": LinearDecay(4)},
    "pca, replies": {"method": "pca", "pairs": REPLIES, "tokens": "generated"},
    "preference, texts": {"method": "preference", "pairs": TEXTS},
    "preference, replies": {"method": "preference", "pairs": REPLIES},
}

CALIBRATIONS = {
    "fluent dose": ("add", {}),
    "target_kl": ("norm-exponential", {"target_kl": 0.1}),
    "open prompts": ("mlp-generated", {"target_kl": 0.05, "chat": False}),
    "batch_size": ("add", {"batch_size": 3}),
    "pairs that leave the dose": ("add", {"pairs": TEXTS}),
    "pairs that raise the dose": ("add", {"pairs": [("Hi", "no", "8i8i8i8i")]}),
}


def has_a_capital(text):
    return any(map(str.isupper, text[:3]))


EVALUATIONS = {
    "add": {"seed": 9, "judge": has_a_capital, "pairs": TEXTS, "demonstrations": TEXTS[:2], "instruction": "Be glad."},
    "norm-exponential": {"seed": 2, "strengths": (-1, 1), "batch_size": 3},
}


def fit(name):
    return fit_icv(load_base(), load_tokenizer(), **FITS[name])


def follow_recipe(name):
    return SteeredModelForCausalLM.from_demonstrations(load_base(), load_tokenizer(), **SETTINGS | RECIPES[name])


def calibrate(name):
    folder, options = CALIBRATIONS[name]
    steered = SteeredModelForCausalLM.from_pretrained(folder)
    return steered.calibrate(load_tokenizer(), PROMPTS, **options), steered.steering_config["default"]


def measure(folder):
    steered = SteeredModelForCausalLM.from_pretrained(folder)
    return evaluate(steered, load_tokenizer(), PROMPTS, temperature=1, max_new_tokens=8, **EVALUATIONS[folder])


def assert_is_the_released_vector(vector, call, name):
    tensors, prefix = read_tensors("vectors.safetensors"), f"{call}/{name}/"
    released = {int(key.removeprefix(prefix)): row for key, row in tensors.items() if key.startswith(prefix)}
    assert vector.directions.keys() == released.keys()
    for layer, direction in vector.directions.items():
        if name.startswith("preference") and not EXACT:  # gradient steps amplify rounding
            assert torch.cosine_similarity(direction, released[layer], dim=0) > 0.9999
            assert_close(direction.norm(), released[layer].norm(), 2e-3)
        else:
            assert_close(direction, released[layer], 1e-4)


@pytest.mark.parametrize("name", FITS)
def test_fit_icv_gives_the_released_vector(name):
    assert_is_the_released_vector(fit(name), "fit_icv", name)


@pytest.mark.parametrize("name", RECIPES)
def test_from_demonstrations_gives_the_released_vector_and_scale(name):
    steered = follow_recipe(name)
    assert_is_the_released_vector(steered.steering_vector["default"], "from_demonstrations", name)
    assert_has_fields(steered.steering_config["default"], read_json("calls.json")["from_demonstrations"][name], 2e-3)


@pytest.mark.parametrize("name", CALIBRATIONS)
def test_calibrate_measures_the_released_curve_and_sets_its_dose(name):
    curve, config = calibrate(name)
    assert_has_fields(curve, read_json("calls.json")["calibrate"][name], 1e-3)
    assert (config.scale, config.kl) == (curve.scale, curve.kl)


@pytest.mark.parametrize("folder", EVALUATIONS)
def test_evaluate_samples_the_released_texts_and_gives_their_figures(folder):
    assert_has_fields(measure(folder), read_json("calls.json")["evaluate"][folder], 1e-3)
