"""docs/reference.md lists every public name, member, parameter, command and flag.

Each function, class and command has a `###` section. A signature is a code span there, with all its parameters. Shared
options and flags have sections of their own, which count wherever they are linked.
"""

import dataclasses
import inspect
import re
from functools import cached_property
from typing import Unpack, get_args, get_origin

import pytest
import typer

import hf_icv
from hf_icv.cli.app import app
from hf_icv.export.lora import LoraFidelity
from hf_icv.fitting.dose import DoseCurve
from hf_icv.fitting.fitted import Recipe
from hf_icv.linalg.leace import Eraser
from hf_icv.models.identity import Signature
from hf_icv.probes.probe import Assessment
from hf_icv.probes.readout import Figures
from hf_icv.probes.templates import Template
from hf_icv.probes.validation import Validation
from hf_icv.probes.vincs import Weights
from hf_icv.reports.report import Estimate, Report, Result, Sample
from tests.support.hub import ROOT

PAGE = (ROOT / "docs/reference.md").read_text()
RETURNED = (LoraFidelity, DoseCurve, Recipe, Signature, Report, Result, Estimate, Sample)
RETURNED_BY_PROBES = (Assessment, Validation, Figures, Template, Weights, Eraser)
EXPORTED = {name: getattr(hf_icv, name) for name in hf_icv.__all__}
PUBLIC = EXPORTED | {kind.__name__: kind for kind in (*RETURNED, *RETURNED_BY_PROBES)}

# Only the library and transformers call these.
PLUMBING = {
    "ConceptProbe.__init__",
    "ConceptProbe.as_gate",
    "ConceptProbe.read",
    "ConceptProbe.to_artifact",
    "Eraser.fit_",
    "Eraser.identity",
    "FitWarning.__init__",
    "Probe.__init__",
    "Probe.read",
    "Probe.to_artifact",
    "Record.parse",
    "SteeringConfig.base",
    "SteeringConfig.belong_to",
    "SteeringConfig.bound_to",
    "SteeringConfig.check_scale",
    "SteeringConfig.check_variables",
    "SteeringConfig.follow",
    "SteeringConfig.lacks_scale",
    "SteeringConfig.carried_onto",
    "SteeringConfig.digest",
    "SteeringConfig.from_dict",
    "SteeringConfig.from_stored",
    "SteeringConfig.layers_among",
    "SteeringConfig.take_overrides",
    "SteeringConfig.to_stored",
    "SteeringConfig.was_read_from",
}


def section(page, title):
    found = re.search(rf"^### {re.escape(title)}\n(.*?)(?=^#|\Z)", page, re.M | re.S | re.I)
    return found[1] if found else ""


def spans(text):
    return re.findall(r"`([^`]+)`", text)


def shared(page, text):
    """The code spans of the groups of options or flags that `text` links to."""
    anchors = re.findall(r"\(#(\w+-(?:options|flags))\)", text)
    return [span for anchor in anchors for span in spans(section(page, anchor.replace("-", " ")))]


def gaps_in_signature(page, text, name, function):
    written = next((span for span in spans(text) if span.startswith(f"{name}(")), None)
    if written is None:
        yield f"the signature {name}(...)"
        return
    words = re.findall(r"[(,]\s*\**(\w+)", written)
    for parameter in inspect.signature(function).parameters.values():
        if get_origin(parameter.annotation) is Unpack:
            keywords = get_args(parameter.annotation)[0].__annotations__
            yield from (f"the option {key} of {name}" for key in keywords if key not in shared(page, text))
        elif parameter.kind is not parameter.VAR_KEYWORD and parameter.name not in (*words, "self"):
            yield f"the parameter {parameter.name} of {name}"


def gaps_in_members(page, text, kind):
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    # An exported dataclass shows its fields in its signature.
    attributes = [] if kind in EXPORTED.values() else [*fields, *getattr(kind, "_fields", ())]
    attributes += getattr(kind, "model_fields", ())
    for name in dir(kind):
        owner = next((base for base in kind.__mro__ if name in vars(base)), object)
        if name.startswith("_") or not owner.__module__.startswith("hf_icv") or f"{owner.__name__}.{name}" in PLUMBING:
            continue
        if any(base in EXPORTED.values() and hasattr(base, name) for base in kind.__mro__[1:]):
            continue  # it is described with the base class
        if kind is not hf_icv.SteeredModelForCausalLM and owner in hf_icv.SteeredModelForCausalLM.__mro__:
            continue  # the steered models share it
        if isinstance(vars(owner)[name], property | cached_property):
            attributes.append(name)
        elif inspect.isroutine(member := getattr(kind, name)):
            yield from gaps_in_signature(page, text, name, member)
    yield from (f"the attribute {name}" for name in attributes if name not in spans(text))


def gaps_in_name(page, name):
    if not (text := section(page, name)):
        yield f"the section '### {name}'"
        return
    if name in EXPORTED and f"{name}.__init__" not in PLUMBING:
        yield from gaps_in_signature(page, text, name, PUBLIC[name])
    if inspect.isclass(PUBLIC[name]):
        yield from gaps_in_members(page, text, PUBLIC[name])


def commands_of(command, name):
    if not hasattr(command, "commands"):
        yield name, command
        return
    for word, child in command.commands.items():
        yield from commands_of(child, f"{name} {word}")


COMMANDS = dict(commands_of(typer.main.get_command(app), "hf-icv"))


def gaps_in_command(page, name):
    if not (text := section(page, name)):
        yield f"the section '### {name}'"
        return
    words = " ".join([*spans(text), *shared(page, text)]).split()
    for parameter in COMMANDS[name].params:
        if parameter.param_type_name != "argument":
            yield from (
                f"the flag {flag}" for flag in (*parameter.opts, *parameter.secondary_opts) if flag not in words
            )


def gaps(page, name):
    return list((gaps_in_command if name in COMMANDS else gaps_in_name)(page, name))


@pytest.mark.parametrize("name", [*PUBLIC, *COMMANDS])
def test_the_reference_is_complete(name):
    missing = gaps(PAGE, name)
    assert not missing, f"For {name}, docs/reference.md lacks {', '.join(missing)}."


@pytest.mark.parametrize(
    ("name", "cut", "gap"),
    [
        ("fit_icv", "### fit_icv", "the section '### fit_icv'"),
        ("fit_icv", "lead_in=None, ", "the parameter lead_in of fit_icv"),
        ("SteeredModelForCausalLM", "`unload()`", "the signature unload(...)"),
        ("SteeredModelForCausalLM", "prompt_length=None, ", "the parameter prompt_length of forward"),
        ("Probe", "`force_download`", "the option force_download of from_pretrained"),
        ("Validation", "`beats_chance`", "the attribute beats_chance"),
        ("Result", "`gain`", "the attribute gain"),
        ("DoseCurve", "`kls`", "the attribute kls"),
        ("hf-icv probe fit", "### hf-icv probe fit", "the section '### hf-icv probe fit'"),
        ("hf-icv generate", "`--no-chat`", "the flag --no-chat"),
        ("hf-icv fit", "`--sheet`", "the flag --sheet"),
    ],
)
def test_what_is_cut_from_the_page_is_named(name, cut, gap):
    assert gap in gaps(PAGE.replace(cut, ""), name)
