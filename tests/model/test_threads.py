"""Threads share a model without disturbing each other."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier, Event, current_thread

import pytest
import torch

from hf_icv import ExponentialDecay, SteeringConfig, evaluate, fit_icv
from tests.support.tiny import PAIRS, assert_close, generate, make_model, make_vector, steer

DECAY = ExponentialDecay(0.7)
PROMPTS = ["The soup", "Hi", "abc abc abc"]


@pytest.fixture
def restless():
    """Threads take turns as often as they can, which brings races out."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(usual)


def together(*jobs):
    barrier = Barrier(len(jobs), timeout=60)

    def run(job):
        barrier.wait()
        return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run, jobs))


@contextmanager
def held_at(module, job):
    """Start `job` in a thread, and keep it just before `module` until the block ends. Yields its future."""
    arrived, released = Event(), Event()

    def hold(*_):
        if current_thread().name.startswith(f"held-{id(arrived)}"):
            arrived.set()
            assert released.wait(60)

    with module.register_forward_pre_hook(hold, prepend=True), ThreadPoolExecutor(1, f"held-{id(arrived)}") as pool:
        future = pool.submit(job)
        assert arrived.wait(60)
        try:
            yield future
        finally:
            released.set()


@pytest.mark.usefixtures("restless")
@pytest.mark.heavy
def test_first_calls_on_new_wrappers_run_beside_each_other_and_a_fit(model, tokenizer, prompt):
    expected = generate(steer(make_model(), decay=DECAY), prompt, 2)[1]
    vector = fit_icv(make_model(), tokenizer, PAIRS)
    for _ in range(30):
        base = copy.deepcopy(model)
        steered = steer(base, decay=DECAY)
        calls = [lambda steered=steered: generate(steered, prompt, 2)[1]] * 4
        *outputs, fitted = together(*calls, lambda base=base: fit_icv(base, tokenizer, PAIRS))
        assert all(torch.equal(output, expected) for output in outputs)
        assert fitted == vector


def test_a_wrapper_may_be_unloaded_while_another_thread_enters_the_base(model, prompt):
    expected, steered = model(**prompt).logits, steer(model)
    with held_at(model, lambda: model(**prompt).logits) as call:
        steered.unload()
    assert torch.equal(call.result(), expected)


@pytest.mark.parametrize(
    "change",
    [
        lambda steered: steered.delete_adapter("default"),
        lambda steered: steered.set_adapter([]),
        lambda steered: setattr(steered.steering_config["default"], "rule", "mlp"),
        lambda steered: steered.unload(),
    ],
    ids=["delete", "deactivate", "edit", "unload"],
)
def test_a_call_under_way_ends_as_it_began(model, prompt, change):
    steered = steer(model, decay=DECAY)
    expected = generate(steered, prompt)[1]
    with held_at(model.lm_head, lambda: generate(steered, prompt)[1]) as call:
        change(steered)
    assert torch.equal(call.result(), expected)


def test_the_last_call_removes_an_unloaded_wrappers_hooks(model, prompt):
    steered = steer(model)
    with held_at(model.lm_head, lambda: generate(steered, prompt)):
        steered.unload()
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_an_adapter_that_is_deleted_while_a_call_reads_its_options_still_steers_that_call(model, prompt):
    steered = steer(model)
    steered.add_adapter("other", SteeringConfig(), make_vector(1))
    expected = generate(steered, prompt, adapter_names=["default"])[1]

    class Meddling(list):
        def __iter__(self):
            if "default" in steered.steering_config:
                steered.delete_adapter("default")
            return super().__iter__()

    assert torch.equal(generate(steered, prompt, adapter_names=Meddling(["default"]))[1], expected)
    assert steered.active_adapters == ["other"]


@pytest.mark.usefixtures("restless")
@pytest.mark.heavy
def test_every_call_gets_one_whole_adapter_while_they_come_and_go(model, prompt):
    steered, done = steer(model), Event()
    possible = [generate(steer(model, seed), prompt, 1)[1] for seed in (0, 1)]

    def churn():
        config, vector = SteeringConfig(), make_vector(1)
        while not done.is_set():
            steered.add_adapter("passing", config, vector)
            steered.set_adapter("passing")
            steered.delete_adapter("passing")

    def call():
        try:
            return [generate(steered, prompt, 1)[1] for _ in range(60)]
        finally:
            done.set()

    for output in together(call, churn)[0]:
        assert any(torch.equal(output, logits) for logits in possible)


@pytest.mark.parametrize(
    "sample",
    [
        lambda steered, tokenizer: steered.calibrate(tokenizer, PROMPTS),
        lambda steered, tokenizer: evaluate(steered, tokenizer, PROMPTS, strengths=[1], max_new_tokens=4),
    ],
    ids=["calibrate", "evaluate"],
)
def test_sampling_shares_no_randomness_with_other_threads(model, tokenizer, sample):
    expected, drawn = sample(steer(model), tokenizer), []
    torch.manual_seed(7)
    with ThreadPoolExecutor(1) as other:
        model.lm_head.register_forward_hook(lambda *_: drawn.append(other.submit(torch.rand, ()).result()))
        assert sample(steer(model), tokenizer) == expected
    torch.manual_seed(7)
    assert drawn == [torch.rand(()) for _ in drawn]


def test_dropout_stays_off_until_the_last_of_two_fits_ends(tokenizer):
    model = make_model("gpt2")
    expected = fit_icv(model, tokenizer, PAIRS)
    model.train()
    first, second = (held_at(model.transformer.wte, lambda: fit_icv(model, tokenizer, PAIRS)) for _ in range(2))
    fits = [first.__enter__(), second.__enter__()]
    for held in (first, second):  # not nested: the first to start is the first to end
        held.__exit__(None, None, None)
    assert [fit.result() for fit in fits] == [expected, expected]
    assert all(module.training for module in model.modules())


def test_the_trial_of_a_merge_reaches_no_other_thread(prompt):
    model = make_model(mlp_bias=True)
    expected, seen, me = model(**prompt).logits, [], current_thread()

    def look_from_elsewhere(*_):
        if current_thread() is me:
            seen.extend(together(lambda: model(**prompt).logits))

    steered = steer(model, rule="add")
    model.lm_head.register_forward_hook(look_from_elsewhere)
    steered.merge_and_unload()
    assert_close(torch.stack(seen), expected.expand(len(seen), *expected.shape), 0)
