"""`ProbeMonitor`: read probes while `generate` writes, and stop the rows in which one fires."""

import math
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import StoppingCriteria

from hf_icv.backbone.core import Model, input_device, unwrap
from hf_icv.backbone.hooks import Action, Holding, Hooks
from hf_icv.backbone.tasks import Task
from hf_icv.passes.generation import end_tokens
from hf_icv.probes.base import check_one_stack
from hf_icv.probes.concept.probe import ConceptProbe
from hf_icv.probes.watch import Watch


@dataclass
class _Call(Action):
    """One call of `generate`. A token is read in the pass that it is fed to, so the readings are one token behind."""

    task: Task
    watch: Watch
    ids: Tensor
    """The prompts, and the tokens that have been chosen so far."""
    readings: list[Tensor] = field(default_factory=list)
    """[rows, probes] for each new token but the last."""
    _was_fed: bool = False
    _feeding: bool = False

    def before(self, args: Any, kwargs: Any) -> None:
        """Other passes may come between two steps, such as those of a logits processor."""
        fed = self.task.tokens_of(args, kwargs)
        is_next = fed is not None and torch.equal(fed[:, -1], self.ids[:, -1].to(fed.device))
        self._feeding = is_next and not self._was_fed
        self._was_fed |= is_next

    def after(self, site: int, args: Any, hidden: Tensor) -> None:
        if self._feeding:
            self.watch.see(site, hidden)

    def step(self, ids: Tensor) -> Tensor:
        if not self._was_fed:
            raise ValueError("The model was not fed the token that it had chosen, so a ProbeMonitor cannot read it.")
        self.ids, self._was_fed = ids, False
        self.readings.append(self.watch.advance())
        return self.readings[-1]

    def rows(self, ends: Iterable[int], limits: Tensor) -> list[Tensor]:
        """[new tokens, probes] for each row, with NaN from its end token on, or after it reached a limit."""
        unread = torch.full((len(self.ids), 1, len(limits)), math.nan)
        readings = torch.cat([*(each[:, None].cpu() for each in self.readings), unread], dim=1)
        new, fired = self.ids[:, -readings.shape[1] :].cpu(), (readings >= limits.cpu()).any(dim=2).long()
        # A call may ignore the model's end tokens, or pad with any token. So a row ends where only padding follows.
        is_padding = (new == new[:, -1:]).flip(1).cummin(dim=1).values.flip(1)
        only_padding_follows = torch.cat([is_padding[:, 1:], torch.ones(len(new), 1, dtype=torch.bool)], dim=1)
        ended = torch.isin(new, torch.tensor(list(ends), dtype=torch.long)) & only_padding_follows
        is_over = (ended.cumsum(dim=1) > 0) | (fired.cumsum(dim=1) > fired)
        return list(readings.masked_fill(is_over[..., None], math.nan))


@dataclass
class _Passes(Action):
    """Notes the shape of a thread's passes, and hands them to its latest call."""

    task: Task
    call: _Call | None = None
    rows: set[int] = field(default_factory=set)
    checks_a_draft: bool = False

    def before(self, args: Any, kwargs: Any) -> None:
        if (fed := self.task.tokens_of(args, kwargs)) is not None:
            self.rows.add(len(fed))
        self.checks_a_draft = isinstance(kept := kwargs.get("logits_to_keep"), int) and kept > 1
        if self.call is not None:
            self.call.before(args, kwargs)

    def after(self, site: int, args: Any, hidden: Tensor) -> None:
        if self.call is not None:
            self.call.after(site, args, hidden)

    def check_one_token_a_row(self, ids: Tensor) -> None:
        rows, self.rows = self.rows, set()
        if self.checks_a_draft or len(ids) not in rows:
            raise ValueError(
                "A ProbeMonitor follows its own model as that writes one token a row in each pass. It cannot follow "
                "another model, beam search or assisted decoding. Use the probe's score on the finished text."
            )


class ProbeMonitor(StoppingCriteria):
    """Reads concept probes from the passes that `generate` makes anyway, on a plain or a steered model.

    Use it as a context manager, and pass it in `stopping_criteria` to each call inside the `with` block.

    Args:
        probes: A list, or a mapping that gives each another name than its own.
        stop: The names of the probes that end a row when they reach their thresholds.
    """

    def __init__(
        self, model: Model, probes: Iterable[ConceptProbe] | Mapping[str, ConceptProbe], *, stop: Iterable[str] = ()
    ) -> None:
        self._model, self._probes = model, _by_name(probes)
        stopping = [stop] if isinstance(stop, str) else list(stop)
        if unknown := [name for name in stopping if name not in self._probes]:
            raise ValueError(f"stop names {unknown[0]!r}, but the probes are called {list(self._probes)}.")
        self._layout, *_ = [probe.runner(model).layout for probe in self._probes.values()]
        check_one_stack(self._layout)
        limits = [probe.threshold if name in stopping else math.inf for name, probe in self._probes.items()]
        self._limits = torch.tensor(limits, device=input_device(model))
        self._calls: list[_Call] = []
        self._hooks: Hooks | None = None

    def __enter__(self) -> Self:
        if self._hooks is not None:
            raise RuntimeError("This ProbeMonitor is in use already. Make one for each `with` block that is open.")
        blocks, self._calls, self._thread = self._layout.blocks(self._model), [], threading.local()
        self._hooks = Hooks({each.layer: blocks[each.layer] for each in self._probes.values()}, unwrap(self._model))
        self._own_passes = self._follow_this_thread(self._hooks)
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        if self._hooks is not None:
            self._hooks.close()
        self._hooks = None
        if kind is None and self._own_passes.rows and not self._calls:
            raise RuntimeError(
                "The model ran, but nothing was monitored. Pass stopping_criteria=[monitor] to generate."
            )

    def __call__(self, input_ids: Tensor, scores: Any = None, **kwargs: Any) -> Any:
        if self._hooks is None:
            raise RuntimeError("A ProbeMonitor reads only inside `with ProbeMonitor(...) as monitor:`.")
        if (passes := getattr(self._thread, "passes", None)) is None:
            # A streamer's thread. It has only read the prompts so far, and no reading needs those.
            passes = self._follow_this_thread(self._hooks)
        else:
            passes.check_one_token_a_row(input_ids)
        if (call := passes.call) is not None and torch.equal(input_ids[:, :-1], call.ids):
            return (call.step(input_ids) >= self._limits).any(dim=1).to(input_ids.device)
        watch = Watch.of((probe.detector() for probe in self._probes.values()), self._limits.device)
        passes.call = _Call(self._layout.task, watch, input_ids)
        self._calls.append(passes.call)
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)

    @property
    def readings(self) -> dict[str, Tensor]:
        """For each probe, [rows, new tokens]: its probability for the reply so far.

        It is NaN after a row's end, and at the last token, which the model is never fed. The rows of several calls
        follow each other.
        """
        rows = self._rows()
        table = pad_sequence(rows, True, math.nan) if rows else torch.empty(0, 0, len(self._probes))
        return dict(zip(self._probes, table.unbind(dim=2), strict=True))

    @property
    def stopped_at(self) -> list[int | None]:
        """For each row, the index of the new token at which a probe in `stop` fired, or `None`.

        The row ends one token later, so cut its text here.
        """
        fired = ((row >= self._limits.cpu()).any(dim=1).nonzero() for row in self._rows())
        return [int(places[0]) if len(places) else None for places in fired]

    def _rows(self) -> list[Tensor]:
        pad = unwrap(self._model).generation_config.pad_token_id
        ends = end_tokens(self._model) + ([] if pad is None else [pad])
        return [row for call in self._calls for row in call.rows(ends, self._limits)]

    def _follow_this_thread(self, hooks: Hooks) -> _Passes:
        """For as long as the hooks last."""
        self._thread.passes = passes = _Passes(self._layout.task)
        Holding(hooks.slot, passes).__enter__()
        return passes


def _by_name(probes: Iterable[ConceptProbe] | Mapping[str, ConceptProbe]) -> dict[str, ConceptProbe]:
    given = list(
        probes.values() if isinstance(probes, Mapping) else probes if isinstance(probes, Iterable) else [probes]
    )
    if others := [each for each in given if not isinstance(each, ConceptProbe)]:
        raise TypeError(f"A ProbeMonitor reads concept probes, not a {type(others[0]).__name__}.")
    named = dict(probes) if isinstance(probes, Mapping) else {probe.name: probe for probe in given}
    if not given or len(named) < len(given):
        raise ValueError("Give at least one probe, and no two of one name. A mapping can give them other names.")
    return named
