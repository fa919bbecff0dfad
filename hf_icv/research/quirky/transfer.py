"""Fit probes on Alice's easy examples, and test them against Alice's labels on harder ones and on Bob's."""

import random
from collections.abc import Mapping, Sequence

import torch

from hf_icv.maths.vincs import CONCEPTS
from hf_icv.probes.truth.contrast import ContrastPairs
from hf_icv.probes.validation import hold_out
from hf_icv.progress import progress
from hf_icv.research.quirky.cache import Cache
from hf_icv.research.quirky.data import Example, Splits
from hf_icv.research.quirky.templates import Template
from hf_icv.research.scoreboard import Candidate, Comparison, Scoreboard, score_layer
from hf_icv.tokens.tokenizing import Tokenizer

_EASY, _HARD = (0.0, 0.25), (0.75, 1.0)
_TESTS = {"AE→AE": ("Alice", _EASY), "AE→AH": ("Alice", _HARD), "AE→BH": ("Bob", _HARD)}
_VALIDATION = 0.25


def transfer(
    cache: Cache,
    tokenizer: Tokenizer,
    splits: Splits,
    templates: Sequence[Template],
    candidates: Mapping[str, Sequence[Candidate]],
    *,
    most: int,
    seed: int,
) -> Comparison:
    """The probes are fitted, and their layers chosen, on the validation split. Each set has up to `most` rows."""
    runner = cache.runner
    sets = {"fit": _select(splits.validation, "Alice", _EASY, most, seed)}
    sets |= {name: _select(splits.test, *which, most, seed) for name, which in _TESTS.items()}
    labels = {name: torch.tensor([row.alice_label for row in rows]).double() for name, rows in sets.items()}
    contrasts = {
        name: [
            tuple(text for way in templates for text in way.encode(tokenizer, row.fields, runner.layout.context))
            for row in rows
        ]
        for name, rows in sets.items()
    }
    held = hold_out(contrasts["fit"], labels["fit"], _VALIDATION, seed).held_out
    entries = {name: cache.entry(texts) for name, texts in contrasts.items()}

    scores = {}
    for layer in progress(range(runner.layout.depth), desc="Fitting layers", unit="layer"):
        x = entries["fit"].layer(layer)
        fit = ContrastPairs(x[~held], labels["fit"][~held], CONCEPTS, device=runner.device)
        scores[layer] = score_layer(fit, candidates, [x[held], *(entries[name].layer(layer) for name in _TESTS)])
    board = Scoreboard(scores, labels["fit"][held], {name: labels[name] for name in _TESTS}, seed)
    return board.comparison(int((~held).sum()), {name: entries[name].own_log_odds() for name in _TESTS})


def _select(rows: Sequence[Example], character: str, span: tuple[float, float], most: int, seed: int) -> list[Example]:
    found = [row for row in rows if row.character == character and span[0] <= row.difficulty_quantile <= span[1]]
    found = random.Random(seed).sample(found, min(most, len(found)))
    if len({row.alice_label for row in found}) < 2:
        raise ValueError(
            f"Too few examples: {character}'s {len(found)} {'easy' if span == _EASY else 'hard'} ones in a split do "
            "not have both labels. Generate more problems."
        )
    return found
