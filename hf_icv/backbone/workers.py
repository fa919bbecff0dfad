"""Share work among the processes of an `accelerate launch` or `torchrun` job."""

import atexit
import gc
import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

Item = TypeVar("Item")

_groups: dict[Any, Any] = {}  # ours, under the job's default group


@dataclass(frozen=True)
class Workers:
    """The processes that make one call together. By default, this one alone."""

    rank: int = 0
    count: int = 1
    group: Any = None

    @classmethod
    def of_job(cls, shared: bool) -> "Workers":
        """All processes of the job if the work is `shared`, each of which must then make this call."""
        if not shared:
            return cls()
        if not _started():
            if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "MASTER_ADDR" not in os.environ:
                return cls()
            distributed.init_process_group()
        if distributed.get_world_size() == 1:
            return cls()
        world = distributed.group.WORLD
        if world not in _groups:
            # What is exchanged is on the CPU, and a group of our own stays out of a training loop's traffic.
            _groups[world] = distributed.new_group(backend="gloo")
            atexit.register(_leave, world)
        return cls(distributed.get_rank(), distributed.get_world_size(), _groups[world])

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This process's part, which may be empty. The parts follow each other in order of rank."""
        return items[len(items) * self.rank // self.count : len(items) * (self.rank + 1) // self.count]

    def gather(self, work: Callable[[], Item]) -> list[Item]:
        """Every process's result of `work`. If one fails, all raise, so that none is left waiting."""
        if self.count == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self._exchange((None, f"{type(error).__name__}: {error}"))
            raise
        outcomes = self._exchange((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise RuntimeError(f"Process {rank} of {self.count} failed with {failure}")
        return [result for result, _ in outcomes]

    def total(self, work: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        """The sums of the tensors that `work` gives in every process, which are the same in each to the bit."""
        if self.count == 1:
            return work()
        own: list[Tensor] = []

        def on_the_host() -> list[Tensor]:
            own.extend(work())
            return [tensor.cpu() for tensor in own]

        columns = zip(*self.gather(on_the_host), strict=True)
        return tuple(torch.stack(parts).sum(dim=0).to(like) for parts, like in zip(columns, own, strict=True))

    def once(self, work: Callable[[], Item]) -> Item:
        """The main process's result of `work`, which the others do not run."""
        return self.gather(lambda: [work()] if self.rank == 0 else [])[0][0]

    def same_in_all(self, prepare: Callable[[], Item], *settings: object) -> Item:
        """The result of `prepare`, after checking that it and the `settings` are the same in every process."""
        if self.count == 1:
            return prepare()
        prepared: list[Item] = []

        def digest() -> bytes:
            prepared.append(prepare())
            return hashlib.sha256(repr((prepared, settings)).encode()).digest()

        if len(set(self.gather(digest))) > 1:
            raise ValueError(
                "The processes of this job were given different examples or settings. Give each all of the "
                "examples, which are then shared out, or pass distributed=False to fit in each separately."
            )
        return prepared[0]

    def _exchange(self, outcome: Any) -> list[Any]:
        outcomes: list[Any] = [None] * self.count
        distributed.all_gather_object(outcomes, outcome, group=self.group)
        return outcomes


ALONE = Workers()


def is_helper() -> bool:
    """Whether this process has shared a fit and is not the main one, which writes the result.

    It asks no other process, so that saving under `if accelerator.is_main_process` cannot hang.
    """
    return _started() and distributed.group.WORLD in _groups and distributed.get_rank() != 0


def _leave(world: Any) -> None:
    """A group's thread that frees its last tensors while Python shuts down aborts the process, so end it first."""
    group = _groups.pop(world)
    if _started() and distributed.group.WORLD is world:
        distributed.destroy_process_group(group)
    del group
    gc.collect()


def _started() -> bool:
    return distributed.is_available() and distributed.is_initialized()
