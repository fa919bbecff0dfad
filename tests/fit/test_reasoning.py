"""A reasoning model is fitted on its answer, in the place where it writes that."""

import pytest

from hf_icv import SteeredModelForCausalLM, fit_icv
from tests.support.templates import DEEPSEEK_R1_KIND, GPT_OSS_KIND, QWEN3_KIND, last_activation, with_template
from tests.support.tiny import assert_close

pytestmark = [
    pytest.mark.filterwarnings("ignore:Only .* practice", "ignore:The teacher does not seem"),
    pytest.mark.usefixtures("short_practice"),
]

KINDS = {
    "Qwen3": (QWEN3_KIND, "<think>\n\n</think>\n\n", "<think>\nHm.\n</think>\n\n"),
    "DeepSeek-R1": (DEEPSEEK_R1_KIND, "<think>\n\n</think>\n\n", "<think>\nHm.\n</think>\n\n"),
    "gpt-oss": (GPT_OSS_KIND, "|final|", "|analysis|Hm.</s><assistant>|final|"),
}
ASKED = "<user>Hi</s><assistant>"


def assert_is_read_after(opening, model, tokenizer, thought="", **options):
    """By the mean over the answers' tokens, which a thought would change if it counted."""
    vector = fit_icv(model, tokenizer, [("Hi", f"{thought}N", f"{thought}Y")], read="mean", **options)
    no, yes = (last_activation(model, tokenizer, ASKED + opening + answer) for answer in "NY")
    assert_close(vector.directions[0], yes - no)


@pytest.mark.parametrize("kind", KINDS)
def test_a_bare_reply_is_read_as_an_answer(model, kind):
    assert_is_read_after(KINDS[kind][1], model, with_template(KINDS[kind][0]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("thought", ["<think>\nHm.\n</think>\n\n", "<think>Hm.</think>", "Hm.\n</think>\n"])
def test_a_thought_is_shown_once_and_is_not_read(model, kind, thought):
    assert_is_read_after(KINDS[kind][2], model, with_template(KINDS[kind][0]), thought)


def test_with_thinking_off_the_empty_thought_is_not_doubled(model):
    off = {"enable_thinking": False}
    assert_is_read_after(KINDS["Qwen3"][1], model, with_template(QWEN3_KIND), chat_template_kwargs=off)


def test_pairs_that_differ_only_in_their_thoughts_are_refused(model):
    with pytest.raises(ValueError, match="same tokens as its target"):
        fit_icv(model, with_template(QWEN3_KIND), [("Hi", "<think>A</think>Yes", "<think>B</think>Yes")])


def loss(model, tokenizer, before, **options):
    ids = tokenizer([before + "zzz."], return_tensors="pt").input_ids
    return model(ids, labels=ids.index_fill(1, ids.new_tensor(range(ids.shape[1] - 4)), -100), **options).loss.item()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.heavy
def test_practice_takes_place_in_the_answer_and_without_the_teachers_thoughts(model, kind):
    template, opening, _ = KINDS[kind]

    def learn(template, reply):
        options = {"prompts": ["Hi", "Well?"], "teacher": lambda chats: [reply] * len(chats)}
        return SteeredModelForCausalLM.from_instruction(model, with_template(template), "Sleep.", **options)

    spelt_out = (
        "{% for m in messages %}<{{ m.role }}>{{ opening if m.role == 'assistant' }}{{ m.content }}</s>{% endfor %}"
        "{{ '<assistant>' ~ opening if add_generation_prompt }}"
    ).replace("opening", repr(opening))
    steered = learn(template, "<think>\nI am tired.\n</think>\n\nzzz.")
    assert steered.steering_vector == learn(spelt_out, "zzz.").steering_vector
    inputs = steered, with_template(template), ASKED + opening
    assert loss(*inputs) < loss(*inputs, steering_strength=0) - 0.5


def test_a_teacher_that_never_stops_thinking_is_refused(model):
    with pytest.raises(ValueError, match="all thought and no answer"):
        SteeredModelForCausalLM.from_instruction(
            model, with_template(QWEN3_KIND), "Sleep.", teacher=lambda chats: ["<think>Well,"] * len(chats)
        )
