import copy

import numpy as np
import pytest
import torch
from transformers import AutoModel

from hf_icv import SteeredModelForCausalLM, SteeringConfig, fit_icv
from hf_icv.fit.examples import LEAD_IN
from tests.support.oracles import block_outputs
from tests.support.tiny import PAIRS, VOCABULARY, assert_close, make_model, make_tokenizer, make_vector


def stacked(vector):
    return torch.stack(list(vector.directions.values()))


def reading(model, text, read, context=()):
    if read == "mean" and not context:  # the first position is never read
        context = f"{LEAD_IN} "
    own = [VOCABULARY[char] for char in text]
    outputs = block_outputs(model, [VOCABULARY[token] for token in context] + own)
    return outputs[:, -1] if read == "last" else outputs[:, -len(own) :].mean(axis=1)


def differences(model, read, context=()):
    return np.array([reading(model, y, read, context) - reading(model, x, read, context) for x, y in PAIRS])


@pytest.mark.parametrize("read", ["last", "mean"])
def test_mean_is_the_mean_difference(model, tokenizer, read):
    vector = fit_icv(model, tokenizer, PAIRS, method="mean", read=read)
    assert_close(stacked(vector), torch.tensor(differences(model, read).mean(axis=0)))


@pytest.mark.parametrize("read", ["last", "mean"])
@pytest.mark.parametrize("layers", [[0, 1, 2], [0, 2]])
def test_pca_is_the_uncentred_top_singular_vector_in_natural_units(model, tokenizer, read, layers):
    rows = differences(model, read)[:, layers].reshape(len(PAIRS), -1)
    top = np.linalg.svd(rows)[2][0]
    vector = fit_icv(model, tokenizer, PAIRS, method="pca", read=read, layers=layers)
    assert_close(stacked(vector).flatten(), torch.tensor(top * (rows @ top).mean()))


def test_pca_of_one_pair_is_its_difference(model, tokenizer):
    vector = fit_icv(model, tokenizer, PAIRS[:1], method="pca", read="last")
    assert_close(stacked(vector), torch.tensor(differences(model, "last")[0]))


@pytest.mark.parametrize("read", ["last", "mean"])
@pytest.mark.parametrize(
    ("options", "prompt", "context"),
    [
        ({"bos": True, "eos": True}, None, ["<s>"]),
        ({"bos": True, "eos": True}, "Say: No", ["<s>", *"Say: No "]),
        ({"chat": True, "bos": True}, "Say: No", ["<s>", "<user>", *"Say: No", "</s>", " ", "<assistant>"]),
        (
            {"chat": True},
            [{"role": "system", "content": "A"}, {"role": "user", "content": "B"}],
            ["<s>", "<system>", "A", "</s>", " ", "<user>", "B", "</s>", " ", "<assistant>"],
        ),
    ],
)
def test_prompts_and_markers_are_context_and_are_not_read(model, read, options, prompt, context):
    vector = fit_icv(model, make_tokenizer(**options), [(prompt, *pair) for pair in PAIRS], read=read)
    assert_close(stacked(vector), torch.tensor(differences(model, read, context).mean(axis=0)))


def test_unpaired_counts_may_differ(model, tokenizer):
    sources, targets = ["Bad.", "No", "Awful"], ["Lovely day"]
    expected = reading(model, targets[0], "mean") - np.mean([reading(model, x, "mean") for x in sources], axis=0)
    assert_close(
        stacked(fit_icv(model, tokenizer, sources=sources, targets=targets, read="mean")), torch.tensor(expected)
    )


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize(
    ("batch_size", "options"), [(2, {"padding_side": "right"}), (3, {"padding_side": "left"}), (None, {"pad": False})]
)
def test_batching_and_padding_change_nothing(model_type, batch_size, options):
    model = make_model(model_type)
    alone = fit_icv(model, make_tokenizer(), PAIRS, batch_size=1)
    assert_close(stacked(fit_icv(model, make_tokenizer(**options), PAIRS, batch_size=batch_size)), stacked(alone))


def test_pairs_may_be_any_iterable_of_mappings(model, tokenizer):
    rows = ({"target": y, "source": x, "id": 1} for x, y in PAIRS)
    assert fit_icv(model, tokenizer, rows) == fit_icv(model, tokenizer, PAIRS)


def test_the_callers_objects_are_left_as_they_were():
    model, tokenizer = make_model("gpt2"), make_tokenizer(pad=False)
    in_eval_mode = fit_icv(model, tokenizer, PAIRS)
    model.train().transformer.h[0].eval()
    modes, weights = [module.training for module in model.modules()], copy.deepcopy(model.state_dict())

    assert fit_icv(model, tokenizer, PAIRS) == in_eval_mode
    assert [module.training for module in model.modules()] == modes
    assert not any(module._forward_hooks for module in model.modules())
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert (tokenizer.pad_token, tokenizer.padding_side) == (None, "left")


def test_negative_layers_count_from_the_depth(model, tokenizer):
    assert list(fit_icv(model, tokenizer, PAIRS, layers=[-1, 0]).directions) == [0, 2]


def test_a_headless_model_fits_but_is_not_steered(saved_model, base_folder, tokenizer):
    headless = AutoModel.from_pretrained(base_folder)
    assert fit_icv(headless, tokenizer, PAIRS) == fit_icv(saved_model, tokenizer, PAIRS)
    with pytest.raises(ValueError, match=r"AutoModelForCausalLM.*LlamaModel has no language-model head.*get_steered"):
        SteeredModelForCausalLM(headless, SteeringConfig(), make_vector())


def test_progress_is_shown(model, tokenizer, capsys):
    fit_icv(model, tokenizer, PAIRS)
    assert "Reading activations" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pairs": []}, "no demonstrations. Give at least one"),
        ({"pairs": [("a", "b"), ("a", " ")]}, r"target of pairs\[1\] is empty. Give it a text"),
        ({"pairs": [("a", "a"), ("b", "b")]}, "Every source is equal to its target"),
        ({"pairs": [("é", "è")]}, "same tokens"),
        ({"pairs": [("a", "b" * 257)]}, "257 tokens long, but the model's context holds 256. Shorten"),
        ({"pairs": ["ab", "cd"]}, r"pairs\[0\] is 'ab'"),
        ({"pairs": [{"before": "a", "after": "b"}]}, "Rename them"),
        ({"pairs": [([{"role": "user", "content": "Hi"}], "a", "b")]}, "no chat template"),
        ({"pairs": PAIRS, "layers": [3]}, "Layer 3 is out of range.*Use 0 to 2"),
        ({"pairs": PAIRS, "layers": [-4]}, "Layer -4 is out of range"),
        ({"pairs": PAIRS, "layers": []}, "layers is empty"),
        ({"pairs": PAIRS, "method": "svd"}, "method must be one of"),
        ({"pairs": PAIRS, "batch_size": 0}, "batch_size must be"),
        ({"sources": ["a"]}, "both sources= and targets="),
        ({"sources": [], "targets": ["a"]}, "no demonstrations in sources"),
        ({"sources": ["a", "b"], "targets": ["b", "a"]}, "same texts"),
        ({"sources": ["a"], "targets": ["b"], "method": "pca"}, "needs pairs"),
    ],
)
def test_bad_input_is_named(model, tokenizer, arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_icv(model, tokenizer, **arguments)


def test_an_overflow_names_the_block_and_suggests_bfloat16(model, tokenizer):
    model.model.layers[1].mlp.down_proj.weight.data *= 5e4
    with pytest.raises(ValueError, match=r"Block 1 gave non-finite activations.*bfloat16"):
        fit_icv(model.half(), tokenizer, PAIRS)


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_one_feature_that_is_not_finite_names_its_block(model, tokenizer, value):
    def spoil(module, inputs, output):
        output[..., 3] = float(value)

    model.model.layers[1].mlp.register_forward_hook(spoil)
    with pytest.raises(ValueError, match="Block 1 gave non-finite activations"):
        fit_icv(model, tokenizer, PAIRS)


def test_fitting_on_a_steered_model_is_refused(model, tokenizer):
    with pytest.raises(ValueError, match="steered activations"):
        fit_icv(SteeredModelForCausalLM(model, SteeringConfig(), make_vector()), tokenizer, PAIRS)


def test_another_models_tokenizer_is_named(tokenizer):
    with pytest.raises(ValueError, match="model's own tokenizer"):
        fit_icv(make_model(vocab_size=20), tokenizer, PAIRS)
