"""Plot a sweep over the VINC-S weights: on a triangle, and by layer. Each takes one sweep a template style."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_icv.extras import require
from hf_icv.research.comparison import Comparison

_LANDMARKS = {
    (0.0, 0.0, 0.0, 1.0): "supervision alone (difference in means)",
    (1.0, 0.0, 1.0, 0.0): "variance and negation (CRC)",
    (1.0, 0.333333333, 0.333333333, 0.333333333): "all four terms (α = 1, β = γ = σ = ⅓)",
}
_OTHERS = {"label": "the other settings", "color": "0.85", "linewidth": 0.6}


def draw_ternary(sweeps: Mapping[str, Comparison], file: Path) -> None:
    require("mpltern", "plot", "Plotting")  # registers its projection
    figure = _figure((8.4, 4.1 * len(sweeps)))
    panels = figure.subplots(len(sweeps), 2, squeeze=False, subplot_kw={"projection": "ternary"})
    for row, (style, sweep) in zip(panels, sweeps.items(), strict=True):
        test = list(sweep.test_examples)[-1]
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


def draw_layers(sweeps: Mapping[str, Comparison], file: Path) -> None:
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
