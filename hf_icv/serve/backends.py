"""Two ways to run a job: in a continuous batch, or alone through `generate`."""

import logging
import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor
from transformers import GenerationConfig

from hf_icv.backbone.core import input_device, unwrap
from hf_icv.backbone.devices import spare_bytes
from hf_icv.backbone.hooks import Reader, hooked
from hf_icv.model.generator import SteeredGenerator
from hf_icv.model.kinds import SteeredModelForCausalLM
from hf_icv.passes.generation import continue_prompts, end_tokens
from hf_icv.passes.runner import Runner
from hf_icv.probes.watch import Watch
from hf_icv.serve.chances import Chance, chances
from hf_icv.serve.job import Job, Reading, Readings

log = logging.getLogger(__name__)

# Of the free memory, for the cache, which gets a quarter more for the scheduler. Fits and probes need room too.
_HOST_SHARE, _DEVICE_SHARE = 0.2, 0.4
_PASS_TOKENS = 512
_PLAIN: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0}  # a `Writer` sees to both
# Settings of a generation config that change which token `generate` picks, and that a batch would ignore.
_TOKEN_RULES = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "guidance_scale",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "sequence_bias",
    "suppress_tokens",
)


class Step(NamedTuple):
    token: int
    readings: Readings
    """Of the reply before this token, which has not been fed to the model yet."""
    chances: Sequence[Chance] = ()
    """This token's, if the job asks for it."""


class Writer:
    """A logits processor that samples a job's next token, reports it, and makes greedy decoding pick it."""

    def __init__(self, job: Job, report: Callable[[Step | Exception], None], begun: Sequence[int] = ()) -> None:
        """`begun` is what the client already has. It is written again, and not chosen, since rounding may differ."""
        self.job, self.report, self._begun = job, report, begun
        self.written: list[int] = []
        self.ended = False
        self._grammar = job.grammar and job.grammar.copy()
        self.watch = Watch([probe.detector() for probe in job.probes.values()]) if job.probes else None

    def options(self) -> dict[str, Any]:
        """For `generate` and for `add_request`."""
        decays = [] if self.job.decay is None else [self.job.decay]
        return {
            "max_new_tokens": self.job.max_new_tokens + bool(self.watch),  # one more pass reads the last token
            "steering_strength": dict(self.job.strengths),
            "logits_processor": [*decays, self],
        }

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        token, readings = 0, self._read()
        if not self.ended and not scores.max().isfinite():
            self.fail(OverflowError("The model's activations overflowed. Lower the strength."))
        elif len(self.written) < len(self._begun):
            self.written.append(token := self._begun[len(self.written)])
        elif not self.ended:
            token = self._choose(ids, scores, readings)
        if self._grammar is not None:
            self._grammar.take(token)
        chosen = torch.zeros_like(scores)
        chosen[0, token] = 1
        return chosen

    def _choose(self, ids: Tensor, scores: Tensor, readings: Readings) -> int:
        try:
            allowed = scores if self._grammar is None else self._grammar.allow(scores)
        except ValueError as error:  # which must not end the other replies of the batch
            self.fail(error)
            return 0
        self.written.append(token := self.job.sampling.choose(allowed, ids, self.written))
        top = self.job.top_log_probs
        own = () if top is None else chances(scores.log_softmax(dim=1), ids.new_tensor([token]), top)
        self.report(Step(token, readings, own))
        return token

    def _read(self) -> Readings:
        if self.watch is None or self.ended or not self.written:
            return dict.fromkeys(self.job.probes, Reading())
        found = zip(
            self.job.probes.items(), *torch.cat([self.watch.advance(), self.watch.newest]).tolist(), strict=True
        )
        return {name: Reading(score, probe.flags(score), latest) for (name, probe), score, latest in found}

    def fail(self, error: Exception) -> None:
        """A backend also calls this whenever it stops. If the reply is whole, the engine has stopped reading."""
        if not self.ended:
            self.ended = True
            self.report(error)


class Alone:
    """Jobs take turns."""

    def __init__(self, steered: SteeredGenerator) -> None:
        self._steered, self._worker = steered, ThreadPoolExecutor(1)

    def start(self, writer: Writer) -> Callable[[], object]:
        """Returns what cancels it."""
        return self._worker.submit(self._run, writer).cancel

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)

    def _run(self, writer: Writer) -> None:
        def has_ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.tensor([writer.ended], device=ids.device)

        steered, watch = self._steered, writer.watch
        blocks = steered.steering.layout.blocks(steered)
        try:
            with hooked(Reader(watch.see), {n: blocks[n] for n in watch.layers}) if watch else nullcontext():
                continue_prompts(
                    steered, [writer.job.prompt], stopping_criteria=[has_ended], **_PLAIN, **writer.options()
                )
            writer.fail(RuntimeError("generate ended early."))
        except Exception as error:
            writer.fail(error)


class Batched:
    """Jobs share forward passes, under transformers' scheduler."""

    def __init__(self, steered: SteeredGenerator, cache_tokens: int) -> None:
        """Raises if the model cannot be run so, or gives other logits than `generate` does."""
        if not isinstance(steered, SteeredModelForCausalLM):
            raise ValueError("it is not a causal language model")
        if unwrap(steered).config._attn_implementation == "eager":
            raise ValueError("its attention would have to be replaced by one that gates, probes and fits cannot use")
        if rules := [name for name in _TOKEN_RULES if getattr(unwrap(steered).generation_config, name, None)]:
            raise ValueError(f"its generation config sets {', '.join(rules)}, which a batch would ignore")
        from hf_icv.model.batching import config_for  # here, so that a change in transformers stops only batching

        config = config_for([cache_tokens], _PASS_TOKENS, auto_switch_to_flash=False)
        generation = GenerationConfig(eos_token_id=end_tokens(steered) or -1, do_sample=False)
        self._manager = steered.init_continuous_batching(generation, config)
        self._writers: dict[str, Writer] = {}
        self._manager.warmup()  # builds the cache here, where a failure is seen
        self._manager.start()
        try:
            self._check(steered)
            self._manager.admit_waiting()
        except BaseException:
            self._manager.stop(hard_stop=True)
            raise
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    @property
    def running(self) -> bool:
        return self._manager.is_running()

    def start(self, writer: Writer) -> Callable[[], object]:
        """Returns what cancels it. A gate's pass is run here."""
        self._writers[name := uuid.uuid4().hex] = writer
        try:
            if self._manager.add_request(list(writer.job.prompt), name, watch=writer.watch, **writer.options()) is None:
                raise RuntimeError("The batch has stopped.")
        except Exception as error:
            writer.fail(error)
        return partial(self._cancel, name)

    def close(self) -> None:
        self._manager.stop(hard_stop=True)
        self._watcher.join()  # or it may free the cache while Python exits, which aborts the process

    def _cancel(self, name: str) -> None:
        self._writers.pop(name, None)
        if self.running:
            self._manager.cancel_request(name)

    def _watch(self) -> None:
        """Pass failures on. The tokens themselves come from the writers."""
        while self.running:
            output = self._manager.get_result(timeout=0.2)
            if output is not None and (writer := self._writers.get(output.request_id)) is not None:
                writer.fail(RuntimeError(output.error or "The batch ended the reply early."))
            self._manager.admit_waiting()
        for writer in list(self._writers.values()):
            writer.fail(RuntimeError("The batch has stopped."))

    def _check(self, steered: SteeredGenerator) -> None:
        """Two prompts at once, for two steps, show a model whose state leaks or is lost between passes."""
        prompts, seen = [(5, 6, 7, 8, 9), (9, 8, 7)], [list[Tensor]() for _ in range(4)]

        def options(record: list[Tensor]) -> dict[str, Any]:
            def force(ids: Tensor, scores: Tensor) -> Tensor:
                record.append(scores.clone())
                return scores.new_zeros(scores.shape).index_fill(1, ids.new_tensor([5]), 1)

            return {"max_new_tokens": 2, "steering_strength": {}, "logits_processor": [force]}

        with self._manager.pause():
            for prompt, record in zip(prompts, seen[:2], strict=True):
                self._manager.add_request(list(prompt), **options(record))
        for prompt, record in zip(prompts, seen[2:], strict=True):
            output = self._manager.get_result(timeout=120)
            if output is None or output.error:
                raise ValueError(output.error if output else "a trial batch did not end")
            continue_prompts(steered, [prompt], **_PLAIN, **options(record))
        batched, alone = (torch.cat([*first, *second]) for first, second in (seen[:2], seen[2:]))
        allowed = alone.isfinite()  # a model may rule tokens out
        if not Runner(steered.base_model, blocks=steered.steering.layout.path).is_close(
            batched[allowed], alone[allowed]
        ):
            raise ValueError("a trial batch gave other logits than generate")


def _affordable_tokens(steered: SteeredGenerator) -> int:
    """Each token of the cache takes a key and a value at every block, and a column of the attention mask."""
    config, layout = unwrap(steered).config.get_text_config(decoder=True), steered.steering.layout
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = heads * (getattr(config, "head_dim", None) or layout.width // config.num_attention_heads)
    spare = spare_bytes(input_device(steered))
    memory = _HOST_SHARE * psutil.virtual_memory().available if spare is None else _DEVICE_SHARE * spare
    return int(memory / ((2 * layout.depth * width + _PASS_TOKENS) * unwrap(steered).dtype.itemsize))


def try_batching(steered: SteeredGenerator, max_tokens: int, replies: int, cache_tokens: int | None) -> Batched | None:
    """The cache holds all the `replies` if memory allows. If it fills up, transformers makes some wait."""
    try:
        tokens = cache_tokens or max(min(replies * max_tokens, _affordable_tokens(steered)), max_tokens)
        return Batched(steered, max(tokens + 1, 2 * _PASS_TOKENS))  # a probe reads the last token in a further pass
    except Exception as error:  # a model refuses a packed batch in whatever way it likes
        log.warning("Replies take turns through generate, since this model cannot be batched: %s", error)
        return None
