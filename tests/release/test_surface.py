"""Every released name, parameter and flag is still there. `surface.json` is never regenerated.

It lists facts about each parameter and flag, all of which must still hold. Anything may be added that a caller can
leave out, and what was required may become optional. The defaults of `from_demonstrations`, of `ProbeConfig` and of
their flags may improve between releases, so it does not list those.
"""

import inspect
from functools import reduce
from typing import Unpack, get_args, get_origin

import pytest
import torch
import typer
from transformers import LogitsProcessor, PreTrainedConfig

import hf_icv
from hf_icv.cli.app import app, main
from tests.release.stored import FIXTURES, load_base, load_tokenizer, read_json

SURFACE = read_json("surface.json")
for setting in ("scale", "rule"):  # these defaults depend on the vector, as the changelog says
    del SURFACE["calls"]["SteeringConfig"][setting]["default"]


def make_instances():
    """One of each public class and of each type that they return, by its name in the release."""
    steered = hf_icv.SteeredModelForCausalLM.from_pretrained(load_base(), FIXTURES / "chat")
    config, probe = steered.steering_config["default"], hf_icv.Probe.from_pretrained(FIXTURES / "probe")
    result = config.evaluation.at(1)
    fitter = hf_icv.VincsFitter(4).update(torch.randn(8, 2, 2, 4, generator=torch.Generator().manual_seed(0)))
    return {
        "CosineDecay": hf_icv.CosineDecay(2),
        "ExponentialDecay": hf_icv.ExponentialDecay(0.5),
        "LambdaDecay": type("Constant", (hf_icv.LambdaDecay,), {"factor": lambda self, step: 1})(),
        "LinearDecay": hf_icv.LinearDecay(2),
        "StepDecay": hf_icv.StepDecay(2),
        "SteeredModelForCausalLM": steered,
        "SteeringConfig": config,
        "SteeringVector": steered.steering_vector["default"],
        "Recipe": config.recipe,
        "Signature": config.signature,
        "Report": config.evaluation,
        "Result": result,
        "Estimate": result.fluent,
        "Sample": result.samples[0],
        "DoseCurve": steered.calibrate(load_tokenizer(), ["Hi"], target_kl=0.1),
        "Probe": probe,
        "ProbeConfig": probe.config,
        "Template": probe.config.templates[0],
        "Validation": probe.validation,
        "Figures": probe.validation.layers[probe.layer],
        "VincsFitter": fitter,
        "Weights": fitter.weights,
        "Eraser": fitter.eraser,
    }


@pytest.fixture(scope="module")
def instances():
    return make_instances()


def parameters_of(function):
    """Facts about each parameter, and about each keyword that goes through a typed `**options`."""
    found = {}
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind is parameter.VAR_POSITIONAL:
            found["*"] = {"position": position, "optional": True}
        elif get_origin(parameter.annotation) is Unpack:
            (options,) = get_args(parameter.annotation)
            for keyword in options.__annotations__:
                found[keyword] = {"keyword": True, "optional": keyword in options.__optional_keys__}
        elif parameter.kind is parameter.VAR_KEYWORD:
            found["**"] = {"optional": True}
        else:
            found[name] = {
                "position": None if parameter.kind is parameter.KEYWORD_ONLY else position,
                "keyword": parameter.kind is not parameter.POSITIONAL_ONLY,
                "optional": parameter.default is not parameter.empty,
                "default": repr(parameter.default),
            }
    return found


def flags_of(command):
    """Facts about each argument, and about each spelling of each flag."""
    found, position = {}, 0
    for parameter in command.params:
        facts = {
            "values": 0 if getattr(parameter, "is_flag", False) else parameter.nargs,
            "repeats": parameter.multiple,
            "optional": not parameter.required,
            "default": repr(parameter.default),
            "choices": list(parameter.type_descriptor.choices or ()),
        }
        if parameter.param_type_name == "argument":
            found[f"argument {position}"] = facts
            position += 1
        else:
            found |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], facts)
    return found


def breaks(released, current):
    """Each way in which a call that the release took could now fail, or mean something else."""
    for name, facts in released.items():
        if name not in current:
            yield f"{name} is gone"
            continue
        for fact, old in facts.items():
            new = current[name].get(fact)
            if not (set(old) <= set(new) if fact == "choices" else old == new):
                yield f"{name}: {fact} is {new}, and was {old}"
    yield from (f"{name} is new and required" for name in current.keys() - released if not current[name]["optional"])


def test_every_name_is_exported():
    assert set(SURFACE["names"]) <= set(hf_icv.__all__) & set(dir(hf_icv))


@pytest.mark.parametrize("name", SURFACE["calls"])
def test_a_function_or_class_takes_its_released_arguments(name):
    assert list(breaks(SURFACE["calls"][name], parameters_of(getattr(hf_icv, name)))) == []


@pytest.mark.parametrize("name", SURFACE["types"])
def test_an_object_has_its_released_attributes(name, instances):
    attributes = {attribute: getattr(instances[name], attribute) for attribute in SURFACE["types"][name]["attributes"]}
    # The steered model would pass a name that it has lost on to its base, which has methods of the same names.
    assert [attribute for attribute, value in attributes.items() if inspect.ismethod(value)] == []


@pytest.mark.parametrize("name", SURFACE["types"])
def test_an_object_has_its_released_methods(name, instances):
    released, instance = SURFACE["types"][name], instances[name]
    assert [operator for operator in released["operators"] if operator not in dir(instance)] == []
    for owner, methods in ((instance, released["methods"]), (type(instance), released["class methods"])):
        for method, parameters in methods.items():
            assert method in dir(owner)
            assert list(breaks(parameters, parameters_of(getattr(owner, method)))) == [], method


def test_the_classes_keep_their_public_bases():
    for decay in (hf_icv.CosineDecay, hf_icv.ExponentialDecay, hf_icv.LinearDecay, hf_icv.StepDecay):
        assert issubclass(decay, hf_icv.LambdaDecay)
    assert issubclass(hf_icv.LambdaDecay, LogitsProcessor)
    assert issubclass(hf_icv.SteeringConfig, PreTrainedConfig)
    assert issubclass(hf_icv.SteeredModelForCausalLM, torch.nn.Module)


def test_a_fitters_weights_unpack_in_the_released_order():
    assert hf_icv.VincsFitter(4, variance=1, invariance=2, covariance=3, supervision=4).weights[:4] == (1, 2, 3, 4)


def test_the_state_dict_has_the_released_keys():
    steered = hf_icv.SteeredModelForCausalLM.from_pretrained("several")
    steered.load_adapter("several", "brief", subfolder="brief")
    assert sorted(steered.state_dict()) == SURFACE["state_dict"]  # one more would fail a strict `load_state_dict`


@pytest.fixture(scope="module")
def program():
    return typer.main.get_command(app)


@pytest.mark.parametrize("name", SURFACE["commands"])
def test_a_command_takes_its_released_arguments_and_flags(name, program):
    command = reduce(lambda group, word: group.commands[word], name.split()[1:], program)
    assert list(breaks(SURFACE["commands"][name], flags_of(command))) == []


def test_main_runs_the_command_line_that_it_is_given(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["probe", "--help"])
    assert stop.value.code == 0
    assert "score" in capsys.readouterr().out
