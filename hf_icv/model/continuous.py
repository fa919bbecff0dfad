"""`ContinuousBatching`: transformers' methods for it, on a steered causal LM."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from huggingface_hub.utils.tqdm import tqdm

from hf_icv.backbone.core import unwrap
from hf_icv.model.calls import Strength, edits_of_call, refuse_misspelt
from hf_icv.model.generation import OVERFLOW
from hf_icv.model.wrapper import SteeredBase

if TYPE_CHECKING:  # they take seconds to import
    from transformers import ContinuousBatchingConfig, GenerationConfig

    from hf_icv.model.batching import SteeredBatchingManager

_MOST_TOKENS, _MOST_TEXTS = 2**15, 128  # that the cache holds at once
_PASS_TOKENS = 1024


class ContinuousBatching(SteeredBase):
    """Requests join and leave a running batch, each with its own adapters, strengths, decay and gates."""

    def init_continuous_batching(
        self,
        generation_config: "GenerationConfig | None" = None,
        continuous_batching_config: "ContinuousBatchingConfig | None" = None,
        workload_hints: Any = None,
    ) -> "SteeredBatchingManager":
        """As in transformers, but the manager's `add_request` also takes `steering_strength` and `logits_processor`."""
        from hf_icv.model.batching import SteeredBatchingManager

        self.steering_hooks.check_open()
        return SteeredBatchingManager(self, generation_config, continuous_batching_config, workload_hints)

    @contextmanager
    def continuous_batching_context_manager(
        self,
        generation_config: "GenerationConfig | None" = None,
        block: bool = True,
        timeout: float | None = None,
        continuous_batching_config: "ContinuousBatchingConfig | None" = None,
    ) -> Iterator["SteeredBatchingManager"]:
        """Start a manager from `init_continuous_batching`, and stop it when the `with` block ends."""
        manager = self.init_continuous_batching(generation_config, continuous_batching_config)
        manager.start()
        try:
            yield manager
        except BaseException:
            manager.stop(hard_stop=True)
            raise
        manager.stop(block=block, timeout=timeout)

    def generate_batch(
        self,
        inputs: Sequence[Sequence[int]],
        generation_config: "GenerationConfig | None" = None,
        continuous_batching_config: "ContinuousBatchingConfig | None" = None,
        record_timestamps: bool = False,
        progress_bar: bool = False,
        *,
        steering_strength: Strength = 1.0,
        adapter_names: Sequence[str] | None = None,
        logits_processor: Any = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Generate with continuous batching, steered as in `generate`. Other keywords go into the generation config.

        If a request overflows float16, its output has an `error` and no tokens, and the other requests are unaffected.
        If every request overflows, or anything else fails, this raises an error.
        """
        refuse_misspelt(kwargs, "generate_batch")
        generation = copy.deepcopy(generation_config or unwrap(self.base_model).generation_config)
        if unknown := generation.update(**kwargs):
            raise TypeError(f"generate_batch takes no {min(unknown)}.")
        generation.max_new_tokens = generation.max_new_tokens or 20
        if not inputs:
            return {}
        config = continuous_batching_config or _sized_for(inputs, generation)
        with self.continuous_batching_context_manager(generation, continuous_batching_config=config) as manager:
            names = [
                manager.add_request(
                    list(ids),
                    record_timestamps=record_timestamps,
                    steering_strength=own,
                    logits_processor=logits_processor,
                )
                for ids, own in zip(inputs, self._for_each(len(inputs), steering_strength, adapter_names), strict=True)
            ]
            forks = [f"__child#{index}" for index in range(manager.num_return_sequences - 1)]
            results = dict.fromkeys(f"{name}{fork}" for name in names for fork in (*forks, ""))
            for _ in tqdm(range(len(results)), desc="Generating", unit="request", disable=not progress_bar):
                while (output := manager.get_result(timeout=0.1)) is None and manager.is_running():
                    pass
                if output is not None and output.error == OVERFLOW:
                    output = replace(output, generated_tokens=[], logprobs=[], status=type(output.status).FAILED)
                elif output is None or output.error:
                    cause = output.error if output else manager.background_thread_status.fatal_error
                    raise RuntimeError(f"Continuous batching failed: {cause}. Use generate on a padded batch.")
                results[output.request_id] = output
        if all(output.error for output in results.values()):  # type: ignore[union-attr]
            raise ValueError(OVERFLOW)
        return results

    def _for_each(self, prompts: int, strength: Strength, names: Sequence[str] | None) -> list[dict[str, float]]:
        """Each prompt's own strengths, before the gates."""
        edits = edits_of_call(self.steering, prompts, torch.device("cpu"), strength, names, lambda *_: torch.ones(1))
        columns = {name: edit.multiplier.expand(prompts).tolist() for name, edit in edits.items()}
        return [{name: column[row] for name, column in columns.items()} for row in range(prompts)]


def _sized_for(inputs: Sequence[Sequence[int]], generation: "GenerationConfig") -> "ContinuousBatchingConfig":
    from hf_icv.model.batching import config_for

    lengths = [len(ids) + generation.max_new_tokens + 1 for ids in inputs] * (generation.num_return_sequences or 1)
    is_small = sum(lengths) <= _MOST_TOKENS and len(lengths) <= _MOST_TEXTS
    return config_for(lengths if is_small else [max(_MOST_TOKENS, *lengths)], _PASS_TOKENS)
