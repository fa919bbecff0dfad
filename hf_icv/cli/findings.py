"""Where a command puts what it measured of an adapter: the terminal, a picture and the card."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import BadParameter, Option

from hf_icv import cli
from hf_icv.cli import options as o
from hf_icv.cli.output import show, show_json, show_table


class Destination(NamedTuple):
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the figures in a PNG, SVG or PDF file.")] = None
    update_card: Annotated[
        bool, Option("--update-card", help="Save the figures in the adapter's folder, and on its card.")
    ] = False
    as_json: o.Json = False

    def check(self, adapter: str, base: o.StoredBase) -> None:
        """Before the work, so that none is lost."""
        if self.update_card and not Path(adapter).is_dir():
            raise BadParameter("--update-card writes to the adapter's folder, so ID must be one.")
        if self.update_card and base.model is not None:
            raise BadParameter("The card names the stored base model, so --update-card cannot go with --model.")
        o.check_plot(self.plot)
        if self.update_card:
            cli.lib.check_writable(Path(adapter))

    def deliver(self, finding: "cli.lib.Finding", steered: Any, adapter: str, *, samples: bool = False) -> None:
        if self.as_json:
            show_json(finding.model_dump(mode="json"))
        else:
            _show(finding)
        if self.update_card:
            steered.attach_evaluation(finding, samples=samples)
            steered.save_pretrained(adapter)
        if self.plot is not None:
            finding.plot(self.plot)


def _show(finding: "cli.lib.Finding") -> None:
    for headings, rows in finding.tables():
        if isinstance(finding, cli.lib.Report):
            headings, *rows = map(list, zip(headings, *rows, strict=True))  # conditions across, which fits a terminal
        show_table(headings, rows)
    show(finding.method())
    if isinstance(finding, cli.lib.Report):
        show_table(("Prompt", "Unsteered", "Steered"), finding.sample_table(), lines=True)
