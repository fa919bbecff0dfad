"""Choose the device and the dtype to load a model in."""

import os
from typing import Any

import torch


def placement(device: str, dtype: str) -> dict[str, Any]:
    """The `device_map` and `dtype` keywords of `from_pretrained`, with "auto" resolved."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        chosen = (accelerator or torch.device("cpu")) if device == "auto" else torch.device(device)
    except RuntimeError:
        raise ValueError(f"--device {device} is not a device. Use auto, cpu, cuda, cuda:1 or mps.") from None
    if chosen.type != "cpu":
        if chosen.index is None and "LOCAL_RANK" in os.environ:  # one device for each process of a launched job
            chosen = torch.device(chosen.type, int(os.environ["LOCAL_RANK"]))
        present = accelerator is not None and accelerator.type == chosen.type
        if not present or (chosen.index or 0) >= torch.accelerator.device_count():
            raise ValueError(f"--device {device} is not available on this machine. Use --device auto.")
    # Most CPUs emulate half precision, several times slower than float32.
    return {"device_map": chosen, "dtype": "float32" if (dtype, chosen.type) == ("auto", "cpu") else dtype}
