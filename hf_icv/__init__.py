"""Steer and read Hugging Face language models through their activations.

Importing this package registers its adapters with transformers' Auto classes and `pipeline`.
"""

from hf_icv.adapter import auto as _auto
from hf_icv.adapter.config import SteeringConfig
from hf_icv.adapter.model import (
    SteeredModel,
    SteeredModelForCausalLM,
    SteeredModelForImageTextToText,
    SteeredModelForSeq2SeqLM,
    get_steered_model,
)
from hf_icv.data.pairs import read_pairs
from hf_icv.data.statements import read_statements
from hf_icv.evaluation.evaluate import evaluate
from hf_icv.export.adapter import export_adapter
from hf_icv.export.control_vector import read_control_vector
from hf_icv.fitting.icv import fit_icv
from hf_icv.probes.concept import ConceptProbe
from hf_icv.probes.concept_fit import fit_concept_probe
from hf_icv.probes.config import ProbeConfig
from hf_icv.probes.fit import fit_probe
from hf_icv.probes.probe import Probe
from hf_icv.probes.vincs import VincsFitter
from hf_icv.quality import FitWarning
from hf_icv.steering.decay import CosineDecay, ExponentialDecay, LambdaDecay, LinearDecay, StepDecay
from hf_icv.steering.vector import SteeringVector

__all__ = [
    "ConceptProbe",
    "CosineDecay",
    "ExponentialDecay",
    "FitWarning",
    "LambdaDecay",
    "LinearDecay",
    "Probe",
    "ProbeConfig",
    "SteeredModel",
    "SteeredModelForCausalLM",
    "SteeredModelForImageTextToText",
    "SteeredModelForSeq2SeqLM",
    "SteeringConfig",
    "SteeringVector",
    "StepDecay",
    "VincsFitter",
    "evaluate",
    "export_adapter",
    "fit_concept_probe",
    "fit_icv",
    "fit_probe",
    "get_steered_model",
    "read_control_vector",
    "read_pairs",
    "read_statements",
]

_auto.register()
