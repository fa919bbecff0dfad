"""What was fitted on one model runs on its fine-tuned and quantized copies, and on no stranger unless that is meant."""

import copy

import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM

from hf_icv import ConceptProbe, Probe, SteeredModelForCausalLM, SteeringConfig, fit_icv, fit_probe
from tests.support.concepts import fit_digits
from tests.support.tiny import LABELS, PAIRS, STATEMENTS, make_model, make_tokenizer, steer

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*beats? chance")


def quantized(model):
    quantize_(model, Int8WeightOnlyConfig())
    return model


def fine_tuned(model):
    torch.manual_seed(1)
    for weight in model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    return model


RELATIVES = {
    "fine-tuned": lambda: fine_tuned(make_model()),
    "quantized": lambda: quantized(make_model()),
    "bfloat16": lambda: make_model().bfloat16(),
}
STRANGERS = {
    "trained apart": lambda: make_model(seed=1),
    "trained apart and quantized": lambda: quantized(make_model(seed=1)),
    "of another type": lambda: make_model("qwen2"),
}


@pytest.fixture(scope="module")
def uses(tmp_path_factory, base_folder):
    folder, model, tokenizer = tmp_path_factory.mktemp("fitted"), make_model(), make_tokenizer()
    steer(AutoModelForCausalLM.from_pretrained(base_folder)).save_pretrained(folder / "adapter")
    fit_probe(model, tokenizer, STATEMENTS, LABELS).save_pretrained(folder / "truth")
    fit_digits(model, tokenizer).save_pretrained(folder / "digits")
    vector = fit_icv(model, tokenizer, PAIRS)
    return [
        lambda other, **meant: SteeredModelForCausalLM.from_pretrained(other, folder / "adapter", **meant),
        lambda other, **meant: steer(other).load_adapter(folder / "adapter", "more", **meant),
        lambda other, **meant: steer(other).load_adapter(folder / "truth", "more", **meant),
        lambda other, **meant: SteeredModelForCausalLM(other, SteeringConfig(**meant), -vector),
        lambda other, **meant: Probe.from_pretrained(folder / "truth", **meant).score(other, tokenizer, ["A."]),
        lambda other, **meant: ConceptProbe.from_pretrained(folder / "digits", **meant).score(other, tokenizer, ["A"]),
        lambda other, **meant: steer(other).set_gate(ConceptProbe.from_pretrained(folder / "digits", **meant)),
    ]


@pytest.mark.parametrize("name", STRANGERS)
@pytest.mark.heavy
def test_a_stranger_of_the_same_width_is_refused_unless_it_is_meant(uses, name):
    for use in uses:
        with pytest.raises(ValueError, match=r"another model.*allow_other_model=True"):
            use(STRANGERS[name]())
        use(STRANGERS[name](), allow_other_model=True)


@pytest.mark.parametrize("name", RELATIVES)
@pytest.mark.heavy
def test_a_relative_needs_no_word_and_gives_none(uses, name):
    with pytest.raises(ValueError, match="another model"):
        uses[0](make_model(seed=1))
    for use in uses:
        use(RELATIVES[name]())


def test_an_adapter_that_is_saved_on_a_fine_tune_loads_with_that_fine_tune(saved_model, prompt, tmp_path):
    steer(saved_model).save_pretrained(tmp_path / "adapter")
    fine_tuned(copy.deepcopy(saved_model)).save_pretrained(tmp_path / "tuned")
    steered = SteeredModelForCausalLM.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tmp_path / "tuned"), tmp_path / "adapter"
    )
    steered.save_pretrained(tmp_path / "again")
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(tmp_path / "again")(**prompt).logits, steered(**prompt).logits
    )
