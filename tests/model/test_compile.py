import pytest
import torch
from transformers import CompileConfig

from hf_icv import ExponentialDecay
from tests.support.tiny import assert_close, assert_differs, generate, make_model, steer

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch.no_grad():
        yield
    torch.compiler.reset()


def compiling():
    """Options that make `generate` compile on a CPU, as a static cache does by itself on a GPU."""
    config = CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


@pytest.mark.parametrize("rule", ["norm", "add", "mlp"])
def test_the_wrapper_compiles_whole_and_a_tensor_strength_does_not_recompile(model, prompt, rule):
    steered = steer(model, rule=rule, decay=ExponentialDecay(0.5))
    compiled = torch.compile(steered, fullgraph=True, backend="aot_eager")
    for stance, strength in (("default", 1.0), ("fail_on_recompile", -2.0)):
        options = {**prompt, "steering_strength": torch.tensor(strength), "prompt_length": 9}
        with torch.compiler.set_stance(stance):
            assert_close(compiled(**options).logits, steered(**options).logits)


def test_a_compiled_wrapper_follows_edits(model, prompt):
    steered = steer(model)
    compiled = torch.compile(steered, fullgraph=True, backend="eager")
    compiled(**prompt)
    steered.steering_config["default"].strength = -1
    assert_close(compiled(**prompt, steering_strength=0.5).logits, steer(model, strength=-0.5)(**prompt).logits)
    with steered.disable_adapter():
        assert_close(compiled(**prompt).logits, model(**prompt).logits)


@pytest.mark.parametrize("unhooked_first", [True, False])
def test_compiled_generation_never_reuses_an_unhooked_graph(prompt, unhooked_first):
    bare, steered = make_model(), steer(make_model(), decay=ExponentialDecay(0.7))
    runners = [bare, steered, bare] if unhooked_first else [steered, bare, steered]
    for runner in [*runners, steered.get_base_model()]:
        assert_close(generate(runner, prompt, **compiling())[1], generate(runner, prompt)[1])


def test_torch_alone_reuses_an_unhooked_graph_for_a_hooked_model(model, prompt):
    """The control for the test above. If it fails, torch guards on hooks, and steering need not work around that."""
    generate(make_model(), prompt, **compiling())
    model.model.layers[1].register_forward_hook(lambda _, __, hidden: hidden + 1)
    assert_differs(generate(model, prompt, **compiling())[1], generate(model, prompt)[1])


def test_a_base_that_was_compiled_and_run_before_wrapping_is_steered(model, prompt):
    expected = generate(steer(make_model(), decay=ExponentialDecay(0.7)), prompt)[1]
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    generate(model, prompt, cache_implementation="static")
    assert_close(
        generate(steer(model, decay=ExponentialDecay(0.7)), prompt, cache_implementation="static")[1],
        expected,
    )


@pytest.mark.parametrize("settings", [{"rule": "add"}, {"rule": "norm", "decay": ExponentialDecay(0.7)}])
def test_compiled_generation_does_not_recompile_when_a_strength_changes(model, prompt, settings):
    steered, options = steer(model, **settings), compiling()
    generate(steered, prompt, **options)
    for own, given in ((1.0, -2.0), (0.3, 1.0), (0.7, 0.0)):
        steered.steering_config["default"].strength = own
        expected = generate(steered, prompt, steering_strength=given)[1]
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_close(generate(steered, prompt, steering_strength=given, **options)[1], expected)
