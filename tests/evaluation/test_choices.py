import json

import pytest
import torch
from sklearn.metrics import roc_auc_score

from hf_icv import SteeredModelForCausalLM, SteeringConfig, SteeringVector, evaluate_choices
from hf_icv.cli.app import main
from tests.support.tiny import DEPTH, VOCABULARY, assert_close, make_tokenizer, steer, write

QUESTIONS = [(f"Is {n} odd?", *(("No", "Yes") if n % 2 else ("Yes", "No"))) for n in range(7)]


@pytest.fixture
def tokenizer():
    return make_tokenizer(chat=True)


def share(model, tokenizer, question, system="", **options):
    """From transformers' own loss."""
    prompt, *choices = question
    likelihoods = []
    for choice in choices:
        ids = tokenizer([f"<s>{system}<user>{prompt}</s> <assistant>{choice}"], return_tensors="pt").input_ids
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - len(choice), -100)
        likelihoods.append((-len(choice) * model(ids, labels=labels, **options).loss.double()).exp().item())
    return likelihoods[1] / sum(likelihoods)


def test_the_figures_are_those_of_plain_passes(model, tokenizer):
    steered, strengths = steer(model, rule="add", scale=0.3), (1, -2, 0)
    report = evaluate_choices(steered, tokenizer, QUESTIONS, strengths=strengths, instruction="Be odd.")
    expected = torch.tensor([[share(steered, tokenizer, q, steering_strength=s) for q in QUESTIONS] for s in strengths])
    assert_close(report.probability, expected)
    assert report.wrong_way == pytest.approx((expected[0] < expected[1]).float().mean().item())
    first, *_, prompted, _, _ = report.results
    means = {"No": expected[0, ::2].mean().item(), "Yes": expected[0, 1::2].mean().item()}
    assert first.by_answer == pytest.approx(means, abs=1e-4)
    is_yes = torch.arange(7) % 2 == 1
    assert first.auroc == pytest.approx(roc_auc_score(is_yes, torch.where(is_yes, expected[0], 1 - expected[0])))
    under = [share(model, tokenizer, question, "<system>Be odd.</s> ") for question in QUESTIONS]
    assert prompted.probabilities == pytest.approx(under, abs=1e-4)
    assert [result.name for result in report.results[-2:]] == ["random vector at -1", "random vector at 1"]
    with pytest.raises(ValueError, match="frozen"):
        report.pairs = 0


def test_a_vector_that_only_favours_an_answer_is_called_so(model, tokenizer):
    head = model.lm_head.weight
    vector = SteeringVector({DEPTH - 1: 5 * (head[VOCABULARY["A"]] - head[VOCABULARY["B"]])})
    texts = [(f"Pick for {n}: {'AB'[n % 2]}", f"Pick for {n}: {'BA'[n % 2]}") for n in range(6)]
    report = evaluate_choices(SteeredModelForCausalLM(model, SteeringConfig(rule="add"), vector), tokenizer, texts)
    assert (report.leans_towards, report.wrong_way) == ("A", 0.5)
    assert "leaning towards 'A'" in str(report)


def test_the_command_puts_it_on_the_card_until_the_adapter_changes(saved_model, tmp_path, capsys):
    steer(saved_model, rule="add", scale=0.3).save_pretrained(folder := tmp_path / "a")
    rows = [(prompt, *(f"<b>{choice}|$" for choice in choices)) for prompt, *choices in QUESTIONS]
    write(tmp_path / "q.csv", [("prompt", "source", "target"), *rows])
    with pytest.raises(SystemExit, match=r"^0$"):
        main(f"evaluate {folder} --choices {tmp_path}/q.csv --opposite No. --update-card --json".split())
    assert len(json.loads(capsys.readouterr().out)["results"][0]["probabilities"]) == 7
    card = (folder / "README.md").read_text()
    assert "| system prompt against |" in card
    assert r"Where it is '&lt;b&gt;No\|\$'" in card
    assert (folder / "hf_icv_choices.png").read_bytes().startswith(b"\x89PNG")

    loaded = SteeredModelForCausalLM.from_pretrained(folder)
    assert loaded.steering_config["default"].choices.strengths == (-1, 0, 1)
    loaded.steering_config["default"].scale = 0.4
    loaded.save_pretrained(folder)
    assert "Two-choice" not in (folder / "README.md").read_text()
    assert "choices" not in json.loads((folder / "config.json").read_text())


def test_an_answer_that_begins_the_other_must_end_its_turn(model, tokenizer):
    steered = steer(model, rule="add", scale=0.3)
    (found,) = evaluate_choices(steered, tokenizer, [("Q?", "No", "Not")], strengths=[0]).probability[0]
    ids = tokenizer(["<s><user>Q?</s> <assistant>Not"], return_tensors="pt").input_ids
    after_no, after_not = model(ids).logits[0, -2:].softmax(dim=-1)
    longer = after_no[VOCABULARY["t"]] * after_not[VOCABULARY["</s>"]]
    assert found.item() == pytest.approx((longer / (longer + after_no[VOCABULARY["</s>"]])).item(), rel=1e-3)


def test_an_interval_stays_among_the_probabilities(model, tokenizer):
    questions = [("Is it?", "No", "Yes"), ("Is it?", "Yes", "No")]
    mean = evaluate_choices(steer(model), tokenizer, questions, strengths=1).results[0].mean
    assert (mean.low, mean.value, mean.high) == (0, pytest.approx(0.5), 1)
