"""The shipped prompts, all model-written: neutral ones to measure on, and `pool.jsonl` to practise on."""

import json
import math
from contextlib import suppress
from importlib.resources import files
from typing import Literal, TypeAlias

from hf_icv.backbone.layout import Layout
from hf_icv.tokens.chat import TemplateRefusal, showable
from hf_icv.tokens.encoding import up_to_answer
from hf_icv.tokens.prompts import Messages
from hf_icv.tokens.tokenizing import Tokenizer

Kind: TypeAlias = Literal["short", "long", "code", "exact"]
"""What a practice prompt asks for. A style belongs around "code", and nowhere in an "exact" reply, such as JSON."""
REPLY_TOKENS: dict[Kind, int] = {"short": 48, "long": 144, "code": 80, "exact": 48}

NEUTRAL_PROMPTS = (
    "The building at the end of the road",
    "Last Tuesday, we",
    "I picked up the newspaper and",
    "According to the article,",
    "She looked at the map and said",
    "The main thing to know about this product is",
    "When the meeting ended,",
    "My cousin recently",
    "The results of the study",
    "It was almost noon when",
    "People who live here say",
    "He wrote back to tell me that",
    "The next step is to",
    "Our visit to the island",
    "One thing about this job is",
    "The company announced that",
)

NEUTRAL_QUESTIONS = (
    "How does a compass work?",
    "What is a glacier?",
    "Tell me about owls.",
    "How do I make tea?",
    "Why does ice float?",
    "Who was Isaac Newton?",
    "What does an architect do?",
    "Give me a tip for studying.",
    "What is the Sahara?",
    "How are rainbows formed?",
    "What should I see in Paris?",
    "Explain what a battery does.",
    "Why do we dream?",
    "How is paper made?",
    "Tell me about the violin.",
    "What is a library for?",
)


def neutral_prompts(chat: bool) -> tuple[str, ...]:
    return NEUTRAL_QUESTIONS if chat else NEUTRAL_PROMPTS


def pool(tokenizer: Tokenizer, layout: Layout, kind: Kind | Literal["open"], new_tokens: int) -> list[Messages]:
    """The built-in prompts of one kind that the model's template takes, and that leave room for `new_tokens`.

    The "open" ones are short, and ask for advice or an opinion, in which a trait can show.
    """
    lines = map(json.loads, files("hf_icv.fit").joinpath("pool.jsonl").read_text("utf-8").splitlines())
    suitable = []
    for line in (line for line in lines if line.get("kind", "short") == kind):
        with suppress(TemplateRefusal):  # as of later turns, by a template for one exchange
            turns = showable(tokenizer, line["messages"])
            if len(up_to_answer(tokenizer, turns)) + new_tokens <= (layout.context or math.inf):
                suitable.append(turns)
    return suitable
