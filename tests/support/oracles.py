"""The definitions, written naively in float64 and sharing no code with the library."""

import copy

import numpy as np
import torch


def block_outputs(model, ids):
    """[blocks, tokens, hidden] of a Llama, from `hidden_states` with the final norm taken out."""
    model = copy.deepcopy(model).double()
    model.model.norm = torch.nn.Identity()
    with torch.no_grad():
        return torch.cat(model(torch.tensor([ids]), output_hidden_states=True).hidden_states[1:]).numpy()


def apply_rule(rule, h, terms):
    """One activation vector under (λ, v) terms."""
    norm = np.linalg.norm
    if rule == "remove":
        left = np.eye(len(h))  # what the earlier terms have left of any direction
        for strength, v, *_ in terms:
            u = left @ v / norm(left @ v)
            h, left = h - strength * (h @ u) * u, left - np.clip(strength, 0, 1) * np.outer(u, u @ left)
        return h
    if rule == "cap":
        for strength, v, ceiling in terms:
            h = h - strength * max(h @ v / norm(v) - ceiling, 0) * v / norm(v)
        return h
    if rule == "mlp":
        turned = h / norm(h)
        for strength, v in terms:
            if norm(v) > 0:
                v = v if strength >= 0 else -v
                cosine = h @ v / norm(h) / norm(v)
                turned = turned + abs(strength) * (1 + max(0, -cosine)) * v / norm(v)
        return norm(h) * turned / norm(turned)
    shifted = h + sum(strength * v for strength, v in terms)
    return shifted if rule == "add" else shifted * norm(h) / norm(shifted)


def steered_logits(model, ids, rule, terms_at):
    """A Llama's logits for one sequence. `terms_at(block, position)` gives the (λ, v) terms there."""
    model = copy.deepcopy(model).double()

    def edit(block):
        def hook(module, args, output):
            rows = [apply_rule(rule, h.numpy(), terms_at(block, place)) for place, h in enumerate(output[0])]
            return torch.tensor(np.array(rows))[None]

        return hook

    for index, block in enumerate(model.model.layers):
        (block.mlp if rule == "mlp" else block).register_forward_hook(edit(index))
    with torch.no_grad():
        return model(ids[None]).logits[0]


def vincs_terms(x, labels=None):
    """V, I, C and S of x[example, template, choice]."""
    x = np.asarray(x, dtype=np.float64)
    n, k, _, d = x.shape
    negative, positive = x[:, :, 0].mean(axis=1), x[:, :, 1].mean(axis=1)
    joint = np.cov(np.hstack([positive, negative]), rowvar=False)
    variance = (joint[:d, :d] + joint[d:, d:]) / 2
    covariance = (joint[:d, d:] + joint[d:, :d]) / 2
    invariance, supervision = np.zeros((d, d)), np.zeros((d, d))
    if k > 1:
        invariance = np.mean([np.cov(x[i, :, c], rowvar=False) for i in range(n) for c in (0, 1)], axis=0)
    if labels is not None:
        known = [i for i in range(n) if labels[i] in (0, 1)]
        true = np.mean([positive[i] if labels[i] else negative[i] for i in known], axis=0)
        false = np.mean([negative[i] if labels[i] else positive[i] for i in known], axis=0)
        supervision = np.outer(true - false, true - false) / 2
    return variance, invariance, covariance, supervision


def vincs_matrix(terms, weights):
    (variance, invariance, covariance, supervision), (alpha, beta, gamma, sigma) = terms, weights
    return alpha * variance - beta * invariance - gamma * covariance + sigma * supervision


def top_eigenvector(matrix):
    return np.linalg.eigh(matrix)[1][:, -1]


def cosine(first, second):
    first, second = (np.asarray(vector, dtype=np.float64) for vector in (first, second))
    return first @ second / np.linalg.norm(first) / np.linalg.norm(second)
