"""Chat templates that behave as those of three families of reasoning models do, and one with tools."""

from tests.support.tiny import make_tokenizer

# It may think, and a finished chat shows the last reply's thought, even an empty one.
QWEN3_KIND = (
    "{% for m in messages %}<{{ m.role }}>"
    "{% if m.role == 'assistant' and loop.last %}"
    "{{ '<think>\\n' ~ (m.reasoning_content or '') ~ '\\n</think>\\n\\n' }}{% endif %}"
    "{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>"
    "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"
)
# Its generation prompt opens a thought, and a finished chat shows none.
DEEPSEEK_R1_KIND = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content.split('</think>')[-1] }}</s>{% endfor %}"
    "{% if add_generation_prompt %}{{ '<assistant><think>\\n' }}{% endif %}"
)
# The model names a channel for its thought, and another for its answer.
GPT_OSS_KIND = (
    "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
    "{% if m.thinking and loop.last %}|analysis|{{ m.thinking }}</s><assistant>{% endif %}|final|{% endif %}"
    "{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
WITH_TOOLS = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{{ call.function.name }}({{ call.function.arguments.a + 1 }}){% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def with_template(template):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def last_activation(model, tokenizer, text):
    """Of block 0, at the last token of a text that is written out in full."""
    inputs = tokenizer([text], return_tensors="pt")
    return model(**inputs, output_hidden_states=True).hidden_states[1][0, -1].detach()
