"""Sweep the VINC-S weights on a user's own statements, and save any sweep with its plots."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from hf_icv.extras import require
from hf_icv.passes.runner import Runner
from hf_icv.probes.truth.config import ProbeConfig
from hf_icv.probes.truth.contrast import ContrastPairs, in_pairs
from hf_icv.probes.truth.labelled import prepare
from hf_icv.probes.truth.statements import Statement, answer_log_odds
from hf_icv.probes.validation import hold_out
from hf_icv.research.scoreboard import Comparison, LayerScores, Scoreboard, score_layer, swept_candidates
from hf_icv.store.save import check_writable
from hf_icv.tokens.tokenizing import Tokenizer

SWEEP_FILES = ("sweep.json", "ternary.png", "layers.png")

_LANDMARKS = {
    (0.0, 0.0, 0.0, 1.0): "supervision alone (difference in means)",
    (1.0, 0.0, 1.0, 0.0): "variance and negation (CRC)",
    (1.0, 0.333333333, 0.333333333, 0.333333333): "all four terms (α = 1, β = γ = σ = ⅓)",
}
_OTHERS = {"label": "the other settings", "color": "0.85", "linewidth": 0.6}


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


def check_sweep_folder(out: Path) -> None:
    """Refuse what would stop `save_sweeps`, before the work is done."""
    require("mpltern", "plot", "A sweep")
    if out.is_file() or any((out / name).exists() for name in SWEEP_FILES):
        raise FileExistsError(f"{out} is a file, or holds a sweep already. Choose another folder.")
    check_writable(out)


def save_sweeps(sweeps: Mapping[str, Comparison], out: Path) -> None:
    """`sweeps` has one for each style of templates."""
    numbers, ternary, layers = (out / name for name in SWEEP_FILES)
    out.mkdir(parents=True, exist_ok=True)
    numbers.write_text(json.dumps({style: sweep.model_dump(mode="json") for style, sweep in sweeps.items()}, indent=1))
    _draw_ternary(sweeps, ternary)
    _draw_layers(sweeps, layers)


def _draw_ternary(sweeps: Mapping[str, Comparison], file: Path) -> None:
    require("mpltern", "plot", "Plotting")  # registers its projection
    figure = _figure((8.4, 4.1 * len(sweeps)))
    panels = figure.subplots(len(sweeps), 2, squeeze=False, subplot_kw={"projection": "ternary"})
    for row, (style, sweep) in zip(panels, sweeps.items(), strict=True):
        test = sweep.hardest
        points = {probe.weights: probe.all_layers[test].value for probe in sweep.probes if probe.weights}
        colours = {"vmin": min(points.values()), "vmax": max(points.values()), "cmap": "viridis"}
        for axes, variance in zip(row, (False, True), strict=True):
            shown = [(*weights[1:], area) for weights, area in points.items() if bool(weights[0]) == variance]
            invariance, covariance, supervision, areas = zip(*shown, strict=True)
            axes.grid(alpha=0.4)
            dots = axes.scatter(
                supervision, invariance, covariance, c=areas, s=130, edgecolors="k", clip_on=False, zorder=3, **colours
            )
            axes.set_tlabel("supervision σ")
            axes.set_llabel("invariance β")
            axes.set_rlabel("negation γ")
            axes.tick_params(labelsize=7, pad=7, labelrotation="horizontal")
            axes.set_title(f"{_literal(style)}, {'with' if variance else 'without'} variance", pad=34)
        figure.colorbar(dots, ax=row, shrink=0.7, pad=0.06, label=f"{test} AUROC, mean over blocks")
    figure.savefig(file, dpi=80)


def _draw_layers(sweeps: Mapping[str, Comparison], file: Path) -> None:
    tests = list(next(iter(sweeps.values())).test_examples)
    figure = _figure((max(3.5 * len(tests), 6.5), 2.8 * len(sweeps) + 0.6))
    panels = figure.subplots(len(sweeps), len(tests), squeeze=False, sharex=True, sharey=True)
    for row, (style, sweep) in zip(panels, sweeps.items(), strict=True):
        for axes, test in zip(row, tests, strict=True):
            for probe in sweep.probes:
                name = probe.weights and _LANDMARKS.get(probe.weights)
                look = {"label": name, "zorder": 3} if name else _OTHERS
                axes.plot(sweep.layers, probe.by_layer[test], **look)
            if test in sweep.own_output:
                axes.axhline(sweep.own_output[test].value, color="k", linestyle="--", label="the model's output")
            axes.set(title=f"{_literal(style)}, {test}", xlabel="Block", ylabel="AUROC")
            axes.spines[["top", "right"]].set_visible(False)
            axes.label_outer()
    lines = {line.get_label(): line for line in axes.lines}  # one entry for all the grey ones
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(file, dpi=80)


def _figure(size: tuple[float, float]) -> Any:
    return require("matplotlib.figure", "plot", "Plotting").Figure(size, layout="constrained")


def _literal(text: str) -> str:
    return text.replace("$", r"\$")
