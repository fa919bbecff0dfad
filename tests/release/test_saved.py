"""What the release saved still loads, and does what it did. The fixtures are never regenerated."""

from dataclasses import dataclass, field

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_icv import CosineDecay, ExponentialDecay, LinearDecay, Probe, SteeredModelForCausalLM, StepDecay
from tests.release import arithmetic
from tests.release.stored import assert_close, assert_has_fields, load_base, load_tokenizer, read_json, read_tensors

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning", "error::DeprecationWarning")

# Each saved folder, with its decay. "add" was saved from layers=None, and "add-subset-step" from layers=[-3, -1].
ADAPTERS = {
    "add": None,
    "add-subset-step": StepDecay(2, floor=0.3),
    "norm-exponential": ExponentialDecay(0.7, floor=0.3),
    "norm-generated-cosine": CosineDecay(3, floor=0.1),
    "mlp-linear": LinearDecay(3, floor=0.2),
    "mlp-generated": None,
    "chat": None,
    "several": None,
    "several/brief": LinearDecay(4),
}
EVALUATED = ["add", "add-subset-step", "norm-exponential", "chat"]
KEPT = ("strength", "scale", "rule", "layers", "tokens", "kl", "recipe", "evaluation", "signature")

PROMPTS = ["The soup was", "Hi", "I think"]
WIDTH = len(PROMPTS[0])
STRENGTHS = [1.7, 0.0, -0.6]
STATEMENTS = ["7 > 2.", "1 > 8.", "The soup is hot."]
STORED_LOGITS = (..., slice(None, None, 8))  # every eighth word of the vocabulary


@dataclass
class Run:
    """One call on a padded batch, with the adapters in `folders` active."""

    method: str
    folders: dict
    options: dict = field(default_factory=dict)

    def with_the_library(self, dtype=torch.float32):
        (name, folder), *others = self.folders.items()
        steered = SteeredModelForCausalLM.from_pretrained(load_base(dtype), folder, name)
        for name, folder in others:
            steered.load_adapter(folder, name)
        steered.set_adapter(list(self.folders))
        return self.logits(steered, **self.options)

    def with_plain_hooks(self, dtype=torch.float32):
        prompt = {"prompt_length": WIDTH} if self.method == "generate" else {}
        return self.logits(arithmetic.hook(load_base(dtype), self.folders, **self.options, **prompt))

    @torch.no_grad()
    def logits(self, model, **options):
        batch = load_tokenizer()(PROMPTS, return_tensors="pt", padding=True)
        if self.method == "forward":
            return model(**batch, **options).logits[batch.attention_mask.bool()]
        output = model.generate(
            **batch, **options, max_new_tokens=5, do_sample=False, return_dict_in_generate=True, output_logits=True
        )
        return torch.stack(output.logits, dim=1)


def runs():
    for folder in ADAPTERS:
        alone = {"default": folder}
        if "generated" not in folder:
            yield f"{folder}, forward", Run("forward", alone)
        yield f"{folder}, prompt_length", Run("forward", alone, {"prompt_length": 8})
        yield f"{folder}, generate", Run("generate", alone)
    # Activated against the order of their names, which is the order in which they are summed.
    for rule, folders in {
        "add": {"second": "add", "first": "add-subset-step"},
        "norm": {"second": "several", "first": "several/brief"},
        "mlp": {"second": "mlp-linear", "first": "mlp-generated"},
    }.items():
        by_row = {"steering_strength": STRENGTHS}
        by_name = {"adapter_names": ["first", "__base__", "second"], "steering_strength": 0.9}
        yield f"{rule}, per-row strengths", Run("generate", {"default": folders["second"]}, by_row)
        yield f"{rule}, adapter_names", Run("generate", folders, by_name)
        yield f"{rule}, two active", Run("generate", folders)
        yield f"{rule}, two active, per row", Run("forward", folders, by_row | {"prompt_length": [8, 11, 9]})


RUNS = dict(runs())


def assert_is_as_saved(config, folder):
    saved = read_json(f"{folder}/config.json")
    saved = {name: saved[name] for name in KEPT} | {"decay": ADAPTERS[folder]}
    samples = saved["signature"]["weight_samples"]
    saved["signature"] = {name: value for name, value in saved["signature"].items() if name != "weight_samples"}
    assert_has_fields(config, saved, path="config")
    assert {name: list(config.signature.weight_samples[name]) for name in samples} == samples


@pytest.mark.parametrize("folder", ADAPTERS)
def test_an_adapter_loads_with_its_settings_recipe_and_evaluation(folder):
    steered = AutoModelForCausalLM.from_pretrained(folder)
    assert isinstance(steered, SteeredModelForCausalLM)
    assert_is_as_saved(steered.steering_config["default"], folder)


@pytest.mark.parametrize("name", RUNS)
def test_adapters_give_the_released_logits_bit_for_bit(name):
    logits = RUNS[name].with_the_library()
    assert_close(logits[STORED_LOGITS], read_tensors("logits.safetensors")[name])
    assert torch.equal(logits, RUNS[name].with_plain_hooks())


@pytest.mark.parametrize("name", [name for name in RUNS if "two active" in name])
def test_adapters_round_to_bfloat16_as_they_did(name):
    assert torch.equal(RUNS[name].with_the_library(torch.bfloat16), RUNS[name].with_plain_hooks(torch.bfloat16))


@pytest.mark.parametrize("folder", ADAPTERS)
def test_saving_an_adapter_again_loses_nothing(folder, tmp_path):
    steered = SteeredModelForCausalLM.from_pretrained(folder)
    steered.save_pretrained(tmp_path)
    again = SteeredModelForCausalLM.from_pretrained(tmp_path)
    assert_is_as_saved(again.steering_config["default"], folder)
    assert again.steering_vector["default"] == steered.steering_vector["default"]


@pytest.mark.parametrize("folder", EVALUATED)
def test_a_loaded_evaluation_can_be_attached_again(folder):
    steered = SteeredModelForCausalLM.from_pretrained(folder)
    steered.attach_evaluation(steered.steering_config["default"].evaluation, samples=True)
    assert_is_as_saved(steered.steering_config["default"], folder)


@pytest.mark.parametrize(("folder", "layers"), [("add", None), ("add-subset-step", [-3, -1])])
def test_an_evaluation_holds_however_the_same_layers_are_written(folder, layers):
    steered = SteeredModelForCausalLM.from_pretrained(folder, layers=layers)
    report = steered.steering_config["default"].evaluation
    steered.attach_evaluation(report, samples=True)
    assert steered.steering_config["default"].evaluation == report


def test_loading_takes_hub_options_settings_and_options_for_the_base(tmp_path):
    hub = {"revision": None, "token": False, "cache_dir": tmp_path, "local_files_only": True, "force_download": False}
    settings = {"strength": 2.0, "scale": 0.5, "rule": "add", "layers": [1], "tokens": "generated", "decay": None}
    steered = SteeredModelForCausalLM.from_pretrained(
        "several", subfolder="brief", dtype=torch.bfloat16, **hub, **settings
    )
    assert_has_fields(steered.steering_config["default"], settings)
    assert steered.steering_vector == SteeredModelForCausalLM.from_pretrained("several/brief").steering_vector
    assert steered.dtype == torch.bfloat16


def readings(probe):
    inputs = load_base(), load_tokenizer(), STATEMENTS
    return {f"scores at {layer}": probe.score(*inputs, layer=layer) for layer in probe.validation.layers} | {
        "scores": probe.score(*inputs),
        "projections": probe.projections(*inputs),
        "direction": probe.as_steering_vector().directions[probe.layer],
    }


@pytest.fixture(params=["as released", "saved again"])
def probe(request, tmp_path):
    if request.param == "as released":
        return Probe.from_pretrained("probe")
    Probe.from_pretrained("probe").save_pretrained(tmp_path)
    return Probe.from_pretrained(tmp_path)


def test_a_probe_gives_the_released_scores(probe):
    assert_close(readings(probe), read_tensors("scores.safetensors"))


def test_a_probe_keeps_its_layer_and_validation(probe):
    saved = read_json("probe/config.json")
    assert_has_fields(probe, {name: saved[name] for name in ("layer", "validation")}, path="probe")


def test_a_probe_loads_as_an_adapter():
    steered = SteeredModelForCausalLM.from_pretrained("add")
    steered.load_adapter("probe", "truth")
    assert steered.steering_config["truth"].rule == "add"
    assert steered.steering_vector["truth"] == Probe.from_pretrained("probe").as_steering_vector()
