"""`hf-icv export`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from hf_icv.cli import options as o
from hf_icv.cli.choices import Format


def export(
    adapter: o.Adapter,
    *,
    format: Annotated[Format, Option(help="gguf is for llama.cpp, and lora for vLLM, SGLang, TGI and PEFT.")],
    out: Annotated[Path, Option(metavar="PATH", help="A new file, or folder for lora. For lm-eval, it ends in .pt.")],
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="For lora: prompts like those that it will meet.")
    ] = None,
    model: o.OtherModel = None,
    allow_other_model: o.AllowOtherModel = False,
    device: o.Device = "auto",
    dtype: o.Dtype = "auto",
    revision: o.Revision = None,
    as_json: o.Json = False,
) -> None:
    """Write an adapter for llama.cpp or lm-evaluation-harness, or as a LoRA.

    Example: hf-icv export cheerful --format gguf --out cheerful.gguf
    """
    from hf_icv.adapter.storage import read_adapter_or_probe
    from hf_icv.cli.inputs import Reader
    from hf_icv.cli.output import show, show_json
    from hf_icv.export.adapter import export_adapter
    from hf_icv.model.kinds import get_steered_model
    from hf_icv.model.wrapper import SteeredBase
    from hf_icv.store.fetch import Source
    from hf_icv.store.loading import load_base
    from hf_icv.store.save import check_new_file

    check_new_file(out)
    given: dict[str, Any] = {"prompts": None if prompts is None else Reader().texts(prompts, "prompt")}
    exported: SteeredBase | str = adapter
    if format == "lora" or model is not None:
        source = Source(adapter, revision=revision)
        config, vector = read_adapter_or_probe(source)
        config.allow_other_model = allow_other_model
        base, given["tokenizer"] = load_base(config.base(), source, model, device, dtype)
        exported = get_steered_model(base, config, vector)
    fidelity = export_adapter(exported, out, format=format, revision=revision, **given)
    if as_json:
        show_json({"out": str(out), "format": format} | (asdict(fidelity) if fidelity else {}))
    else:
        show(f"Wrote {out}. {fidelity or ''}".strip())
