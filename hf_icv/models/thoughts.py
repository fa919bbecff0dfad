"""Tell a reasoning model's thought from its answer, in the text of a reply."""

import re

TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]"}
"""What opens a thought, and what closes it."""
_CLOSING = "|".join(map(re.escape, TAGS.values()))


def split_thought(reply: str) -> tuple[str | None, str]:
    """The thought, if there is one, and the answer. The opening tag may be missing, as a template often writes it."""
    opening = next(filter(reply.lstrip().startswith, TAGS), "")
    # With none, only a closing tag at the start of a line counts. Another is one that the reply speaks of.
    *thought, answer = re.split(_CLOSING if opening else rf"(?m)^(?:{_CLOSING})", reply, maxsplit=1)
    if thought:
        return thought[0].strip().removeprefix(opening).strip(), answer.lstrip()
    return (reply.strip().removeprefix(opening).strip(), "") if opening else (None, reply)


def open_thought(text: str) -> str | None:
    """The tag that would close the thought that `text` has just opened."""
    return next((closing for opening, closing in TAGS.items() if text.rstrip().endswith(opening)), None)
