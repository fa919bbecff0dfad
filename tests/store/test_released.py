"""Whatever a release or a format version saved still loads whole, and gives the logits and scores that it gave.

Nothing in `tests/fixtures` is ever regenerated: when one of these tests fails, a user's saved adapter or probe has
broken. The numbers have a tolerance, since CPUs round differently.
"""

import json
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_icv import AnswerProbe, ConceptProbe, CosineDecay, Probe, SteeredModelForCausalLM
from tests.support.tiny import CHAT_TEMPLATE, generate

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning", "error::DeprecationWarning")

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASE = FIXTURES / "release-1"
SAVED = sorted(
    path.parent.relative_to(FIXTURES).as_posix() for path in FIXTURES.rglob("config.json") if path.parent.name != "base"
)
LOADERS = {"steering": AutoModelForCausalLM, "probe": Probe, "concept": ConceptProbe, "answer": AnswerProbe}
PROMPTS = ["The soup was", "Hi", "I think"]
STATEMENTS = ["7 > 2.", "1 > 8.", "The soup is hot."]

assert_close = partial(torch.testing.assert_close, atol=2e-5, rtol=2e-5)


@pytest.fixture(autouse=True)
def beside_the_base(monkeypatch):
    """What was saved names its base by the relative path `base`. Only format-1 has a base of its own."""
    monkeypatch.chdir(RELEASE)


@cache
def base(folder=RELEASE):
    """A random Llama, and a tokenizer with one token a character."""
    return AutoModelForCausalLM.from_pretrained(folder / "base"), AutoTokenizer.from_pretrained(folder / "base")


def read_json(*parts):
    return json.loads(FIXTURES.joinpath(*parts).read_text(encoding="utf-8"))


def lost(old, new, path=""):
    """The fields of `old`, at any depth, that `new` lacks or has changed. It may have more."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [found for key in old for found in lost(old[key], new.get(key), f"{path}{key}.")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return lost(dict(enumerate(old)), dict(enumerate(new)), path)
    return [] if old == new else [path.rstrip(".")]


def heavy_if_evaluated(name):
    """Saving an evaluation draws its plot."""
    return pytest.param(name, marks=[pytest.mark.heavy] if read_json(name, "config.json").get("evaluation") else [])


@pytest.mark.parametrize("name", [heavy_if_evaluated(name) for name in SAVED])
def test_loading_and_saving_again_keeps_every_field_and_tensor(name, tmp_path, monkeypatch):
    if name.startswith("format-1"):
        monkeypatch.chdir(FIXTURES / "format-1")
    old = read_json(name, "config.json")
    LOADERS[old["kind"]].from_pretrained(FIXTURES / name).save_pretrained(tmp_path)
    new = read_json(tmp_path, "config.json")
    assert set(lost(old, new)) <= {"format_version", "base_model_name_or_path"}
    assert_close(load_file(tmp_path / new["weights"]), load_file(FIXTURES / name / old["weights"]), atol=0, rtol=0)

    # Before version 3, a contrast probe chose its block on the examples that it was measured on.
    leans_high = old.get("method") == "vincs" and old["format_version"] < 3
    assert ("figures lean high" in (tmp_path / "README.md").read_text()) == leans_high


def released_calls():
    """The name of each entry in logits.safetensors, with its method, its adapters' folders and its options."""
    for folder in (name.removeprefix("release-1/") for name in SAVED if name.startswith("release-1/")):
        if folder == "probe":
            continue
        if "generated" not in folder:
            yield f"{folder}, forward", ("forward", {"default": folder}, {})
        yield f"{folder}, prompt_length", ("forward", {"default": folder}, {"prompt_length": 8})
        yield f"{folder}, generate", ("generate", {"default": folder}, {})
    by_row = {"steering_strength": [1.7, 0.0, -0.6]}
    by_name = {"adapter_names": ["first", "__base__", "second"], "steering_strength": 0.9}
    for rule, both in {
        "add": {"second": "add", "first": "add-subset-step"},
        "norm": {"second": "several", "first": "several/brief"},
        "mlp": {"second": "mlp-linear", "first": "mlp-generated"},
    }.items():
        yield f"{rule}, per-row strengths", ("generate", {"default": both["second"]}, by_row)
        yield f"{rule}, adapter_names", ("generate", both, by_name)
        yield f"{rule}, two active", ("generate", both, {})
        yield f"{rule}, two active, per row", ("forward", both, by_row | {"prompt_length": [8, 11, 9]})


CALLS = dict(released_calls())


@pytest.mark.parametrize("call", load_file(RELEASE / "logits.safetensors"))
def test_released_adapters_give_their_logits(call):
    (model, tokenizer), (method, folders, options) = base(), CALLS[call]
    (name, folder), *others = folders.items()
    steered = SteeredModelForCausalLM.from_pretrained(model, folder, name)
    for name, folder in others:
        steered.load_adapter(folder, name)
    steered.set_adapter(list(folders))

    batch = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    if method == "forward":
        logits = steered(**batch, **options).logits[batch.attention_mask.bool()]
    else:
        logits = generate(steered, batch, 5, **options)[1]
    assert_close(logits[..., ::8], load_file("logits.safetensors")[call])  # every eighth word was stored


@pytest.mark.parametrize(
    ("folder", "overrides"),
    [
        *[(folder, {}) for folder in ("add", "add-subset-step", "norm-exponential", "chat")],
        ("add", {"layers": None}),
        ("add-subset-step", {"layers": [-3, -1]}),
    ],
)
def test_a_released_evaluation_still_belongs_to_its_adapter_however_the_layers_are_written(folder, overrides):
    steered = SteeredModelForCausalLM.from_pretrained(base()[0], folder, **overrides)
    report = steered.steering_config["default"].evaluation
    steered.attach_evaluation(report, samples=True)
    assert steered.steering_config["default"].evaluation == report


def test_a_released_adapter_loads_with_hub_options_settings_and_options_for_the_base(tmp_path):
    hub = {"revision": None, "token": False, "cache_dir": tmp_path, "local_files_only": True, "force_download": False}
    settings = {"strength": 2.0, "scale": 0.5, "rule": "add", "layers": [1], "tokens": "generated", "decay": None}
    steered = SteeredModelForCausalLM.from_pretrained(
        "several", subfolder="brief", dtype=torch.bfloat16, **hub, **settings
    )
    assert {name: getattr(steered.steering_config["default"], name) for name in settings} == settings
    assert steered.steering_vector == SteeredModelForCausalLM.from_pretrained("several/brief").steering_vector
    assert steered.dtype == torch.bfloat16


@pytest.fixture(params=["as it was saved", "saved again"])
def load(request, tmp_path):
    """`from_pretrained`, directly or by way of a copy in the current format."""

    def from_pretrained(loader, folder):
        if request.param == "saved again":
            loader.from_pretrained(folder).save_pretrained(folder := tmp_path)
        return loader.from_pretrained(folder)

    return from_pretrained


def test_the_released_probe_gives_its_scores(load):
    probe, inputs = load(Probe, "probe"), (*base(), STATEMENTS)
    found = {f"scores at {layer}": probe.score(*inputs, layer=layer) for layer in probe.validation.layers}
    found["scores"], found["projections"] = probe.score(*inputs), probe.projections(*inputs)
    found["direction"] = probe.as_steering_vector().directions[probe.layer]
    assert_close(found, load_file("scores.safetensors"))
    with pytest.raises(ValueError, match="saved without the means to tell"):
        probe.assess(*inputs)


def test_the_released_probe_loads_as_an_adapter():
    steered = SteeredModelForCausalLM.from_pretrained("add")
    steered.load_adapter("probe", "truth")
    assert steered.steering_config["truth"].rule == "add"
    assert steered.steering_vector["truth"] == Probe.from_pretrained("probe").as_steering_vector()


def test_an_adapter_of_format_1_gives_its_logits(monkeypatch):
    monkeypatch.chdir(FIXTURES / "format-1")
    steered, expected = AutoModelForCausalLM.from_pretrained("adapter"), read_json("format-1/expected.json")
    inputs = AutoTokenizer.from_pretrained("adapter")([expected["prompt"]], return_tensors="pt")
    assert_close(generate(steered, inputs, 4)[1][0, :, :8], torch.tensor(expected["logits"]))
    config = steered.steering_config["default"]
    assert (config.decay, config.recipe.method, config.evaluation.pairs) == (CosineDecay(3, 0.25), "pca", 5)


def test_a_probe_of_format_1_gives_its_scores():
    probe, expected = Probe.from_pretrained(FIXTURES / "format-1/probe"), read_json("format-1/expected.json")
    inputs = *base(FIXTURES / "format-1"), expected["statements"]
    for layer, scores in expected["scores"].items():
        assert_close(probe.score(*inputs, layer=int(layer)), torch.tensor(scores))
    assert probe.layer == expected["layer"]
    assert_close(probe.as_steering_vector().directions[probe.layer], torch.tensor(expected["vector"]))


def test_an_adapter_of_format_2_gives_its_logits_and_what_that_version_added():
    steered = AutoModelForCausalLM.from_pretrained(FIXTURES / "format-2/adapter")
    config, expected = steered.steering_config["default"], read_json("format-2/expected.json")
    assert_close(steered(torch.tensor([expected["ids"]])).logits[0, -1, :8], torch.tensor(expected["logits"]))
    assert (config.description, config.chat_template_kwargs) == ("Agrees.", {"enable_thinking": False})
    assert (config.recipe.teacher, config.recipe.constants["steps"]) == ("a function", 30)
    assert config.evaluation.at(1).keeps_answer.value == 0.5


@pytest.mark.parametrize("version", ["format-2", "format-3"])
@pytest.mark.parametrize("name", ["direct", "vincs", "concept"])
def test_a_probe_of_a_later_format_gives_its_scores(load, version, name):
    probe = load(ConceptProbe if name == "concept" else Probe, FIXTURES / version / name)
    expected = read_json(version, "probes.json")
    assert_close(probe.score(*base(), expected["texts"]), torch.tensor(expected[name]))
    if name == "concept":
        assert probe.threshold == read_json(version, name, "config.json").get("threshold", 0.5)


@pytest.mark.parametrize("name", ["pooled", "answer", "negations"])
def test_a_probe_for_a_chat_model_gives_its_scores(load, name):
    tokenizer, expected = AutoTokenizer.from_pretrained("base"), read_json("format-3/chats.json")
    tokenizer.chat_template = CHAT_TEMPLATE
    probe = load(LOADERS[read_json("format-3", name, "config.json")["kind"]], FIXTURES / "format-3" / name)
    assert_close(probe.score(base()[0], tokenizer, expected["chats"]), torch.tensor(expected[name]))


def test_a_live_gate_opens_where_it_did(load):
    steered, expected = load(AutoModelForCausalLM, FIXTURES / "format-3/live"), read_json("format-3/chats.json")
    assert_close(steered(torch.tensor([expected["ids"]])).logits[0, :, 0], torch.tensor(expected["live"]))


@pytest.mark.parametrize("version", ["format-2", "format-3"])
def test_a_gate_opens_where_it_did(load, version):
    steered, expected = load(AutoModelForCausalLM, FIXTURES / version / "gated"), read_json(version, "probes.json")
    batch = base()[1](expected["texts"], padding=True, return_tensors="pt")
    assert_close(steered(**batch).logits[:, -1, 0], torch.tensor(expected["gated"]))


@pytest.mark.parametrize("rule", ["low-rank", "add"])
def test_a_low_rank_edit_and_its_vector_give_their_logits(load, rule):
    steered, expected = load(AutoModelForCausalLM, FIXTURES / "format-3/low-rank"), read_json("format-3/low-rank.json")
    steered.steering_config["default"].rule = rule
    assert_close(steered(torch.tensor([expected["ids"]])).logits[0, -1, :8], torch.tensor(expected[rule]))
