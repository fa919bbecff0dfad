"""Choose a device, keep work on it, and keep the host from waiting for it."""

import os
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")


def spare_bytes(device: torch.device) -> int | None:
    """An accelerator's free memory, with what torch holds and does not use. `None` if it cannot tell, as a CPU."""
    module = getattr(torch, device.type, None)
    if module is None or not hasattr(module, "mem_get_info"):
        return None
    return int(module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device))


def statistics_device(device: torch.device) -> torch.device:
    """Where to work with a model's activations. Apple's GPUs, which tell no free memory, also lack float64."""
    return CPU if spare_bytes(device) is None else device


def send(values: Any, device: torch.device) -> Tensor:
    """A tensor on the device, from one on the host or from lists. A blocking copy would wait for all queued work."""
    return torch.as_tensor(values).to(device, non_blocking=device.type not in ("cpu", "mps"))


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
