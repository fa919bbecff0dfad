import pytest
import torch

from hf_icv import ExponentialDecay
from hf_icv.passes.generation import continue_greedily
from hf_icv.passes.runner import Runner
from tests.support import zoo
from tests.support.tiny import make_model, steer


@pytest.mark.parametrize(
    ("make", "packs"),
    [
        (make_model, True),
        (lambda: make_model(attn_implementation="eager"), True),
        (lambda: make_model("gpt2"), True),
        (lambda: steer(make_model()), True),
        (lambda: make_model("mistral", sliding_window=16), False),
        (lambda: make_model("bloom"), False),
        (lambda: zoo.build("mamba"), False),
    ],
)
@pytest.mark.heavy
def test_each_prompt_gets_what_generate_gives_it_alone_and_shared_tokens_run_once(make, packs):
    model, generator = make(), torch.Generator().manual_seed(0)
    model.generation_config.eos_token_id = list(range(10, 20))
    prefix, *rests = (torch.randint(7, 100, (n,), generator=generator).tolist() for n in [40, *range(1, 13)])
    prompts = [(*prefix, *rest) for rest in [*rests, rests[0]]]
    expected = [model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0].tolist() for ids in prompts]

    runner, counts = Runner(model, batch_size=7), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    assert [list(text.ids) for text in continue_greedily(runner, prompts, 8, "")] == expected
    assert (sum(counts) < sum(map(len, prompts))) == packs


@pytest.mark.parametrize(
    "make", [lambda: make_model("mistral", sliding_window=16), lambda: steer(make_model(), decay=ExponentialDecay(0.5))]
)
def test_neither_a_window_that_one_prompt_outruns_nor_a_decay_is_lost(make):
    model, prompts = make(), [tuple(range(10, 70)), (90, 91, 92)]
    expected = [model.generate(torch.tensor([ids]), max_new_tokens=8, do_sample=False)[0].tolist() for ids in prompts]
    assert [list(text.ids) for text in continue_greedily(Runner(model), prompts, 8, "")] == expected
