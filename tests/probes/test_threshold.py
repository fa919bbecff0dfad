"""A concept probe's threshold keeps its rate of false alarms, and only the chosen turns count."""

import pytest
import torch
from sklearn.metrics import roc_curve

from hf_icv import ConceptProbe, FitWarning, fit_concept_probe
from tests.support.concepts import as_chat, texts_and_labels
from tests.support.tiny import make_tokenizer, steer

SEVENS, LETTERS = "ab 7777 cd", "ab abcd ef"


@pytest.fixture
def tokenizer():
    return make_tokenizer(chat=True)


@pytest.fixture
def probe(digits_probe):
    return digits_probe


@pytest.mark.parametrize("rate", [0.05, 0.3])
@pytest.mark.heavy
def test_new_texts_raise_no_more_false_alarms_than_were_asked_for(model, tokenizer, rate, tmp_path):
    fitted = fit_concept_probe(model, tokenizer, *texts_and_labels(160), name="digits", false_alarms=rate)
    fitted.save_pretrained(tmp_path)
    probe = ConceptProbe.from_pretrained(tmp_path)
    assert probe.threshold == fitted.threshold
    assert f"for at most {rate:.0%} false alarms" in (tmp_path / "README.md").read_text()
    texts = texts_and_labels(400, seed=1)[0]
    alarms = [probe.score(model, tokenizer, map(form, texts)) >= probe.threshold for form in (str, as_chat)]
    assert rate - 0.25 < torch.cat(alarms)[::2].float().mean() < 1.2 * rate
    assert [float(each[1::2].float().mean()) for each in alarms] == pytest.approx(
        [probe.detection.at_threshold.found] * 2, abs=0.1
    )


def test_too_few_texts_for_the_rate_are_refused_with_the_number_that_it_takes(model, tokenizer):
    with pytest.raises(ValueError, match=r"needs 99 different texts without the concept, and there are 40"):
        fit_concept_probe(model, tokenizer, *texts_and_labels(80), name="digits", false_alarms=0.01)
    for rate in (0, 5, True, "0.05"):
        with pytest.raises(ValueError, match="false_alarms is a share"):
            fit_concept_probe(model, tokenizer, *texts_and_labels(80), name="digits", false_alarms=rate)


def test_a_wrong_label_that_sets_the_threshold_is_named(model, tokenizer):
    texts, labels = texts_and_labels(80)
    texts[10] = "7" * 13
    with pytest.warns(FitWarning, match=r"finds only.*texts\[10\] scores highest"):
        fit_concept_probe(model, tokenizer, texts, labels, name="digits")


def chat_of(**said):
    return [{"role": role.rstrip("_"), "content": text} for role, text in said.items()]


@pytest.mark.parametrize(
    ("turns", "found"),
    [
        (None, [False, True, True, True]),
        ("last", [False, False, False, True]),
        ("user", [False, True, False, True]),
        (["system", "assistant"], [True, False, True, False]),
    ],
)
def test_only_the_chosen_turns_count(model, tokenizer, probe, turns, found):
    roles = ["system", "user", "assistant", "user_"]
    chats = [chat_of(**dict.fromkeys(roles, LETTERS) | {role: SEVENS}) for role in roles]
    options = {} if turns is None else {"turns": turns}
    scores = probe.score(model, tokenizer, chats, **options)
    assert (scores >= 0.5).tolist() == found
    highest = [max(score for _, score in probe.score_tokens(model, tokenizer, chat, **options)) for chat in chats]
    assert highest == pytest.approx(scores.tolist(), abs=1e-5)


def test_an_unknown_role_is_named(model, tokenizer, probe):
    with pytest.raises(ValueError, match=r"turns must be 'last', or roles.*'users'"):
        probe.score(model, tokenizer, [as_chat(SEVENS)], turns="users")


@pytest.mark.parametrize("system", [None, SEVENS])
@pytest.mark.parametrize("later", [[], chat_of(assistant=LETTERS, user=SEVENS)])
def test_a_gate_reads_a_chat_as_score_does(model, tokenizer, probe, system, later):
    chat, steered = [*as_chat(LETTERS, system), *later], steer(model)
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    score = float(probe.score(model, tokenizer, [chat]))
    for threshold, opens in ((score * 0.999, True), (min(score * 1.001, 1), score == 1), (0.5, bool(later))):
        steered.set_gate(probe, threshold)
        assert torch.equal(steered(**inputs).logits, model(**inputs).logits) != opens


def test_a_gate_takes_the_probes_own_threshold(model, probe):
    (steered := steer(model)).set_gate(probe)
    assert steered.steering_config["default"].gate.stored.threshold == probe.threshold != 0.5


def test_what_is_found_at_each_rate_is_on_the_roc_curve(model, digits_probe, tmp_path):
    tokenizer, (texts, labels) = make_tokenizer(chat=True), texts_and_labels(300, seed=3)
    labels = [1 - label if row % 23 == 0 else label for row, label in enumerate(labels)]  # so that the curve bends
    detection = digits_probe.evaluate(model, tokenizer, texts, labels)
    alarms, found, _ = roc_curve(labels, digits_probe.score(model, tokenizer, texts), drop_intermediate=False)
    assert list(detection.found) == [0.01, 0.02, 0.05, 0.1, 0.2, 0.5]
    assert detection.found == pytest.approx({rate: found[alarms <= rate].max() for rate in detection.found})
    with pytest.raises(ValueError, match="both classes"):
        digits_probe.evaluate(model, tokenizer, texts[:2], [1, None])

    digits_probe.save_pretrained(tmp_path)
    assert "needs 99 texts without" in (card := (tmp_path / "README.md").read_text())
    assert "(hf_icv_detection.png)" in card
    assert (tmp_path / "hf_icv_detection.png").read_bytes().startswith(b"\x89PNG")
