"""Keep work on an accelerator, and keep the host from waiting for it."""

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
