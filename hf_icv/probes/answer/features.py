"""What an answer probe reads of a reply: its mean activation, and how likely the model finds its tokens."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from hf_icv.backbone.batches import Batch
from hf_icv.backbone.devices import send
from hf_icv.backbone.hooks import Reader, hooked
from hf_icv.backbone.modes import evaluating
from hf_icv.passes.capture import check_finite
from hf_icv.passes.likelihood import predict
from hf_icv.passes.runner import Runner
from hf_icv.progress import progress
from hf_icv.tokens.encoding import Encoded, check_fits, encode_replies
from hf_icv.tokens.prompts import Messages, question_of
from hf_icv.tokens.tokenizing import Tokenizer

LIKELIHOODS = 2  # the mean and the least log-probability, which follow the activation
_AT_ONCE = 256


def encode_answers(tokenizer: Tokenizer, chats: Sequence[Messages], tokens: int, context: int | None) -> list[Encoded]:
    """The first `tokens` of each chat's last reply, as the model would write them."""
    replies = encode_replies(tokenizer, [(chat[:-1], question_of(chat)) for chat in chats])
    texts = [Encoded(text.ids[: text.start + tokens], text.start) for text, _ in replies]
    for index, text in enumerate(texts):
        check_fits(len(text.ids), context, f"chats[{index}]")
    return texts


def read_answers(runner: Runner, texts: Sequence[Encoded], layers: Sequence[int]) -> Iterator[Tensor]:
    """Float32 [texts, layers, hidden + 2] on the CPU, a part at a time."""
    with progress(total=len(texts), desc="Reading activations", unit="text") as bar:
        for first in range(0, len(texts), _AT_ONCE):
            part = texts[first : first + _AT_ONCE]
            found = torch.empty(len(part), len(layers), runner.layout.width + LIKELIHOODS, device=runner.device)
            with evaluating(runner.model):
                for batch, rows in runner.map(partial(_read, runner, part, layers), part):
                    found[send(batch.members, runner.device)] = rows
                    bar.update(len(rows))
            check_finite(found := found.cpu(), layers, runner.dtype)
            yield found


def _read(runner: Runner, texts: Sequence[Encoded], layers: Sequence[int], batch: Batch) -> Tensor:
    own = [slots[texts[member].start :] for member, slots in zip(batch.members, batch.slots, strict=True)]
    paths, blocks, means = [send(slots, runner.device) for slots in own], runner.layout.blocks(runner.model), {}

    def see(layer: int, hidden: Tensor) -> None:
        flat = hidden.flatten(0, 1).to(runner.device)
        means[layer] = torch.stack([flat[path].float().mean(dim=0) for path in paths])

    predictions = predict(runner, batch, texts, during=hooked(Reader(see), {layer: blocks[layer] for layer in layers}))
    log_probs = predictions.of_targets().clamp_min(-1e2).split(predictions.sizes)  # a model may rule a token out
    likelihoods = torch.stack([torch.stack([each.mean(), each.min()]) for each in log_probs])
    return torch.stack([torch.cat([means[layer], likelihoods], dim=1) for layer in layers], dim=1)
