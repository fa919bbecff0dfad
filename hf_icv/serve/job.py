"""`Job`: one reply to write, and `Writer`, which picks its tokens wherever it runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hf_icv.runtime.decay import LambdaDecay
from hf_icv.serve.sampling import Sampling


@dataclass(frozen=True)
class Job:
    prompt: tuple[int, ...]
    max_new_tokens: int
    strengths: Mapping[str, float] = field(default_factory=dict)
    decay: LambdaDecay | None = None
    """Replaces each adapter's own."""
    sampling: Sampling = field(default_factory=Sampling)
    stops: Sequence[str] = ()
    continues: bool = False
    """Whether the reply goes on from the prompt's text, and does not begin a turn."""


class Writer:
    """A logits processor that picks the job's next token, reports it, and leaves greedy decoding no other."""

    def __init__(self, job: Job, report: Callable[[int | Exception], None], begun: Sequence[int] = ()) -> None:
        """`begun` is what the client already has. It is written again, and not chosen, since rounding may differ."""
        self.job, self.report, self._begun = job, report, begun
        self.written: list[int] = []
        self.ended = False

    def options(self) -> dict[str, Any]:
        """For `generate` and for `add_request`."""
        decays = [] if self.job.decay is None else [self.job.decay]
        return {
            "max_new_tokens": self.job.max_new_tokens,
            "steering_strength": dict(self.job.strengths),
            "logits_processor": [*decays, self],
        }

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        token = 0
        if not self.ended and not scores.max().isfinite():
            self.fail(OverflowError("The model's activations overflowed. Lower the strength."))
        elif len(self.written) < len(self._begun):
            self.written.append(token := self._begun[len(self.written)])
        elif not self.ended:
            self.written.append(token := self.job.sampling.choose(scores, ids, self.written))
            self.report(token)
        chosen = torch.zeros_like(scores)
        chosen[0, token] = 1
        return chosen

    def fail(self, error: Exception) -> None:
        if not self.ended:
            self.ended = True
            self.report(error)
