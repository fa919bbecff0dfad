"""Text such as a steered model meets and writes."""

from collections.abc import Iterable

from hf_icv.adapter.wrapper import SteeredBase
from hf_icv.fitting.examples import encode_prompts
from hf_icv.fitting.neutral import NEUTRAL_PROMPTS
from hf_icv.fitting.pool import practice_prompts
from hf_icv.models.chat import has_chat_template
from hf_icv.models.core import Tokenizer
from hf_icv.models.encoding import Encoded
from hf_icv.models.greedy import continue_greedily
from hf_icv.models.prompts import Prompt
from hf_icv.models.runner import Runner
from hf_icv.models.sampling import continue_prompts, decoding

_NEW_TOKENS = 32
_FEWEST_PROMPTS = 8
_SAMPLES = 2  # of each opening, or three times that if there are no chats


def sample_texts(
    steered: SteeredBase, tokenizer: Tokenizer, prompts: Iterable[Prompt] | None, *, replies: bool
) -> list[Encoded]:
    """Replies to the practice pool and continuations of neutral openings, or else of `prompts`, as `replies` says."""
    runner, chats = Runner(steered, blocks=steered.steering.layout.path), has_chat_template(tokenizer)

    def encoded(given: Iterable[Prompt], chat: bool) -> list[tuple[int, ...]]:
        return encode_prompts(tokenizer, given, runner.layout, chat=chat, new_tokens=_NEW_TOKENS)

    def sampled(contexts: list[tuple[int, ...]]) -> list[Encoded]:
        return continue_prompts(steered, contexts, max_new_tokens=_NEW_TOKENS, **decoding(1.0))

    if prompts is not None:
        if len(contexts := list(dict.fromkeys(encoded(prompts, replies)))) < _FEWEST_PROMPTS:
            raise ValueError(f"A LoRA needs at least {_FEWEST_PROMPTS} different prompts, and a hundred work well.")
        return sampled(contexts)
    texts = sampled(encoded(NEUTRAL_PROMPTS, False) * _SAMPLES * (1 if chats else 3))
    if chats and (pool := practice_prompts(tokenizer, None, runner.layout, _NEW_TOKENS)):
        texts += continue_greedily(runner, encoded(pool, True), _NEW_TOKENS, "Writing sample replies")
    return texts
