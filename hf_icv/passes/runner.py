"""Run a model over many texts in as few tokens as it allows, within the memory that there is."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor, nn

from hf_icv.backbone.batches import Batch, Row, group_rows, packed_rows, plain_rows
from hf_icv.backbone.core import Model, input_device, unwrap, vocabulary_size, without_cache
from hf_icv.backbone.devices import spare_bytes, statistics_device
from hf_icv.backbone.hooks import Reader, hooked
from hf_icv.backbone.layout import find_layout
from hf_icv.backbone.modes import evaluating
from hf_icv.tokens.encoding import Encoded

Result = TypeVar("Result")

_CPU_TOKENS = 768  # beyond this, activations fall out of the cache and each token costs more
_ACCELERATOR_TOKENS = 8192  # more would only add padding
_BYTES_PER_NUMBER = 256  # a generous measure of what a pass holds for each number of a token's activation
_TRAINING_TOKENS = 1024  # a backward pass holds several MB for each token of an 8B model
_SHORTEST_ROW = 256
_LONGEST_ROW = 4096  # a packed row's attention mask grows with its square

_packs: WeakKeyDictionary[nn.Module, dict[tuple[Any, ...], bool]] = WeakKeyDictionary()


class _Done(Exception):
    """Ends a forward pass once the deepest block wanted has run."""


class Runner:
    """Runs a model over tokenized texts, in batches.

    Args:
        batch_size: The most texts in one forward pass. By default a token budget decides.
        repeated: Whether many passes will follow, which makes even a small saving from packing worth a trial.
    """

    def __init__(
        self, model: Model, *, batch_size: int | None = None, blocks: str | None = None, repeated: bool = False
    ) -> None:
        if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
            raise ValueError(f"batch_size must be a positive integer or None, not {batch_size!r}.")
        self.model = model
        self.layout = find_layout(model, blocks)
        self.batch_size = batch_size
        self.repeated = repeated
        self.always_packs = False
        self.device = input_device(model)
        self.dtype: torch.dtype = unwrap(model).dtype
        self.home = statistics_device(self.device)
        self.budget = _CPU_TOKENS if self.device.type == "cpu" else _ACCELERATOR_TOKENS
        if (spare := spare_bytes(self.device)) is not None:
            self.budget = min(max(spare // (_BYTES_PER_NUMBER * self.layout.width), _CPU_TOKENS), self.budget)
        self.generates: bool = unwrap(model).can_generate()
        self._without_cache = without_cache(unwrap(model))

    def for_training(self, *, uneven: bool = False) -> "Runner":
        """The same, for many passes that each keep their activations for a backward pass.

        Texts of `uneven` lengths are packed even if they share little, since that saves their padding.
        """
        runner = self.for_many_passes()
        runner.always_packs = uneven
        runner.budget = min(runner.budget, _TRAINING_TOKENS)
        return runner

    def for_many_passes(self) -> "Runner":
        """The same, with `repeated` set."""
        return Runner(self.model, batch_size=self.batch_size, blocks=self.layout.path, repeated=True)

    def map(self, work: Callable[[Batch], Result], texts: Sequence[Encoded]) -> Iterator[tuple[Batch, Result]]:
        """Call `work` on batches that cover the texts, with smaller ones if memory runs out."""
        self.check_vocabulary(texts)
        groups = self._groups(self._rows(texts))
        while groups:
            batch = self.layout.task.collate(groups.pop(0), self.device, self.dtype)
            try:
                result = work(batch)
            except RuntimeError as error:
                if len(batch.members) == 1 or not should_reduce_batch_size(error):
                    raise
            else:
                yield batch, result
                continue
            # Outside the handler, whose traceback would keep the failed pass's tensors alive.
            clear_device_cache(garbage_collection=True)
            self.batch_size = len(batch.members) // 2
            left = {*batch.members, *(index for group in groups for row in group for index in row.columns)}
            rows = [row for index, row in enumerate(plain_rows(texts)) if index in left]
            groups = self._groups(rows)

    def read_blocks(self, batch: Batch, layers: Sequence[int], reduce: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """`reduce` of each block's output, flattened to [rows × columns, hidden]. No later block runs."""
        blocks = self.layout.blocks(self.model)
        seen: dict[int, Tensor] = {}

        def see(layer: int, hidden: Tensor) -> None:
            if hidden.shape[:2] != batch.offsets.shape:
                raise ValueError(
                    f"Block {layer} returned {hidden.shape[1]} positions for {batch.offsets.shape[1]} "
                    "tokens, so its activations cannot be matched to the text. Models that add positions of "
                    "their own, by padding or prompt tuning, are not supported."
                )
            seen[layer] = reduce(hidden.flatten(0, 1))
            if len(seen) == len(layers):
                raise _Done

        with hooked(Reader(see), {layer: blocks[layer] for layer in layers}), suppress(_Done):
            self.forward(batch)
        return [seen[layer] for layer in layers]

    def forward(self, batch: Batch, **options: Any) -> Any:
        """The model's output for the batch, with no cache."""
        return self.model(**batch.inputs, **self._without_cache, **options)

    def is_close(self, fast: Tensor, plain: Tensor) -> bool:
        """Whether the results of two ways to run the model differ by no more than rounding."""
        tolerance = max(1e-4, 4 * torch.finfo(self.dtype).eps)
        return bool((fast.float() - plain.float()).norm() <= tolerance * plain.float().norm())

    def check_vocabulary(self, texts: Sequence[Encoded]) -> None:
        size = None
        with suppress(NotImplementedError):
            size = getattr(unwrap(self.model).get_input_embeddings(), "num_embeddings", None)
        if size is not None and (largest := max((max(text.ids) for text in texts), default=0)) >= size:
            raise ValueError(
                f"The tokenizer gave token {largest}, but the model knows {size}. Use the model's own tokenizer."
            )

    def _groups(self, rows: Sequence[Row]) -> list[list[Row]]:
        # Some encoders let padding reach the text, through a convolution or a Fourier transform.
        most_padding = 0 if self.layout.looks_ahead else self.budget // 16  # about what one more forward pass costs
        return list(group_rows(rows, self.budget, self.batch_size, most_padding))

    def _rows(self, texts: Sequence[Encoded]) -> list[Row]:
        plain = plain_rows(texts)
        longest = max((len(text.ids) for text in texts), default=1)
        longest += -longest % 32  # few distinct sizes, so few trials
        limit = min(max(_SHORTEST_ROW, 3 * longest), self.layout.context or _LONGEST_ROW, _LONGEST_ROW)
        if limit <= longest or not self.layout.task.packs or self.layout.looks_ahead:
            return plain
        packed = packed_rows(texts, limit, self.batch_size)
        saved = sum(len(row.tokens) for row in plain) - sum(len(row.tokens) for row in packed)
        worth_a_trial = self.always_packs or saved > (longest if self.repeated else limit + longest)
        return packed if worth_a_trial and self._can_pack(limit, longest) else plain

    def _can_pack(self, limit: int, longest: int) -> bool:
        known = _packs.setdefault(self.model, {})
        key = (limit, longest, self.dtype, unwrap(self.model).config._attn_implementation)
        if key not in known:
            try:
                known[key] = self._packing_is_exact(limit, longest)
            except Exception:  # a model refuses a tree-shaped mask in whatever way it likes
                known[key] = False
        return known[key]

    def _packing_is_exact(self, limit: int, longest: int) -> bool:
        """Try the worst case: the longest text, with a whole row between its first token and the rest.

        Recurrent layers, attention windows and positions taken from the column all fail this.
        """
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(vocabulary_size(self.model) // 2, (limit,), generator=generator).tolist()
        text = Encoded(tuple(ids[:longest]), 0)
        row = Row()
        for index, start in enumerate(range(longest, limit, longest - 1), start=1):
            row.add(index, Encoded((ids[0], *ids[start : start + longest - 1]), 0))
        row.add(0, text)

        def read(rows: list[Row]) -> Tensor:
            batch = self.layout.task.collate(rows, self.device, self.dtype)
            last = batch.slots[-1][1:]
            return self.read_blocks(batch, self.layout.resolve(None)[-1:], lambda hidden: hidden[last].float())[0]

        with evaluating(self.model):
            packed, plain = read([row]), read(plain_rows([text]))
        return self.is_close(packed, plain)
