"""transformers' continuous batching, with each request steered by its own settings.

All that leans on its internals is in this file, which is imported only when it is needed.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.requests import FutureRequestState, RequestState

from hf_icv.backbone.core import Core, input_device, unwrap
from hf_icv.backbone.hooks import Editor, Reader, hooked
from hf_icv.model.calls import Strength, edits_of_call
from hf_icv.model.gating import prompts_of_request
from hf_icv.model.generation import OVERFLOW, may_overflow, take_decay
from hf_icv.model.latches import LiveLatch, LiveState, for_each_sample, gate_of_generation
from hf_icv.probes.concept.detector import Gate
from hf_icv.probes.watch import Watch
from hf_icv.runtime.frame import Frame
from hf_icv.runtime.plan import Edit, Latch, Plan

if TYPE_CHECKING:
    from hf_icv.model.wrapper import SteeredBase

_KEY = "steering"
_PAGE_TOKENS = 256


@dataclass(frozen=True)
class _Request:
    """Travels in a request's state, so it outlives pre-emption and forking, and ends with the request."""

    edits: dict[str, Edit]
    prompt_length: int
    """The first one, since a pre-empted request comes back with its output in its prompt."""
    processors: Sequence[Callable[[Tensor, Tensor], Tensor]]
    watch: Watch | None

    def __deepcopy__(self, memo: Any) -> Self:
        """A fork opens a live gate for itself."""
        return replace(self, edits={name: for_each_sample(edit, 1) for name, edit in self.edits.items()})


class SteeredBatchingManager(ContinuousBatchingManager):
    """A `ContinuousBatchingManager` whose `add_request` also takes `steering_strength` and `logits_processor`."""

    def __init__(
        self,
        steered: "SteeredBase",
        generation_config: GenerationConfig | None,
        config: ContinuousBatchingConfig | None,
        workload_hints: Any = None,
    ) -> None:
        core = unwrap(steered.base_model)
        generation_config = copy.deepcopy(generation_config or core.generation_config)
        config = _steerable(config or ContinuousBatchingConfig())
        super().__init__(
            model=core,  # type: ignore[arg-type]
            generation_config=generation_config,
            continuous_batching_config=config,
            workload_hints=workload_hints,
        )
        self.steered = steered
        self.logit_processor.supported_keys[_KEY] = _Request
        self.model = _SteeredPasses(core, self)  # type: ignore[assignment]

    def add_request(
        self,
        input_ids: list[int],
        *args: Any,
        steering_strength: Strength = 1.0,
        watch: Watch | None = None,
        **options: Any,
    ) -> str | None:
        """The adapters and their gates are read now. A `LambdaDecay` in `logits_processor` replaces their decays.

        A `watch` sees the request's last token in each pass, before the processors are called.
        """
        steered, decay = self.steered, take_decay(options)

        def opens(gate: Gate, _: bool) -> Tensor | Latch:
            if unwrap(steered).config._attn_implementation == "paged|eager":  # which has no causal mask of its own
                raise ValueError(
                    "Continuous batching replaces eager attention by one that a gate cannot use. Use generate."
                )
            prompts = prompts_of_request(unwrap(steered), input_ids, input_device(steered))
            return gate_of_generation(gate, prompts, steered._read_spans, in_first_pass=False)  # it may come in parts

        edits = edits_of_call(steered.steering, 1, input_device(steered), steering_strength, None, opens, decay)
        acting = {name: edit for name, edit in edits.items() if edit.multiplier.any()}
        for edit in acting.values():  # a fault in the settings is for this caller, and not for the whole batch
            edit.term(edit.layers[0], edit.multiplier, edit.multiplier.device)
        options[_KEY] = _Request(acting, len(input_ids), options.pop("logits_processor", None) or (), watch)
        return super().add_request(input_ids, *args, **options)

    def admit_waiting(self) -> None:
        """After a pre-emption, the scheduler admits none until one finishes, which a cancelled one never does."""
        if (processor := self.batch_processor) and not processor.scheduler.active_requests:
            processor.scheduler.block_new_requests = False


class _SteeredPasses:
    """Stands in for the model, so that the manager cannot run a pass that is not steered."""

    def __init__(self, core: Core, manager: SteeredBatchingManager) -> None:
        self._core, self._manager = core, manager

    def __getattr__(self, name: str) -> Any:
        return getattr(self._core, name)

    def __call__(self, **inputs: Any) -> Any:
        manager = self._manager
        # The mask already says it. transformers would write it into the model's config for the length of the pass,
        # where it would make other threads' passes bidirectional, a gate's among them.
        inputs.pop("is_causal", None)
        if manager.batch_processor is None:  # it is sizing its cache
            return self._core(**inputs)
        batch: list[FutureRequestState] = manager.batch_processor.inputs_and_outputs.requests_in_batch  # type: ignore[union-attr]
        requests: list[_Request] = [each.state.logit_processor_kwargs[_KEY] for each in batch]
        positions = inputs["position_ids"]
        lengths = [each.query_length for each in batch]
        owners = torch.repeat_interleave(torch.tensor(lengths)).to(positions.device)
        ends = torch.tensor([request.prompt_length - 1 for request in requests], device=positions.device)
        plan, steered = _merge(requests), manager.steered
        in_float16 = may_overflow(self._core)
        blocks = steered.steering.layout.blocks(self._core)
        overflowed = torch.zeros_like(owners, dtype=torch.bool)

        def contain(layer: int, args: Any, hidden: Tensor) -> Tensor:
            """All requests share one row, and no mask keeps a NaN out of attention."""
            broken = ~hidden.isfinite().all(dim=-1, keepdim=True)
            overflowed.logical_or_(broken[0, :, 0].to(overflowed.device))
            return hidden.masked_fill(broken, 0)

        watches = [
            (request.watch, end) for request, end in zip(requests, accumulate(lengths), strict=True) if request.watch
        ]
        watched = {layer: blocks[layer] for watch, _ in watches for layer in watch.layers}

        def see(layer: int, hidden: Tensor) -> None:
            for watch, end in watches:
                watch.see(layer, hidden[:, :end])

        with (
            steered.steering_hooks.following(plan, Frame(owners[None], positions - ends[owners])),
            hooked(Editor(contain), dict(enumerate(blocks)) if in_float16 else {}),
            hooked(Reader(see), watched),
        ):
            output = self._core(**inputs)
        for owner in owners[overflowed].unique().tolist() if in_float16 else ():
            _fail(batch[owner].state)

        writing = [(each.state, request) for each, request in zip(batch, requests, strict=True) if each.has_new_token]
        places = range(len(writing)) if "logits_to_keep" in inputs else inputs["logits_indices"].tolist()
        for place, (state, request) in zip(places, writing, strict=False):
            if in_float16 and not (output.logits[:, place] < torch.inf).all():
                _fail(state)
            if state.error is not None:
                output.logits[:, place] = 0  # sampling from NaN would end the whole batch
            elif request.processors:
                ids = torch.tensor([state.initial_tokens + state.generated_tokens], device=output.logits.device)
                scores = output.logits[:, place].float()
                for processor in request.processors:
                    scores = processor(ids, scores)
                output.logits[:, place] = scores
        return output


def _fail(state: RequestState) -> None:
    """The request ends with its next token, and its output has the error."""
    state.error, state._new_tokens_limit = OVERFLOW, state.generated_len() + 1


def _merge(requests: Sequence[_Request]) -> Plan | None:
    """One edit for each adapter and its settings, with a multiplier for each request."""
    merged: dict[tuple[str, int], list[Edit]] = {}
    for place, request in enumerate(requests):
        for name, edit in request.edits.items():
            # A name may have passed to another adapter since.
            alike = merged.setdefault((name, next(iter(edit.intervention.tensors.values())).data_ptr()), [])
            shared = next((other for other in alike if _can_merge(other, edit)), None)
            if shared is None:
                shared = for_each_sample(edit, len(requests))
                alike.append(shared := replace(shared, multiplier=edit.multiplier.new_zeros(len(requests))))
            shared.multiplier[place] = edit.multiplier[0]
            if isinstance(edit.latch, LiveLatch) and isinstance(shared.latch, LiveLatch):
                # The request keeps a view of its entry, and so learns what the pass finds.
                both = zip(shared.latch.state, edit.latch.state, strict=True)
                edit.latch.state = LiveState(*(every[place : place + 1].copy_(own) for every, own in both))
    return Plan([edit for key in sorted(merged) for edit in merged[key]]) if merged else None


def _can_merge(first: Edit, second: Edit) -> bool:
    gates = [edit.latch.gate if isinstance(edit.latch, LiveLatch) else None for edit in (first, second)]
    return first.settings == second.settings and gates[0] is gates[1]


def config_for(lengths: Sequence[int], pass_tokens: int, **options: Any) -> ContinuousBatchingConfig:
    """With a cache for texts of these `lengths`. Left to itself, it takes most of the memory."""
    pages = max(sum(math.ceil(length / _PAGE_TOKENS) for length in lengths), pass_tokens // _PAGE_TOKENS)
    # The scheduler keeps some of the pages free.
    return ContinuousBatchingConfig(
        page_size=_PAGE_TOKENS, num_blocks=pages * 5 // 4, max_batch_tokens=pass_tokens, **options
    )


def _steerable(config: ContinuousBatchingConfig) -> ContinuousBatchingConfig:
    """Without shared prefixes, which would hand one request's steered cache to another."""
    compiles = config.default_compile_level or config.varlen_compile_config or config.decode_compile_config
    if any(config.cuda_graph_booleans) or config.use_async_batching or compiles:
        raise ValueError(
            "Steering changes from one batch to the next, so it cannot go with CUDA graphs, compiling or "
            "use_async_batching. Leave those out of the ContinuousBatchingConfig."
        )
    return replace(config, allow_block_sharing=False, use_cuda_graph=False, use_async_batching=False)
