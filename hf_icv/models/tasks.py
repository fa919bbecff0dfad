"""What differs between kinds of model: how to load one, encode for it, find its blocks and run it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM

from hf_icv.models.batches import Batch, Row, collate
from hf_icv.models.core import Core, Model, Tokenizer, require_head, unwrap
from hf_icv.models.encoding import Reply, encode_reply
from hf_icv.models.prompts import Prompt


class Task:
    """A model that is only run forward, such as a headless one. Other kinds override what differs."""

    auto_class: ClassVar[Any] = AutoModel

    def accepts(self, core: Core) -> bool:
        return not core.config.is_encoder_decoder

    def require(self, model: Model, purpose: str) -> None:
        """Refuse a model of another kind."""
        if not self.accepts(core := unwrap(model)):
            raise ValueError(
                f"{purpose} needs a model that {self.auto_class.__name__} loads, and {type(core).__name__} is not one."
            )

    def load(self, name: str, **options: Any) -> Core:
        core: Core = self.auto_class.from_pretrained(name, **options)
        return core

    def encode(self, tokenizer: Tokenizer, text: str, prompt: Prompt | None, *, chat: bool) -> Reply:
        """The tokens of `text` as the model's answer to `prompt`."""
        return encode_reply(tokenizer, text, prompt, chat=chat)

    def block_lists(self, core: Core) -> Iterator[str]:
        """Paths of the lists as long as the model is deep: those in the decoder first, outermost first."""
        config = core.config.get_text_config(decoder=True)
        depths = [getattr(config, name, None) for name in ("num_hidden_layers", "decoder_layers", "num_layers")]
        in_decoder = set(core.get_decoder().modules())
        lists = [
            (module not in in_decoder, path.count("."), path)
            for path, module in core.named_modules()
            if isinstance(module, nn.ModuleList) and len(module) in depths
        ]
        return (path for *_, path in sorted(lists))

    def inputs(self, ids: Tensor) -> dict[str, Tensor]:
        """Arguments of `forward` that send `ids` [rows, tokens] through the blocks."""
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def collate(self, rows: Sequence[Row], device: torch.device, dtype: torch.dtype) -> Batch:
        """Encoded texts as one forward pass."""
        return collate(rows, device, dtype)

    def tokens_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
        """Among a call's arguments, the ids or embeddings that go through the blocks. Both start [rows, tokens]."""
        for value in (kwargs.get("inputs_embeds"), kwargs.get("input_ids"), kwargs.get("inputs"), *args[:1]):
            if isinstance(value, Tensor):
                return value
        return None

    def prompt_shape(self, kwargs: Mapping[str, Any]) -> tuple[int, int]:
        """For `generate`, the number of prompts and their padded width, counting a carried-over cache."""
        inputs, mask = self.tokens_of((), kwargs), kwargs.get("attention_mask")
        if inputs is None:
            return 1, 1  # generation starts from the BOS token
        if inputs.ndim < 2:
            raise ValueError(f"The input has shape {list(inputs.shape)}, not [prompts, tokens]. Add a batch dimension.")
        return len(inputs), mask.shape[1] if isinstance(mask, Tensor) and mask.ndim == 2 else inputs.shape[1]


class CausalLM(Task):
    """A decoder with a language-model head."""

    auto_class = AutoModelForCausalLM

    def accepts(self, core: Core) -> bool:
        return super().accepts(core) and core.can_generate()

    def require(self, model: Model, purpose: str) -> None:
        require_head(model, purpose)
        super().require(model, purpose)


CAUSAL_LM, FORWARD_ONLY = CausalLM(), Task()
TASKS = [CAUSAL_LM, FORWARD_ONLY]  # the first that accepts a model is its task


def task_of(model: Model) -> Task:
    if not isinstance(model, nn.Module) or not hasattr(core := unwrap(model), "config"):
        raise TypeError(
            f"Expected a loaded transformers model, got {type(model).__name__}. "
            "Load one with AutoModelForCausalLM.from_pretrained."
        )
    for task in TASKS:
        if task.accepts(core):
            return task
    raise ValueError(f"{type(core).__name__} is an encoder-decoder, and hf_icv works on decoder-only models.")
