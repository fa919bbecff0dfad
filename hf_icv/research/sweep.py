"""Sweep the weights on a user's own statements."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import Tensor

from hf_icv.passes.runner import Runner
from hf_icv.probes.truth.config import ProbeConfig
from hf_icv.probes.truth.contrast import ContrastPairs, in_pairs
from hf_icv.probes.truth.fit import prepare
from hf_icv.probes.truth.statements import Statement, answer_log_odds
from hf_icv.probes.validation import hold_out
from hf_icv.research.comparison import Comparison
from hf_icv.research.scoreboard import LayerScores, Scoreboard, score_layer, swept_candidates
from hf_icv.tokens.tokenizing import Tokenizer


def sweep_weights(
    runner: Runner,
    tokenizer: Tokenizer,
    statements: Iterable[Statement],
    labels: Sequence[int | None],
    config: ProbeConfig,
) -> Comparison:
    """Fit on 60% of the labelled statements and all others, choose layers on 20%, and test on the rest."""
    if all(label is None for label in labels):
        raise ValueError("A sweep needs labels, to supervise with and to measure against. Label some statements.")
    data = prepare(runner, tokenizer, statements, labels, replace(config, method="vincs", validation=0.4))
    rows = data.rows
    held = rows.checked.nonzero()[:, 0]
    tested = hold_out([data.texts[row] for row in held], rows.labels[held], 0.5, config.seed).held_out
    train, validation, test, candidates = ~rows.held_out, held[~tested], held[tested], swept_candidates()

    def work(x: Tensor) -> LayerScores:
        x = in_pairs(x.cpu())
        fit = ContrastPairs(x[train], rows.labels[train], data.config.erase or (), device=runner.device)
        return score_layer(fit, candidates, [x[validation], x[test]])

    with data.activations() as activations:
        scores = data.map_layers(activations, work)
    board = Scoreboard(scores, rows.labels[validation], {"held-out": rows.labels[test]}, config.seed)
    own = answer_log_odds(runner, [data.texts[row] for row in test])
    return board.comparison(int(train.sum()), {"held-out": own})
