"""What differs between kinds of model: how to encode for one, find its blocks and run it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from hf_icv.backbone.batches import Batch, Row, collate, collate_halves
from hf_icv.backbone.core import Core, Model, unwrap
from hf_icv.tokens.encoding import (
    Exchange,
    Reply,
    encode_prompt,
    encode_replies,
    encode_seq2seq,
    encode_whole,
    trailing_tokens,
)
from hf_icv.tokens.prompts import Prompt
from hf_icv.tokens.tokenizing import Tokenizer

DEPTH_NAMES = ("num_hidden_layers", "decoder_layers", "num_decoder_layers", "num_layers")


class Task:
    """One stack of blocks that is only run forward, as in an encoder. Other kinds override what differs."""

    has_encoder: ClassVar[bool] = False
    """Whether a prompt goes to a stack of its own, and not through the blocks that are steered."""
    packs: ClassVar[bool] = True
    """Whether it is worth a trial to pack several texts into one row."""

    def encode_prompt(self, tokenizer: Tokenizer, prompt: Prompt, *, chat: bool) -> tuple[int, ...]:
        """The tokens that the model is given."""
        return encode_whole(tokenizer, prompt, chat=chat)

    def encode(self, tokenizer: Tokenizer, exchanges: Sequence[Exchange]) -> list[Reply]:
        """The tokens of each text as the model's answer to its prompt."""
        replies, tail = encode_replies(tokenizer, exchanges), trailing_tokens(tokenizer)
        return [reply if reply.end else Reply(reply.text._replace(tail=tail)) for reply in replies]

    def positions(self, prompt: int, answer: int) -> int:
        """How much of the model's context a prompt and an answer of these lengths take."""
        return prompt + answer

    def block_lists(self, core: Core) -> Iterator[str]:
        """Paths of the lists as long as the model is deep: those in the decoder first, outermost first."""
        config = core.config.get_text_config(decoder=True)
        depths = [getattr(config, name, None) for name in DEPTH_NAMES]
        in_decoder = set(core.get_decoder().modules())
        lists = [
            (module not in in_decoder, path.count("."), path)
            for path, module in core.named_modules()
            if isinstance(module, nn.ModuleList) and len(module) in depths
        ]
        # XLM has no blocks, but a list for each of their parts.
        parents = [path.rpartition(".")[0] for *_, path in lists]
        return (path for *_, path in sorted(lists) if core.can_generate() or parents.count(path.rpartition(".")[0]) < 4)

    def inputs(self, ids: Tensor) -> dict[str, Tensor]:
        """Arguments of `forward` that send `ids` [rows, tokens] through the blocks."""
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def prompt_inputs(self, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """Arguments of `generate` for padded prompts."""
        return {"input_ids": ids, "attention_mask": mask}

    def collate(self, rows: Sequence[Row], device: torch.device, dtype: torch.dtype) -> Batch:
        """Encoded texts as one forward pass."""
        return collate(rows, device, dtype)

    def tokens_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
        """Among a call's arguments, the ids or embeddings that go through the blocks. Both start [rows, tokens]."""
        return _first_tensor(*map(kwargs.get, ("inputs_embeds", "input_ids", "inputs")), *args[:1])

    def prompt_shape(self, kwargs: Mapping[str, Any]) -> tuple[int, int]:
        """For `generate`, the number of prompts and how many columns they fill in the blocks, counting a cache."""
        inputs, mask = Task.tokens_of(self, (), kwargs), kwargs.get("attention_mask")
        if inputs is None:
            return 1, 1  # generation starts from the BOS token
        if inputs.ndim < 2:
            raise ValueError(f"The input has shape {list(inputs.shape)}, not [prompts, tokens]. Add a batch dimension.")
        return len(inputs), mask.shape[1] if isinstance(mask, Tensor) and mask.ndim == 2 else inputs.shape[1]


class CausalLM(Task):
    """A decoder that continues its prompt. Images or sounds, if it takes any, are among the prompt's tokens."""

    def encode_prompt(self, tokenizer: Tokenizer, prompt: Prompt, *, chat: bool) -> tuple[int, ...]:
        return encode_prompt(tokenizer, prompt, chat=chat)

    def encode(self, tokenizer: Tokenizer, exchanges: Sequence[Exchange]) -> list[Reply]:
        return encode_replies(tokenizer, exchanges)


class PrefixLM(CausalLM):
    """A decoder that reads its prompt in both directions, as PaliGemma does, and must be told where that ends."""

    packs = False

    def prompt_inputs(self, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        return super().prompt_inputs(ids, mask) | {"token_type_ids": torch.zeros_like(ids)}

    def collate(self, rows: Sequence[Row], device: torch.device, dtype: torch.dtype) -> Batch:
        batch = super().collate(rows, device, dtype)
        batch.inputs["token_type_ids"] = (batch.offsets > 0).long()
        return batch


@dataclass(frozen=True)
class EncoderDecoder(Task):
    """An encoder reads the prompt, and the decoder's blocks are steered. Its first token counts as the prompt's end."""

    has_encoder, packs = True, False

    first_token: int

    def encode(self, tokenizer: Tokenizer, exchanges: Sequence[Exchange]) -> list[Reply]:
        return [encode_seq2seq(tokenizer, *exchange, self.first_token) for exchange in exchanges]

    def positions(self, prompt: int, answer: int) -> int:
        return max(prompt, 1 + answer)

    def inputs(self, ids: Tensor) -> dict[str, Tensor]:
        # Longer for the encoder, so that a trial can tell the two stacks apart.
        return super().inputs(ids.repeat(1, 2)) | {"decoder_input_ids": ids}

    def collate(self, rows: Sequence[Row], device: torch.device, dtype: torch.dtype) -> Batch:
        return collate_halves(rows, self.first_token, device)

    def tokens_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor | None:
        """With no tokens of its own, the decoder gets the labels or else the encoder's tokens, shifted."""
        labels = kwargs.get("labels")
        own = kwargs.get("decoder_inputs_embeds"), kwargs.get("decoder_input_ids"), *args[2:3]
        return _first_tensor(*own, labels if getattr(labels, "ndim", 0) == 2 else None, super().tokens_of(args, kwargs))

    def prompt_shape(self, kwargs: Mapping[str, Any]) -> tuple[int, int]:
        encoded = kwargs.get("encoder_outputs")
        return super().prompt_shape(kwargs)[0] if encoded is None else len(encoded[0]), 1


def task_of(model: Model) -> Task:
    if not isinstance(model, nn.Module) or not hasattr(core := unwrap(model), "config"):
        raise TypeError(
            f"Expected a loaded transformers model, got {type(model).__name__}. "
            "Load one with an Auto class, such as AutoModelForCausalLM.from_pretrained."
        )
    if core.config.is_encoder_decoder:
        return EncoderDecoder(_first_decoder_token(core))
    if not core.can_generate():
        return Task()
    both_ways = getattr(core.config.get_text_config(decoder=True), "use_bidirectional_attention", None) is True
    return PrefixLM() if both_ways else CausalLM()


def _first_decoder_token(core: Core) -> int:
    """As `generate` chooses it."""
    settings = getattr(core, "generation_config", None), core.config
    tokens = (getattr(each, name, None) for name in ("decoder_start_token_id", "bos_token_id") for each in settings)
    return next((token for token in tokens if isinstance(token, int)), 0)


def _first_tensor(*values: Any) -> Tensor | None:
    return next((value for value in values if isinstance(value, Tensor)), None)
