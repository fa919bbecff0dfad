"""Plot an evaluation against strength."""

import os
from collections.abc import Mapping, Sequence
from typing import IO, Any

from hf_icv.extras import require

_TITLES = {
    "clean": "Clean successes",
    "gain": "Held-out gain (nats a token)",
    "perplexity": "Median perplexity",
    "kl": "KL from the base model (nats)",
}


def draw(results: Sequence[Mapping[str, Any]], file: str | os.PathLike[str] | IO[bytes]) -> None:
    """One panel a figure: the sweep as a line with its intervals, and each baseline as a level."""
    shown = [name for name in _TITLES if all(result[name] is not None for result in results)]
    figure = require("matplotlib.figure", "plot", "Plotting").Figure((3.3 * len(shown), 3.2), layout="constrained")
    swept = sorted((result for result in results if result["strength"] is not None), key=lambda r: r["strength"])
    strengths = [result["strength"] for result in swept]
    for axes, name in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        axes.plot(strengths, [_value(result[name]) for result in swept], marker="o", label="steered")
        if isinstance(results[0][name], dict):
            bounds = ([result[name][bound] for result in swept] for bound in ("low", "high"))
            axes.fill_between(strengths, *bounds, alpha=0.2, linewidth=0)
        for index, result in enumerate((result for result in results if result["strength"] is None), start=1):
            label = result["name"][:40].replace("$", r"\$")
            axes.axhline(_value(result[name]), color=f"C{index}", linestyle="--", linewidth=1.2, label=label)
        axes.set(title=_TITLES[name], xlabel="Strength", **({"ylim": (-0.03, 1.03)} if name == "clean" else {}))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(file, dpi=90)


def _value(cell: Any) -> Any:
    return cell["value"] if isinstance(cell, dict) else cell
