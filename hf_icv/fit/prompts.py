"""The shipped prompts, all model-written: neutral ones to measure on, and `pool.jsonl` to practise on."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from importlib.resources import files

from hf_icv.backbone.layout import Layout
from hf_icv.fit.examples import check_prompts, encode_prompts
from hf_icv.tokens.chat import TemplateRefusal, prompt_ids, showable
from hf_icv.tokens.encoding import answer_opening
from hf_icv.tokens.prompts import Messages, Prompt, as_turns
from hf_icv.tokens.tokenizing import Tokenizer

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


def practice_prompts(
    tokenizer: Tokenizer, prompts: Iterable[Prompt] | None, layout: Layout, new_tokens: int
) -> list[Messages]:
    """The user's `prompts`, which must all suit the model, or else those of the pool that do."""
    if prompts is not None:
        checked = check_prompts(prompts)
        encode_prompts(tokenizer, checked, layout, chat=True, new_tokens=new_tokens)
        return list(map(as_turns, checked))
    lines = files("hf_icv.fit").joinpath("pool.jsonl").read_text("utf-8").splitlines()
    suitable = []
    for line in lines:
        with suppress(TemplateRefusal):  # as of later turns, by a template for one exchange
            turns = showable(tokenizer, json.loads(line)["messages"])
            ids = prompt_ids(tokenizer, turns) + answer_opening(tokenizer, turns)
            if len(ids) + new_tokens <= (layout.context or math.inf):
                suitable.append(turns)
    return suitable
