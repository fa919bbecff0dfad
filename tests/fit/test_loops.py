import random

import pytest
import torch

from hf_icv import SteeredModelForCausalLM, SteeringConfig
from hf_icv.backbone.workers import ALONE
from hf_icv.fit.loops import with_loops
from hf_icv.fit.training import Group, Imitation
from hf_icv.passes.runner import Runner
from hf_icv.runtime.settings import Settings
from hf_icv.tokens.encoding import Encoded


def reply(seed, length=150):
    return Encoded((1, 2, *random.Random(seed).choices(range(10, 40), k=length)), 2)


@pytest.mark.parametrize("seed", range(10))
def test_a_loop_copies_what_came_just_before_and_the_reply_is_kept_whole(seed):
    text, depths = with_loops(reply(seed), None)
    assert text.context == (1, 2)
    assert tuple(token for token, depth in zip(text.own, depths, strict=True) if not depth) == reply(seed).own
    loops = [(end - depths[end - 1], end) for end in range(1, len(depths)) if depths[end - 1] and not depths[end]]
    assert len(loops) == 3
    for start, end in loops:
        assert text.own[start - 1 : end] == text.own[2 * start - end - 1 : start]
        assert text.own[start] != text.own[end]  # or the same token would be both wanted and shunned


def test_a_short_reply_gets_none_and_a_context_is_kept_to():
    assert with_loops(reply(0, 40), None).text == reply(0, 40)
    text, depths = with_loops(reply(0), 160)
    assert (len(text.ids), len(depths)) == (160, 158)


def test_a_process_with_no_share_of_the_texts_takes_its_steps(model, monkeypatch):
    monkeypatch.setattr(type(ALONE), "share", lambda self, items: [])
    _, losses = Imitation(Settings(rule="add"), seed=0, steps=2).train(
        Runner(model), [1], [Group([reply(0)], 1)], ALONE
    )
    assert losses == [0, 0]


@pytest.mark.heavy
def test_training_makes_a_loops_tokens_less_likely(model):
    text, depths = with_loops(reply(0, 60), None)
    ids, found = torch.tensor([text.ids]), {}
    labels = ids.masked_fill(torch.tensor([[0, 0, *depths]]) == 0, -100)
    for loops in (False, True):
        imitation = Imitation(Settings(rule="low-rank"), seed=0, steps=10, vector_steps=1)
        edit, _ = imitation.train(Runner(model), [1, 2], [Group([reply(0, 60)], 1, loops=loops)], ALONE)
        found[loops] = SteeredModelForCausalLM(model, SteeringConfig(), edit)(ids, labels=labels).loss.item()
    assert found[True] > found[False] + 0.1
