import pytest
import torch
from torch.distributions import Categorical, kl_divergence

from hf_icv import LinearDecay, SteeredModelForCausalLM, SteeringConfig, SteeringVector, fit_icv
from hf_icv.fit.examples import LEAD_IN
from tests.support.oracles import steered_logits
from tests.support.tiny import PAIRS, WIDTH, make_tokenizer, make_vector, steer
from tests.support.watching import inputs_of

PROMPTS = ["The soup", "Hi", "abc abc abc"]


def continuations(passes):
    """Each prompt's ids, and those of the tokens that the model was then fed one at a time, of the 12 that it wrote."""
    widths = "".join("1" if ids.shape[1] == 1 else "-" for ids in passes)
    first = widths.index("-" + "1" * 11)
    new = torch.cat(passes[first + 1 : first + 12], dim=1)
    return [(prompt[prompt != 0], tokens) for prompt, tokens in zip(passes[first], new, strict=True)]


@pytest.mark.parametrize(("rule", "tokens"), [("norm", "all"), ("add", "generated"), ("mlp", "all")])
def test_the_scale_gives_the_target_kl_at_strength_one_without_decay(model, tokenizer, rule, tokens):
    steered, passes = (
        steer(model, rule=rule, tokens=tokens, strength=7, scale=3, decay=LinearDecay(2)),
        inputs_of(model),
    )
    curve = steered.calibrate(tokenizer, PROMPTS, target_kl=0.1)
    config, directions = steered.steering_config["default"], make_vector().directions
    steered.unload()

    divergences = []
    for prompt, new in continuations(passes):
        ids, start = torch.cat([prompt, new]), len(prompt)

        def terms(block, place, start=start):
            return [(config.scale * (tokens == "all" or place >= start - 1), directions[block].double().numpy())]

        plain, moved = model(ids[None]).logits[0], steered_logits(model, ids, rule, terms)
        divergences += kl_divergence(Categorical(logits=plain), Categorical(logits=moved))[start - 1 :].tolist()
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


@pytest.mark.parametrize(
    ("target", "likelier", "raised"), [("zzzzzzab", True, True), ("zzzzabcd", True, False), ("abcdefgh", False, False)]
)
def test_pairs_raise_the_scale_to_their_targets_peak_likelihood_unless_that_is_hardly_higher(
    model, tokenizer, target, likelier, raised
):
    towards_z = SteeringVector({2: model.lm_head.weight[tokenizer.convert_tokens_to_ids("z")]})
    steered = SteeredModelForCausalLM(model, SteeringConfig(), towards_z)
    usual, found = (steered.calibrate(tokenizer, PROMPTS, pairs=pairs).scale for pairs in (None, [("No", target)]))

    def loss(scale):
        ids = tokenizer([f"{LEAD_IN} {target}"], return_tensors="pt").input_ids
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - len(target), -100)
        return SteeredModelForCausalLM(model, SteeringConfig(scale=scale), towards_z)(ids, labels=labels).loss.item()

    assert (loss(1.15 * usual) < loss(usual)) == likelier
    if raised:
        assert loss(found) < min(loss(found / 1.2), loss(found * 1.2), 0.9 * loss(usual))
    else:
        assert found == usual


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


def test_each_keyword_of_from_demonstrations_overrides_one_default(model, tokenizer):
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
def test_calibration_uses_the_prompts_given_or_the_pairs_own_or_neutral_ones(model, prompt, prompts, expected):
    tokenizer, pairs = make_tokenizer(chat=True), [(prompt, *pair) for pair in PAIRS]
    passes = inputs_of(model)
    SteeredModelForCausalLM.from_demonstrations(model, tokenizer, pairs, prompts=prompts, method="mean")
    assert tokenizer.decode(continuations(passes)[0][0]) == expected


def test_a_config_forgets_its_kl_and_how_it_was_fitted_with_another_vector(model, tokenizer):
    steered = SteeredModelForCausalLM.from_demonstrations(model, tokenizer, PAIRS, method="mean")
    for name, factor in (("same", 1), ("longer", 100)):
        steered.add_adapter(name, steered.steering_config["default"], factor * steered.steering_vector["default"])
    assert [bool(config.kl or config.recipe) for config in steered.steering_config.values()] == [True, True, False]


def test_batch_size_holds_throughout(model, tokenizer):
    steered, passes = steer(model), inputs_of(model)
    steered.calibrate(tokenizer, PROMPTS, batch_size=1)
    assert set(map(len, passes)) == {1}
