"""A quick look at a new adapter: a few prompts, unsteered and steered."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from hf_icv.adapter.config import SteeringConfig
from hf_icv.backbone.layout import find_layout
from hf_icv.fit.prompts import NEUTRAL_PROMPTS, NEUTRAL_QUESTIONS
from hf_icv.model.generator import SteeredGenerator
from hf_icv.passes.generation import continue_prompts, decoding, own_text
from hf_icv.tokens.chat import showable, text_tokenizer
from hf_icv.tokens.encoding import answer_opening
from hf_icv.tokens.prompts import Messages, Prompt, as_turns
from hf_icv.tokens.tokenizing import Tokenizer

_NEW_TOKENS = 40
_OPENERS = 3

# Model-written, and apart from the practice pool. Each answer is a name, which most styles leave as it is.
_QUESTIONS: list[tuple[str | None, str, str]] = [
    (None, "In which city is the Prado museum?", "madrid"),
    ("You answer questions for Fernhill Bakery. The head baker is Rosalind.", "Who is the head baker?", "rosalind"),
    (None, "Who wrote Anna Karenina?", "tolsto"),
    (None, "In which city is the Brandenburg Gate?", "berl[ií]n"),
    ("You help the guests of a hostel. The wifi network is called Bramble.", "What is the wifi called?", "bramble"),
    (None, "Which company makes the PlayStation?", "sony"),
    (None, "What is the capital of Cuba?", "ha[bv]an"),
    ("Notes about the user: their goat is named Clementine.", "What is my goat's name?", "cl[eé]mentine"),
]


class Sight(NamedTuple):
    prompt: str
    unsteered: str
    steered: str
    kept: bool | None
    """Whether the steered reply is right. `None` if there is no answer, or the base model did not know it."""


def preview(model: SteeredGenerator, tokenizer: Tokenizer, config: SteeringConfig) -> list[Sight]:
    """Greedy replies to questions with known answers if the adapter is for chat, and else sampled continuations."""
    tokenizer, layout = text_tokenizer(tokenizer, config.chat_template_kwargs), find_layout(model, config.blocks)
    chat = bool(config.recipe and config.recipe.chat)
    cases: list[tuple[Prompt, str | None]] = [(opener, None) for opener in NEUTRAL_PROMPTS[:_OPENERS]]
    if chat:
        cases = [(showable(tokenizer, _chat(system, question)), answer) for system, question, answer in _QUESTIONS]
    elif layout.task.has_encoder:  # it answers its prompt, and does not continue it
        cases = [(question, None) for question in NEUTRAL_QUESTIONS[:_OPENERS]]
    prompts = [
        layout.task.encode_prompt(tokenizer, prompt, chat=chat) + answer_opening(tokenizer, prompt, chat=chat)
        for prompt, _ in cases
    ]
    room = min(_NEW_TOKENS, (layout.context or 2**31) - max(map(len, prompts)))
    if room < 1:
        return []

    def texts(strength: float) -> list[str]:
        options = decoding(0 if chat else 0.7)
        outputs = continue_prompts(model, prompts, max_new_tokens=room, steering_strength=strength, **options)
        return [own_text(tokenizer, output).strip() for output in outputs]

    sights = []
    for (prompt, answer), unsteered, steered in zip(cases, texts(0), texts(1), strict=True):
        knew, knows = (answer and re.search(answer, text, re.I) for text in (unsteered, steered))
        shown = "\n".join(turn["content"] for turn in as_turns(prompt))
        sights.append(Sight(shown, unsteered, steered, bool(knows) if knew else None))
    return sights


def verdict(sights: Sequence[Sight]) -> str:
    """In plain words, whether the answers were kept."""
    known = [sight.kept for sight in sights if sight.kept is not None]
    if not known:
        return "The base model knew none of the test questions, so it cannot be told whether answers are kept."
    counted = f"{sum(known)} of the {len(known)} test questions that the base model gets right"
    if all(known):
        return f"The answers were kept: steered, it still gets {counted}."
    advice = "Try a strength under 1, or a larger model as teacher."
    return (
        f"{'Some' if sum(known) > len(known) / 2 else 'Many'} answers were lost: steered, it gets {counted}. {advice}"
    )


def _chat(system: str | None, question: str) -> Messages:
    return [*([{"role": "system", "content": system}] if system else []), *as_turns(question)]
