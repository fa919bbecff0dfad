"""A concept that even a random model can see: a run of sevens somewhere among letters."""

import random

import torch

from hf_icv import fit_concept_probe


def texts_and_labels(count, seed=0):
    generator, texts = random.Random(seed), []
    for index in range(count):
        before, after = ("".join(generator.choices("abcdefgh ", k=generator.randint(3, 9))) for _ in range(2))
        texts.append(f"a{before}{'7777' if index % 2 else 'abcd'}{after}.")
    return texts, [index % 2 for index in range(count)]


def as_chat(text, system=None):
    return [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": text}]


def fit_digits(model, tokenizer):
    return fit_concept_probe(model, tokenizer, *texts_and_labels(80), name="digits")


def forcing(tokenizer, replies):
    """A logits processor that makes each row write its reply."""
    steps = iter(tokenizer(replies, return_tensors="pt", add_special_tokens=False).input_ids.T)
    return lambda ids, scores: torch.full_like(scores, -torch.inf).scatter(1, next(steps)[:, None], 0)


def scores_so_far(probe, model, tokenizer, question, reply, turns="last"):
    """The score of each beginning of the reply, which has one token a character."""
    chats = [[*as_chat(question), {"role": "assistant", "content": reply[: end + 1]}] for end in range(len(reply))]
    return probe.score(model, tokenizer, chats, turns=turns)
