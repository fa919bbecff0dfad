import warnings

import pytest

from benchmarks.manners import pairs_of, questions
from benchmarks.work import KINDS, tasks
from hf_icv import FitWarning
from hf_icv.backbone.layout import find_layout
from hf_icv.evaluation.tasks import shipped_tasks
from hf_icv.fit.examples import Instructions, check_pairs
from hf_icv.fit.methods.practice.lessons import Exercise, Notebook
from hf_icv.fit.methods.practice.replies import Writer
from hf_icv.fit.prompts import REPLY_TOKENS, pool
from hf_icv.passes.teachers import FunctionTeacher
from hf_icv.tokens.prompts import as_turns, question_of
from tests.support.tiny import CHAT_TEMPLATE, make_model, make_tokenizer

ANSWERS = {prompt: source for prompt, source, _ in pairs_of("capitals")}
PROMPTS = list(map(as_turns, ANSWERS))


def scripted(script):
    """A teacher that looks up the last turn."""
    return FunctionTeacher(lambda chats: [script[question_of(chat).removeprefix("Rewrite: ")] for chat in chats])


def written(teacher, prompts, given, kind="short"):
    """The (prompt, reply, whether it ends) that are practised, for pairs or for an instruction."""
    writer = Writer(Notebook([Exercise(kind, prompt) for prompt in prompts], "a style"), teacher, teacher)
    writer.from_instructions(Instructions((given,))) if isinstance(given, str) else writer.from_pairs(given)
    return [(each.turns, each.reply, each.ends) for each in writer.notebook.lessons if each.reply]


def shouting(answer, **odd):
    """A teacher that answers so, and rewrites in capitals all but the passages that hold a key of `odd`."""

    def reply(text):
        return next((odd[key] for key in odd if key in text), text.upper())[len("Rewrite: ") :]

    return FunctionTeacher(lambda chats: [reply(question_of(chat)) if len(chat) > 1 else answer for chat in chats])


def test_a_long_answer_is_rewritten_whole_without_its_loops_and_failures():
    lines = [f"Step {number} is to stir the pot." for number in range(12)]
    answer = "\n".join([*lines, "Then wait.", lines[0], "", "That is all."])
    teacher = shouting(answer, wait="Rewrite: Then wait.", all="Rewrite: THAT IS ALL.\n\nAND MORE.")
    ((_, reply, ends),) = written(teacher, PROMPTS[:1], check_pairs(pairs_of("capitals")), "long")
    assert (reply, ends) == ("\n".join([*lines, "", "That is all."]).upper(), True)


@pytest.mark.parametrize(
    "answer", ["Sorry, but as a text-based AI, I cannot.", "Hmm, I don't have the ability to say."]
)
def test_a_refusal_is_not_practised(answer):
    with pytest.warns(FitWarning, match="Only 0 of 1"):
        assert written(shouting(answer), PROMPTS[:1], check_pairs(pairs_of("capitals"))) == []


@pytest.mark.parametrize(
    ("kind", "reply"), [("code", "CALL THE `f` FUNCTION LIKE THIS."), ("exact", "Call the `f` function like this.")]
)
def test_the_style_goes_around_code_and_nowhere_in_an_exact_reply(kind, reply):
    code = "\n\n```python\nf(x)\n```"
    teacher = shouting(f"Call the `f` function like this.{code}")
    assert written(teacher, PROMPTS[:1], check_pairs(pairs_of("capitals")), kind) == [(PROMPTS[0], reply + code, True)]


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
    replies = written(scripted(script), prompts, check_pairs(pairs_of("capitals")))
    assert replies == [(prompts[0], "THE CAPITAL OF PERU IS LIMA.", True)]


@pytest.mark.parametrize(
    ("style", "rewrite", "ends"), [("capitals", "OWLS HUNT MICE.", False), ("brevity", "Owls hunt mice.", True)]
)
def test_the_opening_of_a_longer_answer_ends_the_turn_only_if_the_pairs_shorten(style, rewrite, ends):
    teacher = scripted({"Owls?": "Owls hunt mice. They also", "Owls hunt mice.": rewrite})
    (reply,) = written(teacher, [as_turns("Owls?")], check_pairs(pairs_of(style)))
    assert reply[1:] == (rewrite, ends)


def test_a_teacher_that_cannot_rewrite_is_reported_with_a_sample():
    teacher = scripted(ANSWERS | {answer: answer for answer in ANSWERS.values()})
    with pytest.warns(FitWarning, match="Only 0 of 12.*It rewrote 'Leaves change.*larger model"):
        written(teacher, PROMPTS, check_pairs(pairs_of("capitals")))


@pytest.mark.parametrize(("obey", "follows"), [(str.upper, True), (str.lower, True), (str, False)])
def test_a_teacher_that_ignores_the_instruction_is_reported_with_a_sample(obey, follows):
    teacher = scripted(ANSWERS | {f"{prompt}\n\nObey.": obey(answer) for prompt, answer in ANSWERS.items()})
    with warnings.catch_warnings(record=True, action="always") as caught:
        replies = written(teacher, PROMPTS, "Obey.")
    assert [each[:2] for each in replies] == [(as_turns(p), obey(a)) for p, a in ANSWERS.items()]
    assert ["does not seem to follow" in str(w.message) and "Leaves" in str(w.message) for w in caught] == [True] * (
        not follows
    )


def layout_with_context(tokens):
    return find_layout(make_model(max_position_embeddings=tokens))


def test_the_pool_is_varied_and_apart_from_the_benchmark():
    by_kind = {kind: pool(make_tokenizer(chat=True), layout_with_context(4096), kind, 0) for kind in REPLY_TOKENS}
    asked = [question_of(turns) for prompts in by_kind.values() for turns in prompts]
    asked += [task.prompt for task in shipped_tasks()]
    for split in ("development", "test"):
        asked += {question_of(question.messages) for question in questions(split)}
        asked += [task.prompt for kind in KINDS for task in tasks(split, kind)]
    assert [question for question in asked if asked.count(question) > 1] == []
    prompts = by_kind["short"]
    assert sum(turns[0]["role"] == "system" for turns in prompts) > len(prompts) / 5
    assert sum(len(turns) >= 5 for turns in prompts) > 5


def test_the_pool_suits_a_short_context_and_a_template_with_no_system_role():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{{ raise_exception('No') if messages[0].role == 'system' }}" + CHAT_TEMPLATE
    prompts = pool(tokenizer, layout_with_context(200), "short", 48)
    assert any("\n\n" in turns[0]["content"] for turns in prompts)
    assert max(len(tokenizer.apply_chat_template(turns, return_dict=False)) for turns in prompts) <= 200 - 48


def test_the_pool_suits_a_template_for_one_exchange():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = (
        "{{ raise_exception('No') if messages | selectattr('role', 'eq', 'user') | list | length > 1 }}" + CHAT_TEMPLATE
    )
    assert {len(turns) for turns in pool(tokenizer, layout_with_context(4096), "short", 48)} == {1, 2}


@pytest.mark.parametrize(("replies", "ended"), [(["Paris", "Rome"], [True, True]), (["A.", "It is"], [True, False])])
def test_a_functions_reply_is_cut_off_only_if_most_end_in_a_stop(replies, ended):
    assert [reply.ended for reply in FunctionTeacher(lambda _: replies).write(PROMPTS[:2], [0, 0])] == ended
