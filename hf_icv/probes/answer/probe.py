"""`AnswerProbe`: the probability that a reply's answer is right."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from hf_icv.backbone.core import Model
from hf_icv.probes.answer.features import LIKELIHOODS, encode_answers, read_answers
from hf_icv.probes.base import BaseProbe, StoredProbe
from hf_icv.tokens.chat import text_tokenizer
from hf_icv.tokens.prompts import Messages, as_turns, is_messages, question_of, split_thought
from hf_icv.tokens.tokenizing import Tokenizer


class StoredAnswer(StoredProbe):
    """An answer probe's `config.json`."""

    kind: Literal["answer"] = "answer"
    reply_tokens: Annotated[int, Field(ge=1)]
    """How much of a reply it reads."""
    accuracy: Annotated[float, Field(ge=0, le=1)]
    """The share of the model's answers that were right."""


class AnswerProbe(BaseProbe[StoredAnswer]):
    """Tells whether the model's own answer is right. Get one from `fit_answer_probe` or `from_pretrained`."""

    record, noun, card_template = StoredAnswer, "answer probe", "answer.md"
    examples_noun = "questions"

    def __repr__(self) -> str:
        return f"AnswerProbe(layer={self.layer}, validation_auroc={self.validation.layers[self.layer].auroc:.3f})"

    def score(
        self,
        model: Model,
        tokenizer: Tokenizer,
        chats: Iterable[Messages | tuple[str, str]],
        *,
        layer: int | None = None,
        batch_size: int | None = None,
    ) -> Tensor:
        """The probability that each chat's last reply is right. A chat may also be a `(question, reply)`."""
        if isinstance(chats, str) or is_messages(chats):
            raise TypeError("chats must be a list, not one text or one chat. Put it in a list.")
        runner, tokenizer = self.runner(model, batch_size), text_tokenizer(tokenizer, self.stored.chat_template_kwargs)
        checked, layer = [_checked(chat, index) for index, chat in enumerate(chats)], self.fitted_layer(layer)
        texts = encode_answers(tokenizer, checked, self.stored.reply_tokens, runner.layout.context)
        readout = self._readouts[layer]
        margins = [readout.project(part[:, 0]) for part in read_answers(runner, texts, [layer])]
        return readout.log_odds(torch.cat([torch.empty(0), *margins])).sigmoid().float()

    def _scorer_size(self, width: int) -> int:
        return width + LIKELIHOODS


def _checked(chat: Any, index: int) -> Messages:
    if isinstance(chat, tuple | list) and len(chat) == 2 and all(isinstance(each, str) for each in chat):
        chat = [*as_turns(chat[0]), {"role": "assistant", "content": chat[1]}]
    if not is_messages(chat) or len(chat) < 2 or chat[-1]["role"] != "assistant":
        raise ValueError(f"chats[{index}] must be a question and a reply, as messages that end in the assistant's.")
    if not split_thought(question_of(chat))[1].strip():
        raise ValueError(f"The last reply of chats[{index}] has no answer to judge.")
    return list(chat)
