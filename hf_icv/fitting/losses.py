"""Losses on a reply: to write it, and to keep its topic, its variety and its end."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from hf_icv.models.encoding import Encoded

_OPENING_TOKENS = 10  # later tokens can take the topic from the reply itself
_TOPIC, _REPETITION, _ENDING = 4.0, 3.0, 0.2


def misplaced(reply: Encoded, other: Encoded) -> Encoded:
    """The opening of `reply`, after the prompt of `other`."""
    return Encoded(other.context + reply.own[:_OPENING_TOKENS], other.start)


def reply_loss(log_probs: Tensor, tokens: Tensor, misplaced_log_probs: Tensor) -> Tensor:
    """The loss of one target reply, from its [tokens, vocabulary] and the [opening] of its misplaced copy."""
    own = log_probs.gather(1, tokens[:, None])[:, 0]
    # Memorising a reply would raise it after any prompt, so ask for it to be likelier after its own.
    topic = -logsigmoid(0.1 * (own[: len(misplaced_log_probs)].sum() - misplaced_log_probs.sum()))
    return -own.mean() + _TOPIC * topic + _REPETITION * repetition(log_probs, tokens) - _ENDING * own[-1]


def repetition(log_probs: Tensor, tokens: Tensor) -> Tensor:
    """Unlikelihood (Welleck et al., 2019): −Σ log(1 − p) over the earlier tokens that do not come next."""
    same = tokens[:, None] == tokens
    first_use = ~same.tril(-1).any(dim=1)
    wrong_repeats = (~same).tril(-1) & first_use
    return -(torch.log1p(-log_probs[:, tokens].exp().clamp_max(0.999)) * wrong_repeats).sum(dim=1).mean()


def wanted_probabilities(own: Tensor, best: Tensor) -> Tensor:
    """[tokens] from the base model's log-probabilities of a reply's tokens and of its own first choices.

    A token that it would choose anyway should stay as likely as it is, and any other become certain. Asking for
    certainty everywhere would also entrench the model's habits, which another adapter may need to change.
    """
    return torch.where(own == best, own.exp(), 1.0)


def imitation(own: Tensor, wanted: Tensor) -> Tensor:
    """The binary cross-entropy of log-probabilities [tokens] against the `wanted` probabilities, as a mean."""
    return -(wanted * own + (1 - wanted) * torch.log1p(-own.exp().clamp_max(1 - 1e-6))).mean()
