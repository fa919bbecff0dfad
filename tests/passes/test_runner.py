"""Each fast path equals the plain one, and steps aside where it would not."""

import pytest
import torch

from hf_icv import fit_icv
from hf_icv.passes.capture import capture
from hf_icv.passes.likelihood import log_likelihoods
from hf_icv.passes.runner import Runner
from hf_icv.tokens.encoding import Encoded
from tests.support import zoo
from tests.support.tiny import PAIRS, assert_close, make_model


def branching_texts():
    """Forty texts that share a long prefix and some shorter ones, with a repeat and a text inside another."""
    torch.manual_seed(0)
    prefix = torch.randint(7, 100, (40,)).tolist()
    texts = [Encoded((*prefix, *torch.randint(7, 10, (2 + n % 9,)).tolist()), 40 - n % 2) for n in range(38)]
    return [*texts, texts[0], Encoded(texts[8].ids[:-3], 40)]


def tokens_run(model, texts, **options):
    """The activations, and how many tokens the model was given for them."""
    runner, counts = Runner(model, **options), []
    list(capture(runner, [texts], [0], "last"))  # any trial of packing happens here
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: counts.append(args[0].numel())):
        return torch.cat(list(capture(runner, [texts], [0, runner.layout.depth - 1], "mean"))), sum(counts)


@pytest.mark.parametrize(
    ("make", "packs"),
    [
        (lambda: make_model("llama"), True),
        (lambda: make_model("llama", attn_implementation="eager"), True),
        (lambda: make_model("gpt2"), True),
        (lambda: make_model("mistral", sliding_window=16), False),
        (lambda: make_model("gpt_neo", attention_types=[[["local"], 3]], window_size=100), False),
        (lambda: make_model("bloom"), False),
        (lambda: make_model("mpt"), False),
        (lambda: zoo.build("mamba"), False),
        (lambda: zoo.build("lfm2"), None),
    ],
)
@pytest.mark.heavy
def test_shared_prefixes_are_computed_once_where_that_is_exact(make, packs):
    model, texts = make(), branching_texts()
    (fast, few), (plain, many) = tokens_run(model, texts), tokens_run(model, texts, batch_size=1)
    assert_close(fast, plain)
    assert packs is None or (few < many / 3) == packs


@pytest.mark.parametrize("model_type", ["llama", "bloom"])
def test_log_likelihoods_match_one_text_at_a_time(model_type):
    model, texts = make_model(model_type), [*branching_texts(), Encoded((8, 9, 10), 0)]
    expected = []
    for ids, start, _ in texts:
        log_probs = model(torch.tensor([ids])).logits[0].double().log_softmax(-1)
        expected.append(sum(log_probs[place - 1, ids[place]] for place in range(max(start, 1), len(ids))))
    assert_close(log_likelihoods(Runner(model), texts), torch.stack(expected))


def test_nothing_runs_past_the_deepest_block_wanted(model, tokenizer):
    fit_icv(model, tokenizer, PAIRS)
    ran = []
    for module in (*model.model.layers, model.lm_head):
        module.register_forward_pre_hook(lambda module, _: ran.append(module))
    fit_icv(model, tokenizer, PAIRS, layers=[1])
    assert ran == list(model.model.layers[:2])


@pytest.mark.parametrize("capacity", [120, 10])
@pytest.mark.heavy
def test_batches_shrink_when_memory_runs_out(model, capacity):
    texts = branching_texts()
    expected = tokens_run(model, texts)[0]

    def allocate(module, args):
        if args[0].shape[:2].numel() > capacity:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model.model.layers[0].register_forward_pre_hook(allocate)
    if capacity > 50:
        assert_close(tokens_run(model, texts)[0], expected)
    else:
        with pytest.raises(torch.OutOfMemoryError):
            tokens_run(model, texts)
