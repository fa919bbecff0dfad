"""From pairs of a statement and its negation to a validated probe, which scores single statements."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Self

import torch
from torch import Tensor

from hf_icv.backbone.core import require_head
from hf_icv.backbone.layout import Layout
from hf_icv.backbone.workers import Workers
from hf_icv.maths.components import centred_in_groups, cluster
from hf_icv.passes.runner import Runner
from hf_icv.probes.readout import Readout, measure
from hf_icv.probes.truth.config import ProbeConfig, settle_method
from hf_icv.probes.truth.direct import Direct
from hf_icv.probes.truth.familiarity import Familiarity
from hf_icv.probes.truth.layers import Activations, Fitted, map_layers, read_layers
from hf_icv.probes.truth.method import check_readable, select
from hf_icv.probes.truth.negation.blocks import AXES, FOLDS, BlockFit, Guides, fit_block
from hf_icv.probes.truth.negation.evidence import Negations
from hf_icv.probes.truth.negation.pairs import Pairs
from hf_icv.probes.truth.negation.teaching import PoorTeacher
from hf_icv.probes.truth.statements import answer_log_odds, encode_contrasts
from hf_icv.probes.truth.templates import check_templates
from hf_icv.probes.validation import Split, Validation, hold_out, validate
from hf_icv.text.copies import families
from hf_icv.tokens.tokenizing import Tokenizer

FEWEST_PAIRS = 24
ENOUGH_LABELS = 20  # to spare some for validation
# Too few groups let the direction tell one way of saying "not" from another. A small one is mostly true or mostly
# false by chance, so erasing many takes some truth away.
_GROUP_SIZE, _SMALLEST_GROUP, _FEWEST_GROUPS, _MOST_GROUPS = 32, 12, 8, 32


def fit_on_negations(
    runner: Runner, tokenizer: Tokenizer, pairs: Pairs, config: ProbeConfig, workers: Workers
) -> Fitted:
    with PairData.read(runner, tokenizer, pairs, config, workers) as data:
        return data.fit(pairs.labels, config)


@dataclass(frozen=True)
class PairData:
    """Pairs, and what a model makes of them."""

    runner: Runner
    workers: Workers
    reader: Direct
    pairs: Pairs
    activations: Activations
    own_answers: Callable[[Sequence[str]], Tensor]
    """The model's log-odds that each text is true, when it is asked."""

    @classmethod
    @contextmanager
    def read(
        cls, runner: Runner, tokenizer: Tokenizer, pairs: Pairs, config: ProbeConfig, workers: Workers
    ) -> Iterator[Self]:
        if len(pairs) < FEWEST_PAIRS:
            raise (PoorTeacher if pairs.left_out else ValueError)(
                f"Too few examples: {len(pairs)} different statements have a negation. A probe needs {FEWEST_PAIRS} "
                "with one, and some hundreds to be reliable."
            )
        reader, layout = Direct.for_fit(check_templates(config.templates), config.chat, tokenizer), runner.layout
        check_readable(reader, tokenizer, layout)
        layers = sorted({*layout.resolve(config.layers), _early_block(layout)})
        texts = workers.same_in_all(
            lambda: reader.encode(tokenizer, pairs.texts, layout), pairs.labels.tolist(), config
        )

        def own_answers(some: Sequence[str]) -> Tensor:
            return answer_log_odds(
                runner, encode_contrasts(tokenizer, some, reader.templates, reader.chat, layout), workers
            )

        with read_layers(runner, texts, layers, workers) as activations:
            yield cls(runner, workers, reader, pairs, activations, own_answers)

    def at(self, layer: int) -> Tensor:
        """[pairs, wordings, 2, places, hidden]"""
        return torch.unflatten(self.activations(layer), 1, (-1, 2, self.reader.activations_per_score))

    def fit(self, labels: Tensor, config: ProbeConfig) -> Fitted:
        """Few labels all supervise, and the model's own answers validate. On weak evidence, the labels do."""
        given = int((~labels.isnan()).sum())
        config = settle_method(config, labelled=given > 0, negations=True)
        layers, early = self.runner.layout.resolve(config.layers), _early_block(self.runner.layout)
        groups = _groups(self.pairs, self.at(early), config.seed)

        def fit_blocks(reference: Tensor, rows: Tensor, blocks: Sequence[int]) -> tuple[dict[int, BlockFit], int]:
            guides = Guides(groups[rows], _folds(self.kin[rows]), labels[rows], reference[rows])
            fits = map_layers(lambda at: fit_block(select(self.at(at), rows), guides, config), blocks, self.workers)
            return fits, max(layers, key=lambda layer: fits[layer].evidence.merit)

        def split_by(truths: Tensor) -> Split:
            return hold_out(range(len(labels)), truths, config.validation, config.seed, self.kin.tolist())

        has_both = _rarer_class(labels) >= ENOUGH_LABELS / 4
        by_labels = (given >= ENOUGH_LABELS and has_both) or len(labels) - given < FEWEST_PAIRS / 2
        if not by_labels:
            reference = centred_in_groups(self.preferences.double(), groups)
            truths = (reference.argsort().argsort() >= len(labels) / 2).double()
            held_out, checked = split_by(truths.masked_fill(~labels.isnan(), math.nan))
            fits, chosen = fit_blocks(reference, ~held_out, sorted({*layers, early}))
            by_labels = _is_in_doubt(fits[chosen], fits[early], labels[~held_out], chosen)
        if by_labels:
            truths, (held_out, checked) = labels, split_by(labels)
            fits, chosen = fit_blocks(2 * labels - 1, ~held_out, layers)

        readouts, x = {layer: fits[layer].readout for layer in layers}, self.at(chosen)[:, 0]
        validation = self._validate(readouts, truths, checked, int((~held_out).sum()), by_labels)
        familiarity = Familiarity.fit(*(select(x, rows).flatten(0, 1) for rows in (~held_out, held_out)))
        record = Negations(
            teacher=self.pairs.teacher,
            paraphrased=self.pairs.paraphrased,
            left_out=self.pairs.left_out,
            groups=len(groups.unique()),
            evidence=fits[chosen].evidence,
        )
        return Fitted(config, self.reader, readouts, chosen, validation, familiarity, given > 0, record)

    @cached_property
    def preferences(self) -> Tensor:
        """By how much the model rates each affirmed text above its negation."""
        require_head(self.runner.model, "A probe with so few labels")
        return self.own_answers([*chain.from_iterable(each[0] for each in self.pairs.texts)]).view(-1, 2).diff()[:, 0]

    @cached_property
    def kin(self) -> Tensor:
        return torch.tensor(families([wordings[0][1] for wordings in self.pairs.texts]))

    def _validate(
        self, readouts: Mapping[int, Readout], truths: Tensor, checked: Tensor, fitted: int, by_labels: bool
    ) -> Validation:
        """On the affirmed and the negated text in turn. Both of one pair would not be independent evidence."""
        classes = [(checked & (truths == label)).nonzero()[:, 0] for label in (0, 1)]
        rows, sides = torch.cat(classes), torch.cat([1 - torch.arange(len(each)) % 2 for each in classes])
        truths, zero_shot = torch.where(sides == 1, truths[rows], 1 - truths[rows]), None
        if by_labels and self.runner.generates:
            texts = [self.pairs.texts[row][0][side] for row, side in zip(rows.tolist(), sides.tolist(), strict=True)]
            zero_shot = measure(self.own_answers(texts), truths)
        log_odds = {at: self.reader.log_odds(each, self.at(at)[rows, 0, sides]) for at, each in readouts.items()}
        return validate(log_odds, truths, fitted, labelled=by_labels, zero_shot=zero_shot)


def _early_block(layout: Layout) -> int:
    """An eighth of the way in, a model knows a text's form and subject, and not yet whether it is true."""
    return layout.depth // 8


def _rarer_class(labels: Tensor) -> int:
    """How many labels it has."""
    return min(int((labels == label).sum()) for label in (0, 1))


def _is_in_doubt(best: BlockFit, early: BlockFit, labels: Tensor, layer: int) -> bool:
    """It raises if the labels are too few to settle the doubt."""
    doubt = best.evidence.doubt(early.evidence, len(labels))
    if (best.leanings.sign() * (2 * labels - 1)).nansum() < 0:
        doubt = doubt or "most of your labels contradict the model's own answers"
    if doubt and _rarer_class(labels) < 2:
        raise ValueError(
            f"No direction of truth stands out without more labels. At the best block, {layer}, {doubt}. Label "
            f"{ENOUGH_LABELS} or more of the statements, both true and false ones. Or try more statements, about "
            "half of them false, on matters that the model knows, or a larger model."
        )
    return doubt is not None


def _folds(kin: Tensor) -> Tensor:
    """Near copies stay together, unless nearly all the pairs are such."""
    numbers: Tensor = kin.unique(return_inverse=True)[1]
    return (numbers if numbers.max() >= 2 * FOLDS else torch.arange(len(kin))) % FOLDS


def _groups(pairs: Pairs, early: Tensor, seed: int) -> Tensor:
    """Those that the user named, or clusters at the early block."""
    most = min(AXES, math.prod(early.shape[-2:])) // 4  # Each takes two axes with it when it is erased.
    if pairs.groups is None:
        wanted = max(len(pairs) // _GROUP_SIZE, min(len(pairs) // _SMALLEST_GROUP, _FEWEST_GROUPS))
        return cluster(early[:, 0].flatten(1), min(wanted, _MOST_GROUPS, most // 2), seed)
    if (count := len(pairs.groups.unique())) > (limit := min(most, len(pairs) // 4)):
        raise ValueError(
            f"There are {count} groups, and these statements allow {limit}. A group is a whole subject, such as "
            "'cities'. Join some, or give no groups, and they are found."
        )
    return pairs.groups
