import dataclasses
import warnings

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

from hf_icv import Probe, ProbeConfig, fit_probe
from hf_icv.probes.truth.direct import Direct
from hf_icv.probes.truth.method import Rows
from hf_icv.probes.truth.templates import PLAIN_QUESTION
from tests.support.oracles import block_outputs
from tests.support.splits import held_out
from tests.support.tiny import LABELS, STATEMENTS, VOCABULARY, assert_close, make_tokenizer
from tests.support.watching import inputs_of, texts_in

pytestmark = pytest.mark.filterwarnings("ignore:No layer beats chance", "ignore:.* statements are unfamiliar")


def test_it_is_ridge_regression_on_four_readings_of_the_fitted_statements(model, tokenizer):
    def readings(statement):
        texts = statement[:-1], statement, f"True or false? {statement}", f"True or false? {statement}\nAnswer:"
        return np.concatenate([block_outputs(model, [VOCABULARY[char] for char in text])[1, -1] for text in texts])

    probe = fit_probe(model, tokenizer, STATEMENTS, LABELS)
    fitted = ~held_out(model, tokenizer, STATEMENTS, LABELS, ProbeConfig()).numpy()
    x, count = np.array([readings(statement) for statement in STATEMENTS], dtype=float), fitted.sum()
    x = StandardScaler().fit(x[fitted]).transform(x) * ((count - 1) / count) ** 0.5
    expected = torch.tensor(Ridge(2 * x.shape[1]).fit(x[fitted], np.array(LABELS)[fitted]).predict(x))

    projections = probe.projections(model, tokenizer, STATEMENTS, layer=1)
    assert_close(projections, expected - expected[fitted].mean(), 1e-4)
    scores = probe.score(model, tokenizer, STATEMENTS, layer=1)
    assert torch.equal(scores.argsort(), expected.argsort())
    assert probe.validation.layers[1].auroc == pytest.approx(roc_auc_score(np.array(LABELS)[~fitted], scores[~fitted]))


@pytest.mark.parametrize(
    ("given", "read"), [("0 > 1.", "0 > 1."), ("It is in C#", "It is in C#."), ('He said "no."', 'He said "no."')]
)
def test_a_chat_model_is_read_before_its_answer_and_only_an_open_sentence_gets_a_full_stop(model, given, read):
    tokenizer = make_tokenizer(chat=True)
    probe = fit_probe(model, tokenizer, STATEMENTS[:12], LABELS[:12], config=ProbeConfig(layers=[0]))
    passes = inputs_of(model)
    probe.score(model, tokenizer, [given], batch_size=1)
    question = f"<s><user>Is this statement true? Answer Yes or No.\n\n{read}"
    assert texts_in(passes, tokenizer) == {read[:-1], read, question, f"{question}</s> <assistant>"}


def test_a_full_stop_and_outer_spaces_change_nothing(model, tokenizer):
    scores = fit_probe(model, tokenizer, STATEMENTS, LABELS).score(model, tokenizer, ["1 > 2.", "1 > 2", " 1 > 2.\n"])
    assert_close(scores, scores[:1].expand(3), 1e-6)


def test_few_are_confidently_wrong_even_in_the_hardest_kind():
    generator = torch.Generator().manual_seed(0)
    labels, gaps = (torch.arange(6000) % 2).double(), torch.tensor([1.5, 4.0, 4.0]).repeat(2000)
    x = torch.randn(6000, 2, 2, 2, generator=generator) + ((labels - 0.5) * gaps / 8**0.5).view(-1, 1, 1, 1).float()
    x, none, direct = x.flatten(1, 2), torch.zeros(600, dtype=torch.bool), Direct((PLAIN_QUESTION,), False)
    readout, unseen, _ = direct.fit_layer(x[:600], Rows(labels[:600], True, none, none, none), ProbeConfig())
    errors = (direct.log_odds(readout.cautious(unseen, labels[:600]), x[600:]).sigmoid() - labels[600:]).abs()
    assert (errors[::3] > 0.8).double().mean() < 0.05
    assert (errors[1::3] < 0.2).double().mean() > 0.7


@pytest.mark.parametrize(
    ("labels", "settings", "method"),
    [
        (LABELS, {}, "direct"),
        ([*LABELS[:20], *[None] * 10], {"seed": 3}, "direct"),
        (None, {"contrast": "answers"}, "vincs"),
        (LABELS, {"supervision": 1}, "vincs"),
        (LABELS, {"erase": ()}, "vincs"),
        (LABELS, {"chat": True}, "vincs"),
        (LABELS, {"templates": "random"}, "vincs"),
        (LABELS, {"method": "direct", "templates": ["A {statement} B", "C {statement} D"]}, "direct"),
    ],
)
@pytest.mark.heavy
def test_the_default_is_direct_unless_contrasts_are_needed_or_asked_for(model, labels, settings, method, tmp_path):
    tokenizer = make_tokenizer(chat=True)
    probe = fit_probe(model, tokenizer, STATEMENTS, labels, config=ProbeConfig(layers=[1], **settings))
    probe.save_pretrained(tmp_path)
    again = fit_probe(model, tokenizer, STATEMENTS, labels, config=Probe.from_pretrained(tmp_path).config)
    assert probe.method == again.method == method
    assert_close(again.score(model, tokenizer, STATEMENTS), probe.score(model, tokenizer, STATEMENTS))


@pytest.mark.parametrize("method", ["direct", "vincs"])
def test_a_question_with_its_answer_is_a_statement(model, tokenizer, method):
    pairs = [(f"What is {n}?", "xxxx" if n % 2 else "oooo") for n in range(40)]
    labels = [n % 2 for n in range(40)]
    with warnings.catch_warnings(action="error", category=UserWarning):
        probe = fit_probe(model, tokenizer, pairs, labels, config=ProbeConfig(method, templates="{statement}"))
    assert roc_auc_score(labels, probe.assess(model, tokenizer, pairs).probability) > 0.95
    mixed = probe.score(
        model, tokenizer, [("What is 7?", "xxxx"), ["What is 7?", "xxxx"], ("What is 8?", "xxxx"), "So."]
    )
    assert mixed[0] == mixed[1] != mixed[2]
    with pytest.raises(ValueError, match=r"statements\[0\] is \('What\?', ''\).*\(question, answer\)"):
        probe.score(model, tokenizer, [("What?", "")])


def test_a_default_probe_can_be_refitted_with_weights_and_scores_clusters(model, tokenizer):
    probe = fit_probe(model, tokenizer, STATEMENTS, LABELS)
    changed = dataclasses.replace(probe.config, supervision=0)
    assert fit_probe(model, tokenizer, STATEMENTS, LABELS, config=changed).config.weights == (1, 2, 1, 0)
    assert probe.config.weights.variance == 1
    assert probe.projections(model, tokenizer, STATEMENTS[:2]).shape == (2,)

    clusters = [[("1 > 2.", "2 > 1."), ("0 > 5.", "5 > 0.")]]
    odds = probe.score(model, tokenizer, ["1 > 2.", "2 > 1.", "0 > 5.", "5 > 0."]).logit()
    assert_close(probe.score(model, tokenizer, clusters).logit(), (odds @ torch.tensor([-1.0, 1, -1, 1]))[None] / 4)
    assert probe.projections(model, tokenizer, clusters).shape == (1, 2, 2)

    alike = [f"{start} {end}" for start in ("The moon is cheese", "Water is wet") for end in ("", "indeed")]
    assert not fit_probe(model, tokenizer, alike, [0, 0, 1, 1]).validation.beats_chance


def test_contrast_pairs_that_were_not_put_in_clusters_are_noticed(model, tokenizer):
    with pytest.raises(ValueError, match="its two texts begin alike"):
        fit_probe(model, tokenizer, [(f"{s} It is false", f"{s} It is true") for s in STATEMENTS], LABELS)
