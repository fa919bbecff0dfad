"""The prompts that a chat model practises on. Those in `pool.jsonl` are model-written."""

import json
from collections.abc import Iterable
from importlib.resources import files

from hf_icv.fitting.demonstrations import check_prompts
from hf_icv.fitting.examples import encode_prompts
from hf_icv.models.chat import Messages, Prompt, as_turns, prompt_ids, showable
from hf_icv.models.core import Tokenizer


def practice_prompts(
    tokenizer: Tokenizer, prompts: Iterable[Prompt] | None, context: int | None, new_tokens: int
) -> list[Messages]:
    """The user's `prompts`, which must all suit the model, or else those of the pool that do."""
    if prompts is not None:
        checked = check_prompts(prompts)
        encode_prompts(tokenizer, checked, context, chat=True, new_tokens=new_tokens)
        return list(map(as_turns, checked))
    lines = files("hf_icv.fitting").joinpath("pool.jsonl").read_text("utf-8").splitlines()
    pool = [showable(tokenizer, json.loads(line)["messages"]) for line in lines]
    return [turns for turns in pool if context is None or len(prompt_ids(tokenizer, turns)) + new_tokens <= context]
