"""What a chat template puts around a reply: as the model writes it, and as a finished chat shows it."""

import reprlib
from functools import partial
from typing import Any, NamedTuple

from hf_icv.tokens.chat import MARK, render, template_variables
from hf_icv.tokens.prompts import TAGS, Messages, open_thought
from hf_icv.tokens.tokenizing import Tokenizer

_THOUGHT = "HFICVTHOUGHT"


class Framing(NamedTuple):
    """What a template puts around a reply."""

    before: str
    reply: str
    after: str


def frame_reply(tokenizer: Tokenizer, turns: Messages, reply: str) -> Framing:
    """A finished chat may render the reply in another way than it was generated, so it is only consulted."""
    finished = partial(_render_finished, tokenizer, turns)
    before = render(tokenizer, turns, add_generation_prompt=True)
    opening, _, closing = finished(MARK).rpartition(MARK)
    if reply != reply.strip() and finished(reply) == finished(reply.strip()):  # the template trims
        reply = reply.strip()
    if opening.startswith(before) and (gap := opening[len(before) :]).isspace():
        reply = gap + reply
    if not closing.strip():  # then the turn ends where the next one begins
        closing = finished(MARK, MARK).partition(MARK)[2].partition(MARK)[0]
    return Framing(before, reply, closing)


def before_answer(tokenizer: Tokenizer, turns: Messages, thought: str | None = None) -> str:
    """What the model writes between the generation prompt and its answer, if it thinks `thought` or nothing.

    For most models that is empty. A reasoning model closes its thought, and gpt-oss names its channel.
    """
    prompt = render(tokenizer, turns, add_generation_prompt=True)

    def shown(**fields: Any) -> str:
        opening = _render_finished(tokenizer, turns, MARK, **fields).rpartition(MARK)[0]
        return opening[len(prompt) :] if opening.startswith(prompt) and not opening[len(prompt) :].isspace() else ""

    if prompt.rstrip().endswith(tuple(TAGS.values())):  # thinking is switched off
        return ""
    closing, gap = open_thought(prompt), shown()
    if not thought and closing is None:
        # Some templates show an empty thought for a model that has no way to think.
        only_for_show = gap.lstrip().startswith(tuple(TAGS)) and "enable_thinking" not in template_variables(tokenizer)
        return "" if only_for_show else gap
    if not thought and str(closing) in gap:
        return gap
    if _THOUGHT in (with_thought := shown(reasoning_content=_THOUGHT, thinking=_THOUGHT)):
        return with_thought.replace(_THOUGHT, thought or "")
    # The template leaves thoughts out of a finished chat, as DeepSeek-R1's does.
    return f"{thought or ''}\n{closing}\n\n" if closing else f"<think>\n{thought}\n</think>\n\n"


def frame_finished_reply(tokenizer: Tokenizer, turns: Messages, reply: str) -> Framing:
    """As a chat shows the reply once it is over. Searching for the reply could find it in the prompt."""
    marked, whole = (_render_finished(tokenizer, turns, text) for text in (MARK, reply))
    before, found, after = marked.rpartition(MARK)
    if not (found and whole.startswith(before) and whole.endswith(after)):
        raise ValueError(
            f"The chat template rewrites the reply {reprlib.repr(reply)}, so its tokens cannot be told from "
            "the template's. Remove the markup that the template reacts to, such as a reasoning tag."
        )
    return Framing(before, whole[len(before) : len(whole) - len(after)], after)


def _render_finished(tokenizer: Tokenizer, turns: Messages, reply: str, *answers: str, **fields: Any) -> str:
    """The turns, a reply with any further `fields`, and perhaps the user's answer to that."""
    later = [{"role": "user", "content": text} for text in answers]
    return render(tokenizer, [*turns, {"role": "assistant", "content": reply, **fields}, *later])
