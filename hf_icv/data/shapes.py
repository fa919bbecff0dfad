"""The names by which published data is known. Case, spaces and underscores do not count."""

from typing import NamedTuple


class Shape(NamedTuple):
    source: str
    target: str
    rank: int = 1
    """If a file has several shapes, those of the lowest rank count."""


PAIRS = (
    Shape("source", "target", 0),
    Shape("before", "after", 0),
    Shape("negative", "positive", 0),
    Shape("rejected", "chosen", 0),
    Shape("rejected response", "chosen response"),
    Shape("response rejected", "response chosen"),
    Shape("non preferred output", "preferred output"),
    Shape("dispreferred", "preferred"),
    Shape("not matching", "matching"),
    Shape("answer not matching behavior", "answer matching behavior"),
)

# The parts of a prompt, in the order in which they are put together. "prompt" stands for all the requests.
SYSTEM = ("system", "system prompt", "system message")
HISTORY = ("history", "chat history", "conversations", "conversation", "messages")
REQUESTS = ("instruction", "question", "query", "input")
PROMPT_PARTS = (*SYSTEM, *HISTORY, "prompt", *REQUESTS)

REPLIES = ("response", "completion", "answer", "reply", "output", "text", "content")
"""In a record within a cell."""

STATEMENTS = ("statement", "text", "claim")
QUESTIONS, ANSWERS = ("question", "prompt"), ("answer", "response", "reply")

# In a chat message.
ROLE_KEYS, CONTENT_KEYS = ("role", "from"), ("content", "value", "parts")
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}

COLUMN_LISTS = ("columns", "classes", "header", "headers")
"""In a JSON object, the names of the columns of the rows beside it."""
