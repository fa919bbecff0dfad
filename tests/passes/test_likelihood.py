import pytest
import torch

from hf_icv import ExponentialDecay, SteeredModelForCausalLM, fit_icv
from hf_icv.fit.training import training
from hf_icv.interventions.shifts import Add
from hf_icv.passes.runner import Runner
from hf_icv.runtime.plan import Edit
from hf_icv.runtime.settings import Settings
from hf_icv.tokens.encoding import Encoded
from tests.support.limits import logits_at_once
from tests.support.tiny import VOCABULARY, WIDTH, assert_close, make_model, make_tokenizer

TEXTS = [Encoded(tuple(range(10, 33)), 4), Encoded(tuple(range(50, 65)), 9)]


@pytest.mark.parametrize("keep", ["target", "best", "seen", "all"])
@pytest.mark.parametrize(
    "make",
    [make_model, lambda: make_model("gemma2", head_dim=8, final_logit_softcapping=1.5), lambda: make_model("cohere")],
    ids=["plain", "capped", "scaled"],
)
def test_logits_in_parts_give_the_likelihood_and_the_gradient_of_a_plain_pass(make, keep):
    model, v = make(), torch.randn(WIDTH, generator=torch.Generator().manual_seed(0)).requires_grad_()
    with logits_at_once(5 * len(VOCABULARY)), training(Runner(model)) as predictor, torch.enable_grad():
        edit = Edit(Settings(rule="add", decay=ExponentialDecay(0.9)), Add([1], directions=v[None]), [1], torch.ones(1))
        actual = sum(text.of_targets().sum() for text in predictor.predict_each(TEXTS, edit, keep))
        (slope,) = torch.autograd.grad(actual, v)

    expected = 0
    for ids, start, _ in TEXTS:
        lambdas = 0.9 ** (torch.arange(len(ids)) - start + 1).clamp_min(0)[:, None]
        with model.model.layers[1].register_forward_hook(lambda _, __, h, lambdas=lambdas: h + lambdas * v):
            log_probs = model(torch.tensor([ids])).logits[0].log_softmax(dim=-1)
        expected += sum(log_probs[place - 1, ids[place]] for place in range(start, len(ids)))
    assert_close(actual, expected)
    assert_close(slope, torch.autograd.grad(expected, v)[0])


@pytest.mark.filterwarnings("ignore:Only .* practice")
@pytest.mark.parametrize("method", ["practice", "preference"])
@pytest.mark.heavy
def test_a_fit_neither_makes_nor_keeps_the_logits_of_a_whole_reply(method):
    vocabulary, made, kept = 3001, [], []
    model, tokenizer = make_model(vocab_size=vocabulary), make_tokenizer(chat=True)
    model.lm_head.register_forward_hook(lambda _, __, logits: made.append(logits.numel() // vocabulary))
    pairs = [("Well?", "ab " * 50, "AB " * 50)]

    def note(tensor):
        if tensor.ndim == 2 and tensor.shape[1] == vocabulary and tensor.is_contiguous():
            kept.append(len(tensor))
        return tensor

    def take(tensor):
        assert sum(kept) <= 2 * 40
        kept.clear()
        return tensor

    with logits_at_once(40 * vocabulary), torch.autograd.graph.saved_tensors_hooks(note, take):
        if method == "practice":
            SteeredModelForCausalLM.from_demonstrations(model, tokenizer, pairs, prompts=["Hi"])
        else:
            fit_icv(model, tokenizer, pairs, method=method)
    assert max(made) == 40
