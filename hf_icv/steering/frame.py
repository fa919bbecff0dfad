"""`Frame`: where each token of a forward pass stands. λ is a function of it alone."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Frame:
    """Both tensors broadcast to [rows, tokens]."""

    requests: Tensor
    """Which of the call's prompts each token belongs to."""
    offsets: Tensor
    """Each token's distance from the last token of its prompt: up to 0 within it, and t for new token t."""

    @classmethod
    def of_rows(cls, rows: int, prompts: int, offsets: Tensor) -> Self:
        """For a batch with one sequence a row. Beams and extra samples repeat each prompt in place."""
        return cls(torch.arange(rows, device=offsets.device)[:, None] * prompts // rows, offsets)

    @classmethod
    def of_one_request(cls, offsets: Tensor) -> Self:
        """For texts that are all steered alike, however they are padded or packed."""
        return cls(offsets.new_zeros(1, 1), offsets)
