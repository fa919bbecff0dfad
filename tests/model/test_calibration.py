import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from hf_icv import LinearDecay, SteeredModelForCausalLM, SteeringConfig, SteeringVector, fit_icv
from hf_icv.fit import calibration as dose
from hf_icv.fit.calibration import _climb
from tests.support.oracles import steered_logits
from tests.support.tiny import PAIRS, WIDTH, make_model, make_tokenizer, make_vector, steer

PROMPTS = ["The soup", "Hi", "abc abc abc"]


@pytest.fixture
def continuations(monkeypatch):
    """What the base model wrote during calibration."""
    seen, sample = [], dose.sample_continuations
    monkeypatch.setattr(dose, "sample_continuations", lambda *args: seen.extend(sample(*args)) or seen)
    return seen


@pytest.mark.parametrize(("rule", "tokens"), [("norm", "all"), ("add", "generated"), ("mlp", "all")])
def test_the_scale_gives_the_target_kl_at_strength_one_without_decay(model, tokenizer, continuations, rule, tokens):
    steered = steer(model, rule=rule, tokens=tokens, strength=7, scale=3, decay=LinearDecay(2))
    curve = steered.calibrate(tokenizer, PROMPTS, target_kl=0.1)
    config, directions = steered.steering_config["default"], make_vector().directions
    steered.unload()

    divergences = []
    for ids, start, _ in continuations:

        def terms(block, place, start=start):
            return [(config.scale * (tokens == "all" or place >= start - 1), directions[block].double().numpy())]

        plain, moved = model(torch.tensor([ids])).logits[0], steered_logits(model, torch.tensor(ids), rule, terms)
        divergences += kl_divergence(Categorical(logits=plain), Categorical(logits=moved))[start - 1 : -1].tolist()
    assert len(divergences) == 12 * len(PROMPTS)
    assert sum(divergences) / len(divergences) == pytest.approx(curve.kl, abs=1e-4)
    assert curve.kl == pytest.approx(0.1, rel=0.02)
    assert (config.scale, config.strength) == (curve.scale, 7)
    assert dict(zip(curve.scales, curve.kls, strict=True))[curve.scale] == curve.kl


def test_a_longer_vector_gets_a_smaller_scale_and_the_random_state_is_left_alone(model, tokenizer):
    scales = []
    for length in (1, 100):
        steered = SteeredModelForCausalLM(model, SteeringConfig(), make_vector() * length)
        state = torch.manual_seed(length).get_state()
        scales.append(steered.calibrate(tokenizer, PROMPTS).scale * length)
        assert torch.equal(state, torch.get_rng_state())
    assert scales[0] == pytest.approx(scales[1], rel=0.05)


def test_pairs_raise_the_dose_only_while_their_targets_grow_likelier(model, tokenizer):
    drastic = [(source, "zzzzzzzz") for source, _ in PAIRS]
    towards_z = SteeringVector({2: model.lm_head.weight[tokenizer.convert_tokens_to_ids("z")]})

    def scale(vector, **options):
        return SteeredModelForCausalLM(model, SteeringConfig(), vector).calibrate(tokenizer, PROMPTS, **options).scale

    assert scale(towards_z, pairs=drastic) > 1.5 * scale(towards_z)
    assert scale(-towards_z, pairs=drastic) == scale(-towards_z)


@pytest.mark.parametrize(("gain", "expected"), [(3, 1), (30, 3)])
def test_a_peak_that_is_hardly_higher_does_not_raise_the_dose(gain, expected):
    def log_likelihood(scale):
        return -100 + gain * (1 - ((scale - 3) / 2) ** 2)

    assert _climb(log_likelihood, 1) == pytest.approx(expected, rel=0.08)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "prompts is empty"),
        ("Hi", {}, "not one string"),
        (["a" * 250], {}, "context holds 256"),
        (PROMPTS, {"target_kl": float("nan")}, "positive number"),
        (PROMPTS, {"target_kl": 1000}, "No scale gives a KL of 1000"),
        (PROMPTS, {"adapter_name": "zero"}, "not zero"),
    ],
)
def test_a_failed_calibration_names_the_cause_and_changes_nothing(model, tokenizer, prompts, options, message):
    steered = steer(model)
    steered.add_adapter("zero", SteeringConfig(), SteeringVector({0: torch.zeros(WIDTH)}))
    with pytest.raises((ValueError, TypeError), match=message):
        steered.calibrate(tokenizer, prompts, **options)
    assert [config.scale for config in steered.steering_config.values()] == [1, 1]


def test_each_keyword_overrides_one_choice_of_the_recipe(model, tokenizer):
    choices = {"rule": "norm", "layers": [-1], "tokens": "generated", "decay": LinearDecay(5)}
    steered = SteeredModelForCausalLM.from_demonstrations(
        model, tokenizer, iter(PAIRS), prompts=iter(PROMPTS), method="pca", read="last", target_kl=0.05, **choices
    )
    config = steered.steering_config["default"]
    assert config == SteeringConfig(scale=config.scale, **choices | {"layers": [2]})
    assert config.kl == pytest.approx(0.05, rel=0.02)
    assert steered.steering_vector["default"] == fit_icv(model, tokenizer, PAIRS, method="pca", read="last", layers=[2])


@pytest.mark.parametrize(
    ("prompt", "prompts", "expected"),
    [
        ("Why?", None, "<s><user>Why?</s> <assistant>"),
        ("Why?", ["How?"], "<s><user>How?</s> <assistant>"),
        (None, ["Once"], "Once"),
        (None, None, "The building at the end of the road"),
    ],
)
def test_calibration_uses_the_prompts_given_or_the_pairs_own_or_neutral_ones(continuations, prompt, prompts, expected):
    tokenizer, pairs = make_tokenizer(chat=True), [(prompt, *pair) for pair in PAIRS]
    SteeredModelForCausalLM.from_demonstrations(make_model(), tokenizer, pairs, prompts=prompts, method="mean")
    assert tokenizer.decode(continuations[0].context) == expected


def test_a_config_forgets_its_dose_and_recipe_with_another_vector(model, tokenizer):
    steered = SteeredModelForCausalLM.from_demonstrations(model, tokenizer, PAIRS, method="mean")
    for name, factor in (("same", 1), ("longer", 100)):
        steered.add_adapter(name, steered.steering_config["default"], factor * steered.steering_vector["default"])
    assert [bool(config.kl or config.recipe) for config in steered.steering_config.values()] == [True, True, False]


def test_batch_size_holds_throughout(model, tokenizer):
    steered, rows = steer(model), []
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: rows.append(len(args[0])))
    steered.calibrate(tokenizer, PROMPTS, batch_size=1)
    assert set(rows) == {1}
