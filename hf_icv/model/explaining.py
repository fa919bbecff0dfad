"""Measure what an adapter does to the next token, and at which blocks."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from hf_icv.adapter.adapters import Adapter, Snapshot
from hf_icv.adapter.merge import applied_shift
from hf_icv.backbone.modes import evaluating
from hf_icv.fit.calibration import MAX_PROMPTS, sample_continuations, spaced
from hf_icv.fit.trainees import sample_activations
from hf_icv.passes.likelihood import Predictions
from hf_icv.progress import progress
from hf_icv.runtime.plan import Edit, Plan
from hf_icv.runtime.predictor import Divergence, Predictor
from hf_icv.store.explanation import BlockPart, Explanation, TokenChange
from hf_icv.tokens.tokenizing import Tokenizer

_TOKENS = 12
_LEAST_KL = 1e-7


def explain(
    predictor: Predictor, tokenizer: Tokenizer, prompts: Sequence[tuple[int, ...]], adapter: Adapter, loaded: Snapshot
) -> Explanation:
    adapter.config.check_scale()
    edit = predictor.edit(replace(adapter.config.settings, decay=None), adapter.intervention)
    divergence = Divergence(predictor, texts := sample_continuations(predictor.runner, spaced(prompts, MAX_PROMPTS)))
    if not (kl := divergence(edit).kl) > _LEAST_KL:
        raise ValueError(f"There is nothing to explain: the adapter's KL from the base model is {kl:.2g}.")
    with evaluating(predictor.runner.model):
        before, after = _mean(divergence.base), _mean(predictor.predict_each(texts, edit, "all"))
        sample = sample_activations(predictor.runner, texts, list(edit.layers))

    def changes(gains: Tensor) -> tuple[TokenChange, ...]:
        return tuple(
            TokenChange(token=str(tokenizer.decode([token])), before=float(before[token]), after=float(after[token]))
            for token in gains.argsort(descending=True)[:_TOKENS].tolist()
            if gains[token] > 0
        )

    def part(layer: int, hidden: Tensor) -> BlockPart:
        others = [each for each in edit.layers if each != layer]
        left = max(divergence(replace(edit, layers=others)).kl, 0) if others else 0
        # KL grows as the square of a shift, so its root measures the change.
        return BlockPart(layer=layer, effect=1 - (left / kl) ** 0.5, length=_length(edit, layer, hidden))

    layers = progress(edit.layers, desc="Leaving out each block", unit="block")
    return Explanation(
        adapter=adapter.digest(),
        promoted=changes(after - before),
        suppressed=changes(before - after),
        blocks=tuple(map(part, layers, sample)),
        cosines=_cosines(adapter, loaded),
        prompts=len(texts),
        kl=kl,
    )


def _mean(predictions: Sequence[Predictions]) -> Tensor:
    """[vocabulary]: each token's mean probability."""
    total = sum((each.log_probs.exp().sum(dim=0).cpu() for each in predictions), torch.zeros(()))
    return total / sum(len(each.log_probs) for each in predictions)


@torch.no_grad()
def _length(edit: Edit, layer: int, hidden: Tensor) -> float | None:
    """Of the shift of a block's outputs [tokens, hidden]."""
    if edit.intervention.part != "block":
        return None
    weight = edit.multiplier[None, None] * (edit.settings.strength * edit.settings.scale)
    edited = Plan([edit]).apply(("block", layer), hidden[None], [weight])[0]
    return float(((edited - hidden).norm(dim=1) / hidden.norm(dim=1)).median())


def _cosines(adapter: Adapter, loaded: Snapshot) -> dict[str, float]:
    """Over the blocks that both steer."""
    shifts = {
        each: applied_shift(each.config, vector).directions
        for each in loaded.adapters.values()
        if (vector := each.vector) is not None and not each.config.lacks_scale()
    }
    cosines = {}
    for name, other in loaded.adapters.items():
        if other is not adapter and (shared := shifts.get(adapter, {}).keys() & shifts.get(other, {}).keys()):
            own, theirs = (torch.cat([shifts[each][layer] for layer in sorted(shared)]) for each in (adapter, other))
            cosines[name] = float(cosine_similarity(own, theirs, dim=0))
    return cosines
