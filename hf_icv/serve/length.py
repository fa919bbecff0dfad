"""Find that a prompt is far too long without tokenizing all of it, which takes a second for each megabyte."""

from hf_icv.tokens.chat import render, renders_text
from hf_icv.tokens.prompts import Prompt, as_turns, question_of
from hf_icv.tokens.tokenizing import Tokenizer, tokenize

_CUT_TOKENS = 1024  # A cut can break one token of 256 characters into as many as its bytes.
_CHARACTERS_A_TOKEN = 6  # a little more than in prose, for which the first try then suffices
_LOOK_AHEAD = 256
_LEAST_GROWTH, _MOST_GROWTH = 2, 16  # the least keeps the tries few, whatever the text


def is_far_too_long(tokenizer: Tokenizer, prompt: Prompt, limit: int) -> bool:
    """True only if it has more than `limit` tokens. One that passes may still be too long, and needs counting."""
    most = limit + _CUT_TOKENS
    size = most * _CHARACTERS_A_TOKEN
    if sum(len(question_of([turn])) for turn in as_turns(prompt)) <= size:
        return False
    text = _as_tokenized(tokenizer, prompt)
    while size < len(text):
        # A token such as <mask> swallows all the spaces before it, so the start must show what ends a run of them.
        start = text[:size] + text[size:].lstrip()[:_LOOK_AHEAD]
        if (count := len(tokenize(tokenizer, [start], special=False)[0].ids)) > most:
            return True
        # Go a little past where this rate reaches the limit, but not to the very end on the word of a sparse start.
        size = round(size * min(max(1.1 * most / (count or 1), _LEAST_GROWTH), _MOST_GROWTH))
    return False


def _as_tokenized(tokenizer: Tokenizer, prompt: Prompt) -> str:
    """A template may leave much out, such as the spaces around a message or the thoughts in an earlier reply."""
    if isinstance(prompt, str):
        return prompt
    if renders_text(tokenizer):
        return render(tokenizer, prompt, add_generation_prompt=True)
    return "".join(question_of([turn]).strip() for turn in prompt)
