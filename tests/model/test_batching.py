from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

from hf_icv import ExponentialDecay, LinearDecay, SteeringConfig, StepDecay
from tests.support.concepts import fit_digits
from tests.support.tiny import make_model, make_vector, steer

NEW = 10
SHARED = torch.randint(7, 100, (70,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [[*SHARED, *range(10 + n, 12 + 2 * n)] for n in range(6)]
GREEDY = GenerationConfig(max_new_tokens=NEW, do_sample=False, eos_token_id=-1)


@pytest.fixture
def steered(model):
    steered = steer(model, decay=LinearDecay(5))
    steered.add_adapter("norm", SteeringConfig(rule="norm", tokens="generated"), make_vector(1))
    steered.add_adapter("mlp", SteeringConfig(rule="mlp", strength=0.3), make_vector(2))
    return steered


def alone(steered, ids, **options):
    return steered.generate(torch.tensor([ids]), max_new_tokens=NEW, do_sample=False, **options)[0, len(ids) :].tolist()


def tokens(results):
    return [result.generated_tokens for result in results.values()]


def test_generate_batch_equals_generate_for_each_prompt(steered):
    names, strengths = ["default", "norm", "__base__", "mlp", "default", "norm"], [1, 2, 1, 1, -1, 0.5]
    results = steered.generate_batch(PROMPTS, GREEDY, adapter_names=names, steering_strength=strengths)
    rows = zip(PROMPTS, names, strengths, strict=True)
    expected = [alone(steered, ids, adapter_names=[name], steering_strength=value) for ids, name, value in rows]
    assert tokens(results) == expected
    assert expected[0] != alone(steered, PROMPTS[0], steering_strength=0)


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(ContinuousBatchingConfig(16, 64, max_batch_tokens=512), id="a shared prefix of several pages"),
        pytest.param(ContinuousBatchingConfig(16, 64, max_batch_tokens=24), id="prompts in chunks"),
        pytest.param(ContinuousBatchingConfig(4, 58, max_batch_tokens=128, safety_margin=0), id="pre-emption"),
    ],
)
@pytest.mark.heavy
def test_requests_keep_their_own_steering(steered, config, request):
    options = [
        {},
        {"steering_strength": 0},
        {"steering_strength": {"norm": 1.5, "default": -1}},
        {"steering_strength": 2, "logits_processor": [StepDecay(7)]},
        {"steering_strength": {"mlp": 1}, "logits_processor": [ExponentialDecay(0.8)]},
        {"steering_strength": {"norm": 3}, "logits_processor": [LinearDecay(9)]},
    ]
    with steered.continuous_batching_context_manager(GREEDY, continuous_batching_config=config) as manager:
        with manager.pause():
            names = [manager.add_request(ids, **own) for ids, own in zip(PROMPTS, options, strict=True)]
        results = {(result := manager.get_result(timeout=60)).request_id: result for _ in names}
    expected = [alone(steered, ids, **own) for ids, own in zip(PROMPTS, options, strict=True)]
    assert [results[name].generated_tokens for name in names] == expected


@pytest.mark.heavy
def test_a_gate_decides_for_each_request(model, tokenizer):
    probe, steered = fit_digits(model, tokenizer), steer(model)
    prompts = [tokenizer(text).input_ids for text in ("abc de7777fgh.", "abc deabcdfgh.")]
    wanted = [alone(steered, prompts[0]), alone(steered, prompts[1], steering_strength=0)]
    assert wanted[1] != alone(steered, prompts[1])
    steered.set_gate(probe, 0.5)
    assert tokens(steered.generate_batch(prompts, GREEDY)) == wanted
    model.set_attn_implementation("eager")
    with pytest.raises(ValueError, match="a gate cannot use"):
        steered.generate_batch(prompts, GREEDY)
    assert alone(steered, prompts[0]) == wanted[0]


def test_sliding_windows_are_steered_too():
    steered = steer(make_model("mistral", sliding_window=16), decay=LinearDecay(5))
    assert tokens(steered.generate_batch(PROMPTS[:2], GREEDY)) == [alone(steered, ids) for ids in PROMPTS[:2]]


def test_other_threads_see_the_base_as_it_is_in_the_middle_of_a_pass(model, prompt):
    before, seen = model(**prompt).logits, []

    def look(*_):
        if not seen:
            seen.append(None)
            with ThreadPoolExecutor(1) as other:
                seen[0] = other.submit(lambda: model(**prompt).logits).result()

    steered = steer(model)
    model.model.layers[1].register_forward_pre_hook(look)
    steered.generate_batch(PROMPTS[:1], GREEDY)
    assert torch.equal(seen[0], before)


def test_the_base_is_as_it_was_afterwards(model, prompt):
    before = model(**prompt).logits
    steer(model).generate_batch(PROMPTS[:1], GREEDY)
    assert torch.equal(model(**prompt).logits, before)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"steering_strenght": 0}, TypeError, "steering_strength"),
        ({"nonsense": 0}, TypeError, "nonsense"),
        ({"steering_strength": {"missing": 1}}, ValueError, "no adapter 'missing'"),
        ({"continuous_batching_config": ContinuousBatchingConfig(use_cuda_graph=True)}, ValueError, "CUDA graphs"),
    ],
)
def test_what_cannot_be_steered_is_refused(steered, options, error, cause):
    with pytest.raises(error, match=cause):
        steered.generate_batch(PROMPTS, GREEDY, **options)


@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.heavy
def test_a_row_that_overflows_is_an_error_and_leaves_the_others_as_they_would_be(model, sample):
    steered = steer(model.half(), rule="add")
    config = GenerationConfig(max_new_tokens=NEW, do_sample=sample, top_k=1, eos_token_id=-1)
    healthy = tokens(steered.generate_batch(PROMPTS[:3], config))
    results = steered.generate_batch(PROMPTS[:3], config, steering_strength=[1, 1e5, 1])
    assert tokens(results) == [healthy[0], [], healthy[2]]
    assert ["overflowed float16" in str(result.error) for result in results.values()] == [False, True, False]
    with pytest.raises(ValueError, match="overflowed float16"):
        steered.generate_batch(PROMPTS[:2], config, steering_strength=1e5)
