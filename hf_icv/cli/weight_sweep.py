"""What `probe sweep` and `quirky sweep` write and print."""

import json
from collections.abc import Mapping
from pathlib import Path

from hf_icv.cli.output import note, show, show_json, show_table
from hf_icv.extras import require
from hf_icv.research.comparison import Comparison
from hf_icv.research.plots import draw_layers, draw_ternary
from hf_icv.store.save import check_writable

_FILES = ("sweep.json", "ternary.png", "layers.png")
_BEST = 5


def check_sweep_folder(out: Path) -> None:
    """Before the work, so that none of it is lost."""
    require("mpltern", "plot", "A sweep")
    if out.is_file() or any((out / name).exists() for name in _FILES):
        raise FileExistsError(f"{out} is a file, or holds a sweep already. Choose another folder.")
    check_writable(out)


def report_sweeps(sweeps: Mapping[str, Comparison], out: Path, as_json: bool) -> None:
    stored = {style: sweep.model_dump(mode="json") for style, sweep in sweeps.items()}
    numbers, ternary, layers = (out / name for name in _FILES)
    out.mkdir(parents=True, exist_ok=True)
    numbers.write_text(json.dumps(stored, indent=1))
    draw_ternary(sweeps, ternary)
    draw_layers(sweeps, layers)
    note(f"Wrote {', '.join(_FILES)} in {out}.")
    if as_json:
        show_json(stored)
        return
    for style, sweep in sweeps.items():
        test = list(sweep.test_examples)[-1]
        best = sorted(sweep.probes, key=lambda probe: -probe.all_layers[test].value)[:_BEST]
        show(f"Templates: {style}. {sweep.method()}")
        show(f"The best {_BEST} of {len(sweep.probes)} settings. They are ranked on the test set, so they lean high.")
        for table in sweep.model_copy(update={"probes": best}).tables():
            show_table(*table)
