import pytest
import torch

from hf_icv import FitWarning, SteeredModelForCausalLM, evaluate_choices, fit_icv
from hf_icv.fit.choices import answers_of
from hf_icv.fit.examples import check_pairs
from tests.support.tiny import PAIRS, assert_close, make_tokenizer

from_demonstrations = SteeredModelForCausalLM.from_demonstrations


def questions(numbers):
    return [(f"{n} {'zzzz' if n % 3 else 'aaaa'}", *(("(N)", "(Y)") if n % 3 else ("(Y)", "(N)"))) for n in numbers]


@pytest.mark.parametrize(
    ("pairs", "answers"),
    [
        (questions(range(4)), ["(N)", "(Y)", "(Y)", "(N)"]),
        ([(f"Q{n}? Answer: {'AB'[n % 2]}", f"Q{n}? Answer: {'BA'[n % 2]}") for n in range(4)], list("BABA")),
        ([(f"Q{n}?", " No", " Yes") for n in range(4)], ["Yes"] * 4),
        ([(f"Soup {n} was bad.", f"Soup {n} was good.") for n in range(8)], None),
        ([(f"Q{n}?", f"It is {n}.", f"It is {n}!") for n in range(8)], None),
        ([(f"Q{n}?", f"It is {n}.", f"It is {n}. Arr!") for n in range(8)], None),
        ([(f"Q{n}?", "I disagree", "I agree") for n in range(4)], ["agree"] * 4),
        (
            [*questions(range(8)), ("Q?", "(y).", "(n)."), ("Q?", "(Y)", "(C)")],
            ["(N)", "(Y)", "(Y)"] * 2 + ["(N)", "(Y)", "(N)", "(N)"],
        ),
        ([(f"Soup {n} was bad.", f"Soup {n} was {'good' if n else 'great'}.") for n in range(8)], None),
        (PAIRS, None),
    ],
)
def test_two_choices_are_told_from_a_style(pairs, answers):
    assert answers_of(check_pairs(pairs)) == answers


def test_a_mean_is_read_at_the_choice_and_balanced_over_the_answers(model):
    tokenizer, pairs = make_tokenizer(chat=True), questions(range(6))

    def read(prompt, reply):
        ids = tokenizer([f"<s><user>{prompt}</s> <assistant>{reply[:2]}"], return_tensors="pt").input_ids
        return model(ids, output_hidden_states=True).hidden_states[2][0, -1]

    shifts = torch.stack([read(prompt, target) - read(prompt, source) for prompt, source, target in pairs])
    expected = (shifts[[0, 3]].mean(dim=0) + shifts[[1, 2, 4, 5]].mean(dim=0)) / 2
    assert_close(fit_icv(model, tokenizer, pairs).directions[1], expected)


@pytest.mark.heavy
@pytest.mark.filterwarnings("error::hf_icv.FitWarning")
def test_by_default_both_signs_are_learnt_for_both_answers(model):
    """On its own questions, since a random model has no trait that could carry over to others."""
    tokenizer = make_tokenizer(chat=True)
    with pytest.warns(FitWarning, match="Only 12 questions"):
        steered = from_demonstrations(model, tokenizer, questions(range(12)), layers=[0, 1, 2])
    assert steered.steering_config["default"].recipe.method == "choices"
    low, _, high, *_ = evaluate_choices(steered, tokenizer, questions(range(12))).results
    assert all(high.by_answer[answer] > low.by_answer[answer] + 0.2 for answer in ("(N)", "(Y)"))


def test_one_answer_for_every_question_gets_a_warning(model, tokenizer):
    with pytest.warns(FitWarning, match="only a leaning"):
        from_demonstrations(model, tokenizer, [(f"Q{n}?", "No", "Yes") for n in range(4)], method="mean")


def test_other_pairs_are_refused(model, tokenizer):
    with pytest.raises(ValueError, match="same few short answers"):
        from_demonstrations(model, tokenizer, PAIRS, method="choices")


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore::hf_icv.FitWarning")
def test_other_texts_are_kept_nearer_to_the_base_models(model, monkeypatch):
    def kl():
        steered = from_demonstrations(model, make_tokenizer(chat=True), questions(range(12)), layers=[0, 1, 2])
        return steered.steering_config["default"].kl

    monkeypatch.setattr("hf_icv.fit.methods.choices._STEPS", 16)
    kept = kl()
    monkeypatch.setattr("hf_icv.fit.methods.choices._KEEPING", 0.0)
    assert kept < kl() / 2
