"""The file that lm-evaluation-harness's `steered` model takes as `steer_path`."""

from pathlib import Path

import torch

from hf_icv.backbone.core import Model, unwrap
from hf_icv.backbone.layout import find_layout
from hf_icv.interventions.vector import SteeringVector


def write_steer_file(shift: SteeringVector, model: Model, blocks: str | None, path: Path) -> None:
    if path.suffix not in (".pt", ".pth"):
        raise ValueError(f"lm-eval goes by a file's name, so {path.name!r} must end in .pt.")
    names = {module: name for name, module in unwrap(model).base_model.named_modules()}
    modules = find_layout(model, blocks).blocks(model)
    if modules[0] not in names:
        raise ValueError("lm-eval looks for blocks under the model's base_model, and this model's are elsewhere.")
    fixed = {"steering_coefficient": 1.0, "action": "add", "bias": None, "head_index": None}
    torch.save(
        {names[modules[layer]]: {"steering_vector": row} | fixed for layer, row in shift.directions.items()}, path
    )
