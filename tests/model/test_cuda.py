"""A GPU gives what the CPU gives."""

import pytest
import torch

from hf_icv import ExponentialDecay, SteeredModelForCausalLM, fit_icv, fit_probe
from tests.support.oracles import cosine
from tests.support.tiny import LABELS, PAIRS, STATEMENTS, assert_close, assert_differs, generate, make_model, steer

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("rule", ["norm", "add", "mlp"])
def test_steering(batch, rule):
    steered, options = steer(make_model(), rule=rule, decay=ExponentialDecay(0.7)), {"steering_strength": [1, 0, -1]}
    expected = generate(steered, batch, **options)[1]
    assert_close(generate(steered.to("cuda"), batch.to("cuda"), **options)[1].cpu(), expected, 1e-3)


@pytest.mark.parametrize("method", ["mean", "pca", "preference"])
def test_fitting(tokenizer, method):
    vectors = (fit_icv(make_model().to(device), tokenizer, PAIRS, method=method) for device in ("cpu", "cuda"))
    assert cosine(*(vector.directions[1] for vector in vectors)) > 0.99


def test_calibrating_in_bfloat16(tokenizer):
    model = make_model().to("cuda", torch.bfloat16)
    steered = SteeredModelForCausalLM.from_demonstrations(model, tokenizer, PAIRS, target_kl=0.2)
    assert steered.steering_config["default"].kl == pytest.approx(0.2, rel=0.1)


@pytest.mark.filterwarnings("ignore:No layer beats chance")
def test_probing(tokenizer):
    def scores(model):
        return fit_probe(model, tokenizer, STATEMENTS, LABELS).score(model, tokenizer, STATEMENTS, layer=1)

    assert_close(scores(make_model().cuda()), scores(make_model()), 1e-2)


def test_compiled_generation(prompt):
    """On a GPU, a static cache compiles by itself."""
    bare, steered = make_model().cuda(), steer(make_model().cuda(), decay=ExponentialDecay(0.7))
    prompt = prompt.to("cuda")
    unsteered = generate(bare, prompt, cache_implementation="static")[1]
    for strength in (1.0, -1.0):
        compiled = generate(steered, prompt, cache_implementation="static", steering_strength=strength)[1]
        assert_close(compiled, generate(steered, prompt, steering_strength=strength)[1], 1e-3)
        assert_differs(compiled, unsteered)
