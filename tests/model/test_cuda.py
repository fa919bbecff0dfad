"""A GPU gives what the CPU gives."""

import asyncio
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from transformers import GenerationConfig

from hf_icv import (
    ExponentialDecay,
    ProbeMonitor,
    SteeredModelForCausalLM,
    SteeringConfig,
    fit_answer_probe,
    fit_icv,
    fit_probe,
)
from hf_icv.serve.catalog import Catalog
from hf_icv.serve.engine import Engine
from hf_icv.serve.job import Sampling
from tests.support.answers import quiz, talkative
from tests.support.concepts import as_chat, fit_digits, texts_and_labels
from tests.support.facts import facts, knowing
from tests.support.oracles import cosine
from tests.support.tiny import (
    LABELS,
    PAIRS,
    STATEMENTS,
    assert_close,
    assert_differs,
    generate,
    make_model,
    make_tokenizer,
    make_vector,
    steer,
)

pytestmark = pytest.mark.cuda
DEVICES = ("cpu", "cuda")


@pytest.mark.parametrize("rule", ["norm", "add", "mlp"])
def test_steering(batch, rule):
    steered, options = steer(make_model(), rule=rule, decay=ExponentialDecay(0.7)), {"steering_strength": [1, 0, -1]}
    expected = generate(steered, batch, **options)[1]
    assert_close(generate(steered.to("cuda"), batch.to("cuda"), **options)[1].cpu(), expected, 1e-3)


@pytest.mark.parametrize("method", ["mean", "pca", "preference"])
def test_fitting(tokenizer, method):
    vectors = (fit_icv(make_model().to(device), tokenizer, PAIRS, method=method) for device in DEVICES)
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


@pytest.mark.filterwarnings("ignore::hf_icv.FitWarning")
@pytest.mark.parametrize("kind", ["replies", "choices"])
def test_training(kind, short_practice, tmp_path):
    """And an adapter from a GPU opens on a CPU."""
    choices = [(f"{n} {'zzzz' if n % 3 else 'aaaa'}", *("NY" if n % 3 else "YN")) for n in range(12)]
    pairs, tokenizer = choices if kind == "choices" else [("Well?", *pair) for pair in PAIRS], make_tokenizer(chat=True)
    inputs = tokenizer.apply_chat_template([as_chat("New?")], add_generation_prompt=True, return_tensors="pt")
    steered = SteeredModelForCausalLM.from_demonstrations(make_model().cuda(), tokenizer, pairs)
    steered.save_pretrained(tmp_path)
    opened = generate(SteeredModelForCausalLM.from_pretrained(make_model(), tmp_path), inputs)[1]
    assert_differs(opened, generate(make_model(), inputs)[1])
    assert_close(generate(steered, inputs.to("cuda"))[1].cpu(), opened, 1e-2)


def test_a_probe_from_negations():
    tokenizer, (statements, negations, _) = make_tokenizer(chat=True), facts(72)

    def scores(model):
        probe = fit_probe(model, tokenizer, statements, negations=negations, groups=["a", "b"] * 36)
        return probe.score(model, tokenizer, statements[:20], layer=2)

    assert_close(*(scores(knowing().to(device)) for device in DEVICES), 2e-2)


def test_a_concept_probe():
    tokenizer, (texts, _) = make_tokenizer(chat=True), texts_and_labels(10, seed=1)
    models = [make_model().to(device) for device in DEVICES]
    assert_close(*(fit_digits(model, tokenizer).score(model, tokenizer, texts) for model in models), 2e-2)


def test_an_answer_probe():
    tokenizer, model = make_tokenizer(chat=True), talkative(make_model())
    questions, replies, answers, _ = quiz(model, tokenizer, 120)

    def scores(device):
        probe = fit_answer_probe(model.to(device), tokenizer, questions, answers, max_new_tokens=6)
        return probe.score(model, tokenizer, zip(questions, replies, strict=True))

    assert_close(*map(scores, DEVICES), 2e-2)


@pytest.mark.parametrize("live", [False, True])
def test_a_gate_and_a_monitor(digits_probe, live):
    tokenizer, steered = make_tokenizer(chat=True), steer(make_model())
    steered.set_gate(digits_probe, 0.5, live=live)
    chats = [as_chat("abc"), as_chat("abc 7777 def")]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    def watched(device):
        with ProbeMonitor(steered.to(device), [digits_probe]) as monitor:
            logits = generate(steered, inputs.to(device), stopping_criteria=[monitor])[1]
        return logits.cpu(), monitor.readings["digits"].cpu().nan_to_num(-1)

    assert_close(*map(watched, DEVICES), 1e-3)


def test_continuous_batching():
    steered, prompts = steer(make_model().cuda(), decay=ExponentialDecay(0.7)), [[9, 10, 11], [12], [13, 14]]
    greedy, strengths = GenerationConfig(max_new_tokens=8, do_sample=False, eos_token_id=-1), [1, 0, -1]
    results = steered.generate_batch(prompts, greedy, steering_strength=strengths)
    for ids, strength, result in zip(prompts, strengths, results.values(), strict=True):
        alone = generate(steered, {"input_ids": torch.tensor([ids]).cuda()}, 8, steering_strength=strength)[0]
        assert result.generated_tokens == alone[0, len(ids) :].tolist()


def test_the_server_s_engine():
    log_probs = []

    async def reply(catalog, engine, strength):
        job = catalog.job("abc ab", {"a": strength}, Sampling(temperature=0), max_new_tokens=8)
        pieces = [piece async for piece in engine.stream(replace(job, echo="", top_log_probs=1))]
        log_probs.extend(each.log_prob or 0 for piece in pieces for each in piece.chances if strength == 1)
        return "".join(piece.text for piece in pieces)

    async def replies(device):
        catalog = Catalog.of(make_model().to(device), make_tokenizer(), max_tokens=64)
        catalog.steered.add_adapter("a", SteeringConfig(), make_vector())
        with closing(Engine(catalog, max_requests=8)) as engine:
            return engine.batching, await asyncio.gather(*(reply(catalog, engine, each) for each in (1, 0, -1)))

    expected, found = (asyncio.run(replies(device)) for device in DEVICES)
    assert found == expected
    assert len(set(found[1])) == 3
    assert_close(*torch.tensor(log_probs).view(2, 14), 1e-3)
