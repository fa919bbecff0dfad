import warnings

import pytest

from benchmarks.manners import pairs_of, questions
from hf_icv import FitWarning
from hf_icv.backbone.layout import find_layout
from hf_icv.fit.examples import check_pairs
from hf_icv.fit.methods.practice.replies import instructed_replies, rewritten_replies
from hf_icv.fit.methods.practice.teachers import FunctionTeacher
from hf_icv.fit.prompts import practice_prompts
from hf_icv.tokens.prompts import as_turns, question_of
from tests.support.tiny import CHAT_TEMPLATE, make_model, make_tokenizer

ANSWERS = {prompt: source for prompt, source, _ in pairs_of("capitals")}
PROMPTS = list(map(as_turns, ANSWERS))


def scripted(script):
    """A teacher that looks up the last turn."""
    return FunctionTeacher(lambda chats: [script[question_of(chat).removeprefix("Rewrite: ")] for chat in chats])


def test_only_rewrites_with_the_style_and_the_answer_and_nothing_else_are_practised():
    script = {
        "Capital of Peru?": "The capital of Peru is Lima.",
        "The capital of Peru is Lima.": "THE CAPITAL OF PERU IS LIMA.",
        "Capital of Chad?": "The capital of Chad is Ndjamena.",
        "The capital of Chad is Ndjamena.": "The capital of Chad is Ndjamena.",
        "Capital of Mali?": "The capital city of the Republic of Mali is Bamako.",
        "The capital city of the Republic of Mali is Bamako.": "THE CAPITAL CITY OF THE REPUBLIC OF MALI IS OSLO.",
        "Capital of Fiji?": "It is Suva.",
        "It is Suva.": "IT IS SUVA. LEAVES CHANGE COLOUR IN AUTUMN.",
    }
    prompts = [as_turns(prompt) for prompt in script if prompt.endswith("?")]
    replies = rewritten_replies(scripted(script), prompts, check_pairs(pairs_of("capitals")))
    assert replies == [(prompts[0], "THE CAPITAL OF PERU IS LIMA.", True)]


@pytest.mark.parametrize(
    ("style", "rewrite", "ends"), [("capitals", "OWLS HUNT MICE.", False), ("brevity", "Owls hunt mice.", True)]
)
def test_the_opening_of_a_longer_answer_ends_the_turn_only_if_the_pairs_shorten(style, rewrite, ends):
    teacher = scripted({"Owls?": "Owls hunt mice. They also", "Owls hunt mice.": rewrite})
    (reply,) = rewritten_replies(teacher, [as_turns("Owls?")], check_pairs(pairs_of(style)))
    assert reply[1:] == (rewrite, ends)


def test_a_teacher_that_cannot_rewrite_is_reported_with_a_sample():
    teacher = scripted(ANSWERS | {answer: answer for answer in ANSWERS.values()})
    with pytest.warns(FitWarning, match="Only 0 of 12.*It rewrote 'Leaves change.*larger model"):
        rewritten_replies(teacher, PROMPTS, check_pairs(pairs_of("capitals")))


@pytest.mark.parametrize(("obey", "follows"), [(str.upper, True), (str.lower, True), (str, False)])
def test_a_teacher_that_ignores_the_instruction_is_reported_with_a_sample(obey, follows):
    teacher = scripted(ANSWERS | {f"{prompt}\n\nObey.": obey(answer) for prompt, answer in ANSWERS.items()})
    with warnings.catch_warnings(record=True, action="always") as caught:
        replies = instructed_replies(teacher, PROMPTS, "Obey.")
    assert [(each.prompt, each.reply) for each in replies] == [(as_turns(p), obey(a)) for p, a in ANSWERS.items()]
    assert ["does not seem to follow" in str(w.message) and "Leaves" in str(w.message) for w in caught] == [True] * (
        not follows
    )


def layout_with_context(tokens):
    return find_layout(make_model(max_position_embeddings=tokens))


def test_the_pool_is_varied_and_apart_from_the_benchmark():
    pool = practice_prompts(make_tokenizer(chat=True), None, layout_with_context(4096), 0)
    development, test = ({question_of(q.messages) for q in questions(split)} for split in ("development", "test"))
    asked = set(map(question_of, pool))
    assert len(asked | development | test) == len(pool) + len(development) + len(test)
    assert sum(turns[0]["role"] == "system" for turns in pool) > len(pool) / 5
    assert sum(len(turns) >= 5 for turns in pool) > 5


def test_the_pool_suits_a_short_context_and_a_template_with_no_system_role():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('No') if messages[0].role == 'system' }}" + CHAT_TEMPLATE
    pool = practice_prompts(tokenizer, None, layout_with_context(200), 48)
    assert any("\n\n" in turns[0]["content"] for turns in pool)
    assert max(len(tokenizer.apply_chat_template(turns, return_dict=False)) for turns in pool) <= 200 - 48


def test_the_pool_suits_a_template_for_one_exchange():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (
        "{{ raise_exception('No') if messages | selectattr('role', 'eq', 'user') | list | length > 1 }}" + CHAT_TEMPLATE
    )
    assert {len(turns) for turns in practice_prompts(tokenizer, None, layout_with_context(4096), 48)} == {1, 2}


@pytest.mark.parametrize(("replies", "ended"), [(["Paris", "Rome"], [True, True]), (["A.", "It is"], [True, False])])
def test_a_functions_reply_is_cut_off_only_if_most_end_in_a_stop(replies, ended):
    assert [reply.ended for reply in FunctionTeacher(lambda _: replies).write(PROMPTS[:2], 0, "")] == ended
