import json
import math
import re
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from huggingface_hub import ModelCard
from scipy.stats import binomtest
from transformers import AutoConfig, AutoModelForSequenceClassification, pipeline

from hf_icv import SteeredModelForCausalLM, SteeringConfig, SteeringVector, evaluate
from hf_icv.cli.app import main
from hf_icv.evaluation.baselines import few_shot
from hf_icv.evaluation.judges import make_judge
from hf_icv.evaluation.scoring import Scorer
from hf_icv.fit.examples import LEAD_IN, check_pairs
from hf_icv.passes.runner import Runner
from hf_icv.tokens.encoding import Encoded
from hf_icv.tokens.prompts import instructed
from tests.support.tiny import PAIRS, generate, make_tokenizer, steer

PROMPTS = ["The soup", "Hi", "abc abc", "Once", "<b>|x|</b>"]
QUICK = {"max_new_tokens": 8, "temperature": 0}


def has_z(text):
    return "z" in text


@pytest.fixture
def towards_z(saved_model, tokenizer):
    direction = saved_model.lm_head.weight[tokenizer.convert_tokens_to_ids("z")]
    return SteeredModelForCausalLM(saved_model, SteeringConfig(scale=8, rule="add"), SteeringVector({2: direction}))


def log_p(model, tokenizer, context, text, **options):
    ids = tokenizer([context + text], return_tensors="pt").input_ids
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(context), -100)
    return -model(ids, labels=labels, **options).loss.item() * len(text)


def test_the_figures_are_those_of_plain_generation(towards_z, tokenizer):
    report = evaluate(towards_z, tokenizer, PROMPTS, judge=has_z, strengths=[3, -1, 1], **QUICK)
    for strength in (0, -1, 1, 3):
        texts, perplexities = [], []
        for prompt in PROMPTS:
            ids = generate(towards_z, tokenizer([prompt], return_tensors="pt"), 8, steering_strength=strength)[0]
            labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)
            perplexities.append(math.exp(towards_z.get_base_model()(ids, labels=labels).loss.item()))
            texts.append(tokenizer.decode(ids[0, -8:], skip_special_tokens=True))
        result, interval = report.at(strength), binomtest(sum(map(has_z, texts)), 5).proportion_ci(method="wilson")
        assert [sample.text for sample in result.samples] == texts
        assert result.perplexity == pytest.approx(sorted(perplexities)[2], rel=1e-3)
        assert (result.attribute.low, result.attribute.high) == pytest.approx(tuple(interval), abs=1e-6)
    assert report.at(3).attribute.value == 1 > report.at(0).attribute.value
    assert report.at(3).kl > report.at(1).kl > report.at(0).kl == 0


def test_a_clean_success_needs_every_check(model, tokenizer):
    prompt = tuple(tokenizer("Hi").input_ids)
    texts = {"zabcdefg": (), "abcdefgh": ("attribute",), "zzzzzzzz": ("varied",), "z#cdefgh": ("on_topic",)}
    outputs = [Encoded(prompt + tuple(tokenizer(text).input_ids), 2) for text in texts]
    perplexity = math.exp(-log_p(model, tokenizer, "Hi", "zabcdefg") / 8)

    def score(usual):
        judge, topic = make_judge(has_z, None), lambda question, reply: "#" not in reply
        return Scorer(Runner(model), tokenizer, [prompt] * 4, ["Hi"] * 4, usual, judge, topic).score("", 1.0, outputs)

    assert [sample.faults for sample in score(1e9).samples] == list(texts.values())
    assert score(1e9).clean.value == 0.25
    assert [score(perplexity / ratio).samples[0].faults for ratio in (2.9, 3.1)] == [(), ("fluent",)]


@pytest.mark.heavy
def test_without_a_judge_held_out_pairs_give_the_gain_and_the_random_vector_has_equal_kl(model, tokenizer):
    steered = steer(model, seed=1, strength=0.2)
    report = evaluate(steered, tokenizer, PROMPTS, pairs=PAIRS, demonstrations=PAIRS, instruction="Smile.", **QUICK)

    def margin(strength):
        scores = [
            log_p(steered, tokenizer, f"{LEAD_IN} ", text, steering_strength=strength) / len(text)
            for pair in PAIRS
            for text in pair
        ]
        return (sum(scores[1::2]) - sum(scores[::2])) / len(PAIRS)

    assert report.at(1).clean is None
    assert report.at(1.5).gain.value == pytest.approx(margin(1.5) - margin(0), abs=1e-3)
    assert [result.name for result in report.results[-3:]] == ["few-shot prompt", "instruction", "random vector"]
    assert report.results[-1].kl == pytest.approx(report.at(1).kl, rel=0.03)
    assert report.results[-1].samples != report.at(1).samples


def test_the_baselines_put_their_words_where_the_model_reads_them():
    shots = check_pairs([("Q", "bad", "good")])
    system, user = {"role": "system", "content": "S"}, {"role": "user", "content": "U"}
    assert instructed("Once", "Smile.", chat=False) == "Smile.\n\nOnce"
    assert instructed([system, user], "Smile.", chat=True) == [system, {"role": "user", "content": "U\n\nSmile."}]
    assert few_shot("Once", shots, chat=False) == "Q good\nOnce"
    assert [turn["content"] for turn in few_shot([system, user], shots, chat=True)] == ["S", "Q", "good", "U"]


def test_chat_replies_are_checked_against_their_own_question(model):
    report = evaluate(
        steer(model),
        make_tokenizer(chat=True),
        PROMPTS,
        chat=True,
        topic=lambda asked, _: asked == "Hi",
        side_effects=False,
        **QUICK,
    )
    assert ["on_topic" not in sample.faults for sample in report.at(1).samples] == [p == "Hi" for p in PROMPTS]


def test_a_classifier_judges_by_its_label(tokenizer, base_folder):
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(base_folder, id2label={0: "SAD", 1: "GLAD"})
    classifier = pipeline(
        "text-classification", AutoModelForSequenceClassification.from_config(config).eval(), tokenizer=tokenizer
    )
    texts = [text for pair in PAIRS for text in pair]
    expected = [verdict["label"] == "GLAD" for verdict in classifier(texts)]
    assert set(expected) == {True, False}
    assert make_judge(classifier, "glad").decide(texts) == expected
    with pytest.raises(ValueError, match="SAD"):
        make_judge(classifier, "happy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strengths": [math.nan]}, "finite"),
        ({"judge": lambda text: "yes"}, "bool or a probability"),
        ({"expected": ["a"]}, "each of the 5 prompts"),
        ({"expected": ["a", "b", "(", "d", "e"]}, r"expected\[2\] is '\(', which is not a regular"),
        ({"chat": True}, "chat template"),
        ({"max_new_tokens": 300}, "context holds"),
    ],
)
def test_bad_input_is_named(model, tokenizer, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate(steer(model), tokenizer, PROMPTS, **options)


@pytest.mark.heavy
def test_the_card_carries_the_evidence_and_samples_only_on_request(towards_z, tokenizer, tmp_path):
    report = evaluate(towards_z, tokenizer, PROMPTS[::-1], judge=has_z, **QUICK)
    for samples in (False, True):
        towards_z.attach_evaluation(report, samples=samples)
        towards_z.save_pretrained(tmp_path)
        card = ModelCard.load(tmp_path / "README.md")
        assert ("abc abc" in card.text + (tmp_path / "config.json").read_text()) == samples
    assert "<b>" not in card.text
    assert f"| strength 1 | {report.at(1).clean} |" in card.text
    assert (tmp_path / "hf_icv_evaluation.png").read_bytes().startswith(b"\x89PNG")
    metrics = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert metrics["clean_success"] == report.at(1).clean.value


@pytest.mark.heavy
def test_evidence_does_not_outlive_the_adapter_that_it_measured(towards_z, tokenizer, tmp_path):
    report = evaluate(towards_z, tokenizer, PROMPTS, judge=has_z, **QUICK)
    towards_z.attach_evaluation(report)
    towards_z.save_pretrained(tmp_path)
    loaded = SteeredModelForCausalLM.from_pretrained(tmp_path, strength=2)
    with pytest.raises(ValueError, match="other settings"):
        loaded.attach_evaluation(report)
    loaded.save_pretrained(tmp_path)
    _, header, body = (tmp_path / "README.md").read_text().split("---\n", 2)
    assert "model-index" not in yaml.safe_load(header)
    assert "Evaluation" not in body


@pytest.mark.parametrize("as_json", [True, False])
@pytest.mark.heavy
def test_the_command_gives_the_librarys_report(towards_z, tokenizer, tmp_path, monkeypatch, capsys, as_json):
    monkeypatch.chdir(tmp_path)
    towards_z.save_pretrained("a")
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    Path("pairs.json").write_text(json.dumps([{"source": source, "target": target} for source, target in PAIRS]))
    command = "evaluate a --prompts prompts.txt --pairs pairs.json -s 1 --max-new-tokens 8 --plot s.svg --update-card"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(command.split() + ["--json"] * as_json)
    shown = capsys.readouterr().out
    expected = evaluate(towards_z, tokenizer, PROMPTS, pairs=PAIRS, strengths=[1], max_new_tokens=8)
    assert (
        json.loads(shown) == json.loads(expected.to_json()) if as_json else f"{expected.at(1).perplexity:.1f}" in shown
    )
    assert "<svg" in Path("s.svg").read_text()
    assert str(expected.at(1).gain) in Path("a/README.md").read_text()


def test_a_random_baseline_out_of_reach_costs_no_other_result(towards_z, tokenizer):
    """Under the norm rule, no random direction moves the logits as far as one word's own does."""
    config = towards_z.steering_config["default"]
    config.rule, config.scale = "norm", 1000
    report = evaluate(towards_z, tokenizer, PROMPTS, strengths=torch.tensor([1.0, 2.0]), **QUICK)
    assert [result.strength for result in report.results] == [0, 1, 2]
    assert "that baseline is missing" in str(report)


def test_a_clean_success_must_match_what_is_expected_in_any_case(towards_z, tokenizer):
    expected = ["Z", re.compile("Z{3}"), "z", "never", "z"]
    report = evaluate(towards_z, tokenizer, PROMPTS, judge=has_z, expected=expected, strengths=[3], **QUICK)
    lost = ["keeps_answer" in sample.faults for sample in report.at(3).samples]
    assert lost == [False, True, False, True, False]
    assert report.at(3).keeps_answer.value == 0.6
    assert "Keeps the answer" in str(report)


@pytest.mark.heavy
def test_in_chat_the_unsteered_reply_stands_in_for_the_answer(model):
    options = {"chat": True, "topic": False, "strengths": [1e-6, 30], "max_new_tokens": 30}
    report = evaluate(steer(model), make_tokenizer(chat=True), PROMPTS, side_effects=False, **options)
    assert report.at(0).keeps_answer.value == report.at(1e-6).keeps_answer.value == 1
    assert report.at(30).keeps_answer.value < 0.5


def test_the_command_reads_what_is_expected_from_a_column(towards_z, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    towards_z.save_pretrained("a")
    Path("asked.csv").write_text("prompt,answer\nHi,z\nOnce,never\n")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(shlex.split("evaluate a --prompts asked.csv --expected answer -s 3 --max-new-tokens 8 --json"))
    assert json.loads(capsys.readouterr().out)["results"][1]["keeps_answer"]["value"] == 0.5


@pytest.mark.heavy
def test_a_chat_reply_that_is_less_likely_than_the_greedy_one_is_still_fluent(model):
    options = {"chat": True, "topic": False, "strengths": [0.3, 0.5, 0.7, 1], "max_new_tokens": 12}
    report = evaluate(steer(model), make_tokenizer(chat=True), PROMPTS, side_effects=False, **options)
    odd = [result for result in report.results if result.perplexity > 3 * report.at(0).perplexity]
    assert max(result.fluent.value for result in odd) > 0.6
