import json

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoModel, PreTrainedTokenizerFast

from hf_icv import ConceptProbe, Probe, SteeredModelForCausalLM, SteeringConfig, fit_concept_probe
from tests.support.concepts import as_chat, fit_digits, texts_and_labels
from tests.support.oracles import block_outputs, cosine
from tests.support.tiny import VOCABULARY, make_model, make_tokenizer, steer

TEXTS, LABELS = texts_and_labels(40, seed=1)


@pytest.fixture
def tokenizer():
    return make_tokenizer(chat=True)


@pytest.fixture
def probe(digits_probe):
    return digits_probe


@pytest.mark.parametrize("form", [str, as_chat])
def test_a_probe_from_strings_finds_the_concept_in_new_texts_and_chats(model, tokenizer, probe, form):
    scores = probe.score(model, tokenizer, map(form, TEXTS))
    assert probe.validation.beats_chance
    assert roc_auc_score(LABELS, scores) > 0.95
    assert scores[::2].median() < 0.5 < scores[1::2].median()


def test_it_fits_on_chats_and_on_a_headless_model(base_folder, tokenizer):
    headless, (texts, labels) = AutoModel.from_pretrained(base_folder), texts_and_labels(60)
    chats = [[*as_chat("Say it."), {"role": "assistant", "content": text}] for text in texts + TEXTS]
    probe = fit_concept_probe(headless, tokenizer, chats[:60], torch.tensor(labels), name="digits")
    assert roc_auc_score(LABELS, probe.score(headless, tokenizer, chats[60:])) > 0.95


def test_a_text_scores_as_its_highest_span_and_a_span_by_attention(model, tokenizer, probe, tmp_path):
    probe.save_pretrained(tmp_path)
    scalars, tensors = (
        json.loads((tmp_path / "config.json").read_text())["readouts"]["1"],
        load_file(tmp_path / "probe.safetensors"),
    )
    text = "abc def gha bcd efg habc" + "ab 777 cd"
    hidden = torch.as_tensor(block_outputs(model, [VOCABULARY[char] for char in f"\n{text}"])[1, 1:]).double()
    expected = []
    for span in (hidden / hidden.norm(dim=1, keepdim=True)).split(24):
        mean = (span @ tensors["queries.1"].double()).softmax(dim=0) @ span
        expected.append(
            float((scalars["slope"] * mean @ tensors["scorers.1"].double() + scalars["intercept"]).sigmoid())
        )

    pieces, scores = zip(*probe.score_tokens(model, tokenizer, text, layer=1), strict=True)
    assert pieces == tuple(text)
    assert [max(scores[:24]), max(scores[24:])] == pytest.approx(expected, abs=1e-4)
    assert float(probe.score(model, tokenizer, [text, "x" * 50], layer=1)[0]) == pytest.approx(max(expected), abs=1e-4)
    assert max(probe.score_tokens(model, tokenizer, text), key=lambda entry: entry[1])[0] == "7"


@pytest.mark.heavy
def test_it_fits_on_long_texts_in_which_one_span_has_the_concept(model, tokenizer):
    filler = texts_and_labels(400, seed=2)[0][::2]
    texts = [
        " ".join([*filler[n : n + n % 5], text, *filler[n + 5 : n + 7]])
        for n, text in enumerate(texts_and_labels(100)[0])
    ]
    probe = fit_concept_probe(model, tokenizer, texts[:60], [0, 1] * 30, name="digits", layers=[0, 1])
    assert roc_auc_score([0, 1] * 20, probe.score(model, tokenizer, texts[60:])) > 0.95


@pytest.mark.filterwarnings("ignore:No layer beats chance")
@pytest.mark.parametrize("text", ["  two  spaces \n", "naïve 🦜 日本語", "<s> a", "a"])
@pytest.mark.heavy
def test_the_pieces_join_to_the_text_whatever_the_tokens_cut(text):
    backend = ByteLevelBPETokenizer(trim_offsets=True)
    backend.train_from_iterator(["two spaces two spaces"], vocab_size=270, special_tokens=["<s>"], show_progress=False)
    tokenizer, model = PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer), make_model(vocab_size=300)
    scores = fit_digits(model, tokenizer).score_tokens(model, tokenizer, text)
    assert "".join(piece for piece, _ in scores) == text
    assert all(piece and 0 <= score <= 1 for piece, score in scores)


@pytest.mark.heavy
def test_special_tokens_get_no_piece_and_a_chat_is_shown_as_it_is_read(model):
    tokenizer = make_tokenizer(chat=True, bos=True, eos=True)
    probe = fit_digits(model, tokenizer)
    assert [piece for piece, _ in probe.score_tokens(model, tokenizer, "a7")] == ["a", "7"]
    scores = probe.score_tokens(model, tokenizer, as_chat("a7"))
    assert "".join(piece for piece, _ in scores) == "<s><user>a7</s> <assistant>"
    assert max(score for _, score in scores) == pytest.approx(float(probe.score(model, tokenizer, [as_chat("a7")])))


def test_it_reloads_and_its_card_says_what_it_detects(model, tokenizer, tmp_path):
    probe = fit_concept_probe(model, tokenizer, *texts_and_labels(60), name="<b>digits</b> | *7*")
    probe.save_pretrained(tmp_path)
    loaded = ConceptProbe.from_pretrained(tmp_path)
    assert torch.equal(loaded.score(model, tokenizer, TEXTS), probe.score(model, tokenizer, TEXTS))
    assert (loaded.name, loaded.layer, loaded.validation) == (probe.name, probe.layer, probe.validation)
    assert loaded.score(model, tokenizer, []).shape == (0,)
    assert r"Detects **&lt;b&gt;digits&lt;/b&gt; \| \*7\***" in ModelCard.load(tmp_path / "README.md").text
    with pytest.raises(ValueError, match=r"is a concept probe, not a probe. Load it with ConceptProbe"):
        Probe.from_pretrained(tmp_path)


def test_its_vector_points_to_the_concept_and_loads_as_an_adapter(model, probe, prompt, tmp_path):
    def mean(text):
        return torch.as_tensor(block_outputs(model, [VOCABULARY[char] for char in text])[probe.layer]).mean(dim=0)

    means = torch.stack([mean(text) for text in TEXTS])
    assert cosine(probe.as_steering_vector().directions[probe.layer], (means[1::2] - means[::2]).mean(dim=0)) > 0.7
    probe.save_pretrained(tmp_path)
    (steered := steer(model)).load_adapter(tmp_path, "digits")
    steered.set_adapter("digits")
    direct = SteeredModelForCausalLM(model, SteeringConfig(rule="add"), probe.as_steering_vector())
    assert torch.equal(steered(**prompt).logits, direct(**prompt).logits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"texts": "One text."}, "must be a list"),
        ({"texts": as_chat("One chat.")}, "must be a list"),
        ({"texts": [" ", *TEXTS[1:]]}, r"texts\[0\] is neither"),
        ({"texts": ["x" * 300, *TEXTS[1:]]}, r"texts\[0\] is 300 tokens long"),
        ({"texts": [TEXTS[1], *TEXTS[1:]]}, r"texts\[1\] repeats an earlier one with the opposite label"),
        ({"labels": [None, *LABELS[1:]]}, r"labels\[0\] is missing"),
        ({"labels": [1] * 40}, "one class only"),
        ({"labels": [1] * 37 + [0] * 3}, "at least 4"),
        ({"name": " "}, "name must say"),
    ],
)
def test_bad_input_is_named(model, tokenizer, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_concept_probe(model, tokenizer, **{"texts": TEXTS, "labels": LABELS, "name": "digits"} | changes)
