"""The choices of `from_demonstrations` that depend on the model and the demonstrations."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from hf_icv.adapter.calibration import CONTINUATION_TOKENS, encode_prompts
from hf_icv.fitting.demonstrations import LEAD_IN, Demonstration, Pairs, are_replies, check_pairs
from hf_icv.fitting.fit import Method
from hf_icv.fitting.neutral import NEUTRAL_PROMPTS
from hf_icv.models.capture import Read
from hf_icv.models.encoding import Prompt, has_chat_template
from hf_icv.models.layout import find_layout, require_head, resolve_layers

# As shares of the depth. Late blocks would push a lone text towards the demonstrations' very words, but a
# reply's manner can be a matter of spelling, which is settled there.
_TEXT_BLOCKS = (0.2, 0.7)
_REPLY_BLOCKS = (0.2, 1.0)


@dataclass(frozen=True)
class Choices:
    pairs: list[Demonstration] | None
    prompts: list[Prompt]
    chat: bool
    method: Method
    layers: list[int]
    lead_in: str | None


def choose(
    model: nn.Module,
    tokenizer: Any,
    pairs: Pairs | None,
    prompts: Iterable[Prompt] | None,
    method: Method | None,
    read: Read,
    layers: Iterable[int] | None,
    blocks: str | None,
) -> Choices:
    """Fill in what the caller left open, and check it all before any time goes into fitting."""
    layout = find_layout(model, blocks)
    require_head(model, "Steering")
    checked = None if pairs is None else check_pairs(pairs)
    replies = checked is not None and are_replies(checked)
    chat = replies and has_chat_template(tokenizer)
    if prompts is None:
        prompts = [pair.prompt for pair in checked or () if pair.prompt is not None] if replies else NEUTRAL_PROMPTS
    if not isinstance(prompts, str):
        prompts = list(prompts)
    encode_prompts(tokenizer, prompts, layout.context, chat=chat, new_tokens=CONTINUATION_TOKENS)
    if layers is None:
        first, last = (int(share * layout.depth) for share in (_REPLY_BLOCKS if replies else _TEXT_BLOCKS))
        layers = range(first, max(last, first + 1))
    return Choices(
        pairs=checked,
        prompts=list(prompts),
        chat=chat,
        method=method or ("mean" if checked is None else "preference"),
        layers=resolve_layers(layers, layout.depth),
        lead_in=LEAD_IN if read == "mean" else None,
    )
