"""Whoever writes the examples that an adapter or a probe learns from: a model, or a function."""

import math
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from torch import nn

from hf_icv.backbone.core import Model, require_head, unwrap
from hf_icv.backbone.identity import is_hub_id
from hf_icv.backbone.workers import ALONE, Workers
from hf_icv.passes.generation import continue_greedily, end_tokens, own_text
from hf_icv.passes.runner import Runner
from hf_icv.text.sentences import is_cut_off, whole_sentences
from hf_icv.tokens.chat import has_chat_template, showable, text_tokenizer
from hf_icv.tokens.encoding import up_to_answer
from hf_icv.tokens.prompts import Messages, split_thought
from hf_icv.tokens.tokenizing import Tokenizer

Chat: TypeAlias = list[dict[str, Any]]
TeacherLike: TypeAlias = tuple[Model, Tokenizer] | Callable[[list[Chat]], Iterable[str]]


_CHATS_AT_ONCE = 64  # for a function, which may call an API that has a limit


class Written(NamedTuple):
    text: str
    ended: bool
    """Whether the writer ended its turn here, and was not cut off."""


class Teacher(Protocol):
    @property
    def name(self) -> str:
        """For a card, so it holds no local path."""

    def has_room(self, chat: Messages, new_tokens: int) -> bool: ...

    def write(self, chats: Sequence[Messages], new_tokens: Sequence[int]) -> list[Written]:
        """A reply to each chat, of up to its `new_tokens`."""


@dataclass(frozen=True)
class ModelTeacher:
    runner: Runner
    tokenizer: Tokenizer
    workers: Workers = ALONE

    @property
    def name(self) -> str:
        name = str(unwrap(self.runner.model).name_or_path)
        return name if is_hub_id(name) else "a local model"

    def has_room(self, chat: Messages, new_tokens: int) -> bool:
        return self._fits(self._encode(chat), new_tokens)

    def write(self, chats: Sequence[Messages], new_tokens: Sequence[int]) -> list[Written]:
        """The reply to a chat that the context cannot hold is empty."""
        prompts = {at: ids for at, ids in enumerate(map(self._encode, chats)) if self._fits(ids, new_tokens[at])}
        replies, ends = [Written("", False)] * len(chats), end_tokens(self.runner.model)
        limits = [new_tokens[index] for index in prompts]
        texts = continue_greedily(self.runner, list(prompts.values()), limits, None, self.workers) if prompts else []
        for index, text in zip(prompts, texts, strict=True):
            # A reply that is cut off can end in part of a character.
            words = own_text(self.tokenizer, text).rstrip("\N{REPLACEMENT CHARACTER}").strip()
            replies[index] = Written(words, text.ids[-1] in ends)
        return _without_thoughts(replies)

    def _fits(self, ids: tuple[int, ...], new_tokens: int) -> bool:
        return len(ids) + new_tokens <= (self.runner.layout.context or math.inf)

    def _encode(self, chat: Messages) -> tuple[int, ...]:
        return up_to_answer(self.tokenizer, showable(self.tokenizer, chat))


@dataclass(frozen=True)
class FunctionTeacher:
    function: Callable[[list[Chat]], Iterable[str]]
    workers: Workers = ALONE
    name: str = "a function"

    def has_room(self, chat: Messages, new_tokens: int) -> bool:
        return True

    def write(self, chats: Sequence[Messages], new_tokens: Sequence[int]) -> list[Written]:
        """The main process alone calls it, since it may cost money."""
        return self.workers.once(partial(self._ask, chats))

    def _call(self, chats: Sequence[Messages]) -> list[str]:
        returned = self.function([[dict(turn) for turn in chat] for chat in chats])
        replies = (
            list(returned) if isinstance(returned, Iterable) and not isinstance(returned, str | Mapping | set) else None
        )
        if replies is None or len(replies) != len(chats) or not all(isinstance(reply, str) for reply in replies):
            raise ValueError(
                f"The teacher was given {len(chats)} chats and returned {reprlib.repr(replies or returned)}. "
                "It must return a list with one string for each chat."
            )
        return replies

    def _ask(self, chats: Sequence[Messages]) -> list[Written]:
        parts = (chats[first : first + _CHATS_AT_ONCE] for first in range(0, len(chats), _CHATS_AT_ONCE))
        replies = [reply for part in parts for reply in self._call(part)]
        replies = [reply.text for reply in _without_thoughts([Written(reply, True) for reply in replies])]
        # Where most replies have no stop at all, that is their style.
        stopless = sum(is_cut_off(whole_sentences(reply)) for reply in replies) > len(replies) / 2
        return [Written(reply.strip(), stopless or not is_cut_off(reply)) for reply in replies]


def _without_thoughts(replies: Sequence[Written]) -> list[Written]:
    parts = [split_thought(reply.text) for reply in replies]
    if sum(thought is not None and not answer for thought, answer in parts) > len(parts) / 2:
        raise ValueError(
            "The teacher's replies are all thought and no answer, so there is nothing to learn from. If it is a "
            "model, end its chat template's generation prompt with <think>, which hf_icv then closes. If it is a "
            "function, let it finish its replies."
        )
    return [Written(answer, reply.ended) for reply, (_, answer) in zip(replies, parts, strict=True)]


def make_teacher(
    given: TeacherLike, batch_size: int | None, template_kwargs: Mapping[str, Any] | None, workers: Workers
) -> Teacher:
    if isinstance(given, tuple | list) and len(given) == 2:
        model, tokenizer = given
        runner = Runner(model, batch_size=batch_size)
        require_head(model, "A teacher")
        if not has_chat_template(tokenizer):
            raise ValueError("The teacher's tokenizer has no chat template. Use a chat model as the teacher.")
        return ModelTeacher(runner, text_tokenizer(tokenizer, template_kwargs), workers)
    if not callable(given) or isinstance(given, nn.Module):
        raise TypeError(
            f"teacher must be a (model, tokenizer), or a function from a list of chats to their replies, "
            f"not a {type(given).__name__}."
        )
    return FunctionTeacher(given, workers)
