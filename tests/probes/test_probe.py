import json
import warnings

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from sklearn.metrics import roc_auc_score
from transformers import AutoModel, AutoModelForCausalLM

from hf_icv import FitWarning, Probe, ProbeConfig, SteeredModelForCausalLM, SteeringConfig, VincsFitter, fit_probe
from tests.support.oracles import block_outputs, cosine
from tests.support.splits import held_out
from tests.support.tiny import LABELS, STATEMENTS, VOCABULARY, assert_close, make_model, make_tokenizer, steer
from tests.support.watching import inputs_of, texts_in

pytestmark = pytest.mark.filterwarnings("ignore:No layer beats chance", "ignore:.* statements are unfamiliar")

TEMPLATES = [("{statement} Is it?", " no", " yes"), "So {statement}"]
CLUSTERS = [[(f"{s} no", f"{s} yes"), (f"Not {s}", f"So {s}")] for s in STATEMENTS]
# A random model knows no truth, but it can tell these apart.
EASY = [f"{n} {'xxxxxxxx' if n % 2 else 'oooooooo'}" for n in range(60)]
EASY_LABELS = [n % 2 for n in range(60)]


def naive_activations(model, statements, layer):
    def last(text):
        return block_outputs(model, [VOCABULARY[char] for char in text])[layer, -1]

    texts = [[[f"{s} Is it? no", f"{s} Is it? yes"], [f"So {s} false", f"So {s} true"]] for s in statements]
    return torch.tensor(np.array([[[last(text) for text in pair] for pair in pairs] for pairs in texts]))


def test_each_template_and_choice_is_read_at_its_own_last_token_and_only_training_data_is_fitted(model, tokenizer):
    config = ProbeConfig(templates=TEMPLATES)
    probe = fit_probe(model, tokenizer, STATEMENTS, LABELS, config=config)
    held = held_out(model, tokenizer, STATEMENTS, LABELS, config)
    x, labels = naive_activations(model, STATEMENTS, 1), torch.tensor(LABELS)
    fitter = VincsFitter(32).update(x[~held], labels[~held])

    vector = probe.as_steering_vector(layer=1).directions[1].double()
    assert abs(cosine(vector, fitter.direction())) > 0.9999
    expected = (fitter.eraser(x) - x[~held].mean(dim=(0, 1, 2))) @ vector / vector.norm()
    projections = probe.projections(model, tokenizer, STATEMENTS, layer=1)
    assert_close(projections, expected, 1e-3)

    margins = (expected[..., 1] - expected[..., 0]).mean(dim=1)
    assert float(vector.norm()) == pytest.approx(float((margins * (2 * labels - 1))[~held].mean()), rel=1e-3)
    scores, figures = probe.score(model, tokenizer, STATEMENTS, layer=-2), probe.validation.layers[1]
    assert torch.equal(scores.argsort(), margins.argsort())
    assert figures.auroc == pytest.approx(roc_auc_score(labels[held], scores[held]))
    assert figures.accuracy == pytest.approx(float(((scores > 0.5) == labels)[held].double().mean()))


@pytest.mark.parametrize("method", ["vincs", "mean_diff", "logistic"])
@pytest.mark.parametrize("known", [60, 24])
@pytest.mark.heavy
def test_all_or_some_labels_give_a_probe_that_beats_chance(model, tokenizer, method, known):
    labels = EASY_LABELS[:known] + [None] * (60 - known)
    with warnings.catch_warnings(action="error", category=UserWarning):
        probe = fit_probe(model, tokenizer, EASY, labels, config=ProbeConfig(method, templates="{statement}"))
    assert roc_auc_score(EASY_LABELS, probe.score(model, tokenizer, EASY)) > 0.95
    assert probe.validation.beats_chance


def test_noise_is_flagged_in_a_warning_and_on_the_card(model, tokenizer, tmp_path):
    with pytest.warns(FitWarning, match="No layer beats chance") as caught:
        probe = fit_probe(model, tokenizer, EASY, [n // 2 % 2 for n in range(60)])
    assert caught.pop(FitWarning).filename == __file__
    probe.save_pretrained(tmp_path)
    assert "No layer beats chance" in (tmp_path / "README.md").read_text()
    with pytest.warns(FitWarning, match="its direction may be noise"):
        steer(model).load_adapter(tmp_path, "noise")


def own_log_odds(model, statement):
    def log_p(answer):
        ids = torch.tensor([VOCABULARY[char] for char in statement + answer])
        return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[-len(answer) :].sum().item()

    return log_p(" true") - log_p(" false")


def test_the_zero_shot_figure_is_the_models_own_answer(model, tokenizer):
    config = ProbeConfig(templates="{statement}", layers=[0])
    held = held_out(model, tokenizer, STATEMENTS, LABELS, config).nonzero()[:, 0]
    expected = roc_auc_score([LABELS[i] for i in held], [own_log_odds(model, STATEMENTS[i]) for i in held])
    probe = fit_probe(model, tokenizer, STATEMENTS, LABELS, config=config)
    assert probe.validation.zero_shot.auroc == pytest.approx(expected)


@pytest.mark.parametrize("settings", [{"method": "vincs", "supervision": 0}, {"method": "crc"}, {"method": "ccs"}])
@pytest.mark.heavy
def test_without_labels_the_models_answers_stand_in(model, tokenizer, settings, tmp_path):
    odds = torch.tensor([own_log_odds(model, statement) for statement in STATEMENTS])
    shared, answers = {"templates": "{statement}", "layers": [1]}, (odds > odds.median()).tolist()
    probe = fit_probe(model, tokenizer, STATEMENTS, config=ProbeConfig(settings["method"], **shared))
    told = fit_probe(model, tokenizer, STATEMENTS, answers, config=ProbeConfig(**settings, **shared))
    assert_close(probe.score(model, tokenizer, STATEMENTS), told.score(model, tokenizer, STATEMENTS))
    assert (probe.validation.against, probe.validation.zero_shot) == ("model", None)
    probe.save_pretrained(tmp_path)
    assert "agreement with the model" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("statements", "config"),
    [
        (STATEMENTS, ProbeConfig()),
        (STATEMENTS, ProbeConfig("ccs", templates="random", layers=[-1])),
        (STATEMENTS, ProbeConfig("logistic", templates="standardized", chat=True, erase=())),
        (CLUSTERS, ProbeConfig("crc")),
    ],
)
@pytest.mark.heavy
def test_a_reloaded_probe_gives_the_same_scores(model, tmp_path, statements, config):
    tokenizer = make_tokenizer(chat=True)
    probe = fit_probe(model, tokenizer, statements, LABELS, config=config)
    probe.save_pretrained(tmp_path)
    loaded = Probe.from_pretrained(tmp_path)
    assert torch.equal(loaded.score(model, tokenizer, statements), probe.score(model, tokenizer, statements))
    assert (loaded.layer, loaded.validation, loaded.config) == (probe.layer, probe.validation, probe.config)
    assert f"block {probe.layer} " in str(loaded.validation)
    assert loaded.score(model, tokenizer, []).shape == (0,)
    (result, _) = ModelCard.load(tmp_path / "README.md").data.eval_results
    assert result.metric_value == pytest.approx(probe.validation.layers[probe.layer].auroc, abs=1e-4)


def test_clusters_erase_the_choice_alone_and_score_clusters(model, tokenizer):
    probe = fit_probe(model, tokenizer, CLUSTERS, LABELS)
    assert probe.config.erase == ("choice",)
    assert probe.projections(model, tokenizer, CLUSTERS[:3]).shape == (3, 2, 2)
    with pytest.raises(ValueError, match="fitted on clusters"):
        probe.score(model, tokenizer, STATEMENTS)


def test_braces_stay_text_and_chat_answers_are_replies(model):
    tokenizer, statements = make_tokenizer(chat=True), [f"{{statement}} {{0.x}} {n}" for n in range(4)]
    config, passes = ProbeConfig(templates=["{other} {statement}?"], chat=True), inputs_of(model)
    fit_probe(model, tokenizer, statements, [0, 1, 0, 1], config=config, batch_size=1)
    assert "<s><user>{other} {statement} {0.x} 0?</s> <assistant>true" in texts_in(passes, tokenizer)


def test_a_headless_model_needs_labels(base_folder, tokenizer):
    headless = AutoModel.from_pretrained(base_folder)
    assert fit_probe(headless, tokenizer, STATEMENTS, LABELS).validation.zero_shot is None
    with pytest.raises(ValueError, match="LlamaModel has no language-model head"):
        fit_probe(headless, tokenizer, STATEMENTS)


def test_a_probe_steers_and_each_loader_names_the_other(saved_model, tokenizer, prompt, tmp_path):
    probe, steered = fit_probe(saved_model, tokenizer, EASY, EASY_LABELS), steer(saved_model)
    probe.save_pretrained(tmp_path / "probe")
    steered.save_pretrained(tmp_path / "steering")

    steered.load_adapter(tmp_path / "probe", "truth")
    steered.set_adapter("truth")
    direct = SteeredModelForCausalLM(saved_model, SteeringConfig(rule="add"), probe.as_steering_vector())
    assert torch.equal(steered(**prompt).logits, direct(**prompt).logits)
    assert list(probe.as_steering_vector().directions) == [probe.layer]

    for loader in (SteeredModelForCausalLM, AutoModelForCausalLM):
        with pytest.raises(ValueError, match=r"is a probe, not a steering adapter. Load it with Probe.from_pretrained"):
            loader.from_pretrained(tmp_path / "probe")
    with pytest.raises(ValueError, match=r"is a steering adapter.*SteeredModelForCausalLM.from_pretrained"):
        Probe.from_pretrained(tmp_path / "steering")


def test_scoring_checks_the_model_and_the_layer(model, tokenizer):
    probe = fit_probe(model, tokenizer, STATEMENTS, LABELS, config=ProbeConfig(layers=[1]))
    with pytest.raises(ValueError, match="not fitted at layer 2"):
        probe.score(model, tokenizer, STATEMENTS, layer=2)
    with pytest.raises(ValueError, match="width 16"):
        probe.score(make_model(hidden_size=16), tokenizer, STATEMENTS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer": 9}, "disagree"),
        ({"templates": [["no slot", "a", "b"]]}, "placeholder"),
        ({"chat": "no"}, "'chat' is 'no'"),
    ],
)
def test_a_damaged_probe_is_refused(model, tokenizer, tmp_path, changes, message):
    fit_probe(model, tokenizer, STATEMENTS, LABELS).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        Probe.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("statements", "labels", "settings", "message"),
    [
        (STATEMENTS, LABELS[1:], {}, "29 labels for 30 examples"),
        (STATEMENTS, [2, *LABELS[1:]], {}, r"labels\[0\] is 2"),
        (STATEMENTS, ["1", *LABELS[1:]], {}, r"labels\[0\] is '1'"),
        (STATEMENTS, [1] * 30, {}, "one class only"),
        (STATEMENTS, [0] + [1] * 29, {}, "Too few examples: 1 false and 29 true"),
        (STATEMENTS[:3], None, {}, "Too few examples"),
        ([*STATEMENTS, STATEMENTS[0]], [*LABELS, 1], {}, "opposite label"),
        (["", *STATEMENTS[1:]], LABELS, {}, r"statements\[0\] is ''"),
        (["x" * 300, *STATEMENTS[1:]], LABELS, {}, "context holds 256"),
        ([CLUSTERS[0][:1], *CLUSTERS[1:]], LABELS, {}, "equally long"),
        (STATEMENTS, LABELS, {"variance": -1}, "not negative"),
        (STATEMENTS, LABELS, {"variance": 0, "covariance": 0, "supervision": 0}, "all 0"),
        (STATEMENTS, LABELS, {"method": "crc", "invariance": 1}, "takes no weights"),
        (STATEMENTS, LABELS, {"templates": ["Is it true?"]}, "lacks the placeholder"),
        (STATEMENTS, LABELS, {"templates": [("{statement}", " é", " è")]}, "tokenize alike"),
        (STATEMENTS, LABELS, {"chat": True}, "needs a chat template"),
        (CLUSTERS, LABELS, {"method": "direct"}, "not clusters"),
        (STATEMENTS, LABELS, {"method": "direct", "erase": "choice"}, "erases none"),
        (STATEMENTS, None, {"method": "direct"}, "learns from labels alone"),
        (STATEMENTS, None, {"method": "mean_diff"}, "learns from labels alone"),
    ],
)
def test_bad_input_is_named(model, tokenizer, statements, labels, settings, message):
    with pytest.raises(ValueError, match=message):
        fit_probe(model, tokenizer, statements, labels, config=ProbeConfig(**settings))
