"""The names by which published data is known. Case, spaces and underscores do not count."""

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", ".txt", ".md", *JSON_SUFFIXES, ".parquet", ".xlsx")

PAIRS = (("source", "target"), ("before", "after"), ("negative", "positive"), ("rejected", "chosen"))
LONGER_PAIRS = (
    ("rejected response", "chosen response"),
    ("response rejected", "response chosen"),
    ("rejected messages", "chosen messages"),
    ("non preferred output", "preferred output"),
    ("dispreferred", "preferred"),
    ("not matching", "matching"),
    ("answer not matching behavior", "answer matching behavior"),
)
"""These count in a file that has none of `PAIRS`."""

# The parts of a prompt, in the order in which they are put together. "prompt" stands for all the requests.
TOOLS = ("tools", "functions")
SYSTEM = ("system", "system prompt", "system message")
CHATS = ("conversations", "conversation", "messages", "chat")
HISTORY = ("history", "chat history", *CHATS)
REQUESTS = ("instruction", "question", "query", "input")
PROMPT_PARTS = (*TOOLS, *SYSTEM, *HISTORY, "prompt", *REQUESTS)

# Patterns in the names of other columns that may belong to a prompt.
_ASKS = "task|text|human|problem|q|goal"
_SETTING = r"\bsys|context|passage|evidence|premise|^document$|history|dialog|turns|previous|persona\b|tools|tool call"
CONTEXT_HINT = rf"{_SETTING}|reasoning|thinking|thought|template kwargs"
PROMPT_HINT = rf"{_SETTING}|prompt|question|query|instruction|input|request|user|message|conversation|^({_ASKS})$"
# And in those of columns that may be the labels, or that are not, whatever they hold.
LABEL_HINT = r"\blabels?\b|^is |^is(true|correct)$|\b(class|truth|true|false|verdict|gold|sentiment|kto tag)$"
NO_LABEL_HINT = r"^$|^unnamed|\b(id|idx|index|row|split|fold|lang|language|version)$|^group$"

NOTE_HINT = (
    r"\b(id|index|url|link|source|category|topic|tag|domain|model|name|author|country|date|time|timestamp|score|rating"
    r"|note|comment|remark|reason|rationale|explanation|justification|critique|feedback|meta|metadata|annotation"
    r"|header|type|reviewer|annotator|created|updated|at|by)s?[\W\d]*$"
)
"""What is said about an example, and is no part of it."""

MEDIA = ("image", "images", "audio", "audios", "video", "videos", "attachments", "files", "documents")
UNREADABLE = (*MEDIA, "channel", "recipient", "is error", "function calls", "tool calls", "reasoning details", "label")
"""Fields of a message that have a meaning, but no place in OpenAI's text messages."""

STATEMENTS = ("statement", "text", "claim")
NEGATIONS = ("negation", "negations", "negated", "negated statement")
ANSWERS, COMPLETIONS = ("answer", "response", "reply"), ("completion", "output")
ACCEPTED = ("answers", "answer", "aliases")
"""The right answers to a question."""
REPLIES = (*ANSWERS, *COMPLETIONS, "text", "content")
"""In a record within a cell."""

# In a chat message.
ROLE_KEYS, CONTENT_KEYS = ("role", "from"), ("content", "value", "parts", "refusal")
CALL_KEYS, THOUGHTS = ("tool_calls", "function_call"), ("reasoning_content", "thinking", "reasoning")
ROLES = ("system", "developer", "user", "assistant", "tool")
ROLE_NAMES = (
    {"human": "user", "prompter": "user", "tool call": "function call"}
    | dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai"), "assistant")
    | dict.fromkeys(("function", "observation", "function response", "tool response", "ipython"), "tool")
)

COLUMN_LISTS = ("columns", "classes", "header", "headers")
"""In a JSON object, the names of the columns of the rows beside it."""
