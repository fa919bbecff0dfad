"""Count the operators that steering adds, each of which is a kernel launch on a GPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hf_icv import SteeredModelForCausalLM, SteeringConfig
from tests.support.tiny import make_model, make_vector


class _Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += 1
        return op(*args, **kwargs or {})


def _a_token(model):
    def count(tokens):
        with _Counting() as counting:
            model.generate(torch.tensor([[7, 8, 9]]), max_new_tokens=tokens, do_sample=False)
        return counting.count

    count(2)  # any trial that is made once for a model
    return (count(6) - count(2)) / 4


def extra_operators(dtype, **settings):
    """For each steered block and token, and for each token whatever the number of blocks."""
    model = make_model().to(dtype)
    bare = _a_token(model)
    one, three = (
        _a_token(SteeredModelForCausalLM(model, SteeringConfig(**settings), make_vector(layers=range(blocks)))) - bare
        for blocks in (1, 3)
    )
    return (three - one) / 2, one - (three - one) / 2
