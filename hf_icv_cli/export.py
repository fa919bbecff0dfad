"""`hf-icv export`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from hf_icv_cli import options as o
from hf_icv_cli.choices import Format


def export(
    adapter: o.Adapter,
    *,
    format: Annotated[Format, Option(help="gguf is for llama.cpp.")],
    out: Annotated[Path, Option(metavar="FILE", help="A new file. For lm-eval, it ends in .pt.")],
    revision: o.Revision = None,
    as_json: o.Json = False,
) -> None:
    """Write an adapter for llama.cpp or lm-evaluation-harness.

    Example: hf-icv export cheerful --format gguf --out cheerful.gguf
    """
    from hf_icv.cli.output import show, show_json
    from hf_icv.export.adapter import export_adapter

    export_adapter(adapter, out, format=format, revision=revision)
    if as_json:
        show_json({"out": str(out), "format": format})
    else:
        show(f"Wrote {out}.")
