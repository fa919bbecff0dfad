"""The prompts that a chat model practises on. Those in `pool.jsonl` are model-written."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from importlib.resources import files

from hf_icv.fitting.demonstrations import check_prompts
from hf_icv.fitting.examples import encode_prompts
from hf_icv.models.chat import TemplateRefusal, prompt_ids, showable
from hf_icv.models.core import Tokenizer
from hf_icv.models.encoding import answer_opening
from hf_icv.models.layout import Layout
from hf_icv.models.prompts import Messages, Prompt, as_turns


def practice_prompts(
    tokenizer: Tokenizer, prompts: Iterable[Prompt] | None, layout: Layout, new_tokens: int
) -> list[Messages]:
    """The user's `prompts`, which must all suit the model, or else those of the pool that do."""
    if prompts is not None:
        checked = check_prompts(prompts)
        encode_prompts(tokenizer, checked, layout, chat=True, new_tokens=new_tokens)
        return list(map(as_turns, checked))
    lines = files("hf_icv.fitting").joinpath("pool.jsonl").read_text("utf-8").splitlines()
    suitable = []
    for line in lines:
        with suppress(TemplateRefusal):  # as of later turns, by a template for one exchange
            turns = showable(tokenizer, json.loads(line)["messages"])
            ids = prompt_ids(tokenizer, turns) + answer_opening(tokenizer, turns)
            if len(ids) + new_tokens <= (layout.context or math.inf):
                suitable.append(turns)
    return suitable
