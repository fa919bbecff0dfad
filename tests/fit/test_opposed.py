import json

import pytest

from hf_icv import FitWarning, SteeredModelForCausalLM
from hf_icv.fit.methods.practice import method as practice
from tests.fit.test_practice import PROMPTS, loss
from tests.support.tiny import make_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:Only .* practice")

from_instruction = SteeredModelForCausalLM.from_instruction


@pytest.fixture
def tokenizer():
    return make_tokenizer(chat=True)


@pytest.fixture
def few_prompts(monkeypatch, short_practice):
    monkeypatch.setattr(practice, "_OPPOSED_PROMPTS", {"short": len(PROMPTS), "long": 0})


def echo(chats):
    """Answers with the instruction."""
    return [chat[-1]["content"].split("\n\n")[-1] for chat in chats]


def lines_of(file):
    return list(map(json.loads, file.read_text().splitlines()))


@pytest.mark.parametrize("rule", ["low-rank", "add"])
@pytest.mark.heavy
def test_each_end_learns_its_own_instruction_and_the_dial_turns_one_way(model, tokenizer, few_prompts, rule):
    options = {"prompts": PROMPTS, "teacher": echo, "layers": [0, 1, 2], "rule": rule}
    steered = from_instruction(model, tokenizer, "zzz.", opposite="aaa.", **options)
    up, down = (
        [loss(steered, tokenizer, reply, steering_strength=strength) for strength in (-1, -0.5, 0, 0.5, 1)]
        for reply in ("zzz.", "aaa.")
    )
    margins = [against - towards for towards, against in zip(up, down, strict=True)]
    assert margins == sorted(margins)
    assert up[-1] < up[2] - 0.3
    assert down[0] < down[2] - 0.3


def test_a_prompts_two_sides_get_wordings_that_belong_together(model, tokenizer, brief_practice, few_prompts, tmp_path):
    options = {"prompts": PROMPTS, "teacher": echo, "practice_file": tmp_path / "a.jsonl"}
    from_instruction(model, tokenizer, ["Up.", "Hot.", "In."], opposite=["Down.", "Cold.", "Out."], **options)
    replies = {(line["prompt"], line.get("strength", 1)): line["reply"] for line in lines_of(tmp_path / "a.jsonl")}
    both = {(replies[prompt, 1], replies[prompt, -1]) for prompt in PROMPTS}
    assert len(both) > 1
    assert both <= {("Up.", "Down."), ("Hot.", "Cold."), ("In.", "Out.")}


def test_a_few_questions_are_topped_up_and_a_resumed_fit_writes_nothing(model, tokenizer, brief_practice, tmp_path):
    options = {"opposite": "Down.", "prompts": ["Mine?"], "practice_file": tmp_path / "a.jsonl"}
    first = from_instruction(model, tokenizer, "Up.", teacher=echo, **options)
    lines = lines_of(tmp_path / "a.jsonl")
    assert (len(lines), lines[0]["prompt"], lines[1]["prompt"]) == (128, "Mine?", "Mine?")
    again = from_instruction(first.unload(), tokenizer, "Up.", teacher=lambda chats: 1 / 0, **options)
    assert again.steering_config["default"].recipe.lessons == 128
    with pytest.raises(ValueError, match="another instruction"):
        from_instruction(again.unload(), tokenizer, "Up.", teacher=echo, **options | {"opposite": "Left."})


@pytest.mark.parametrize(("end", "kept"), [(" and", 1), (".", 3)])
def test_a_reply_is_cut_at_its_loop_unless_it_ends(model, tokenizer, brief_practice, few_prompts, tmp_path, end, kept):
    def teacher(chats):
        replies = [f"{reply} I am{' a b c d e f g h' * 3}{end}" for reply in echo(chats)]
        return ["Hi.", "Ho.", *replies[2:]]

    from_instruction(model, tokenizer, "Up.", opposite="Down.", teacher=teacher, practice_file=tmp_path / "a.jsonl")
    line = lines_of(tmp_path / "a.jsonl")[2]
    assert (line["reply"].rstrip("."), line["ends"]) == (f"Up. I am{' a b c d e f g h' * kept}", end == ".")


def test_a_teacher_that_writes_nothing_for_one_side_is_refused(model, tokenizer, brief_practice, few_prompts):
    with pytest.raises(ValueError, match="wrote nothing for any practice prompt under the opposite"):
        from_instruction(
            model,
            tokenizer,
            "Up.",
            opposite="Down.",
            teacher=lambda chats: [reply * (reply == "Up.") for reply in echo(chats)],
        )


def test_replies_for_the_other_end_are_not_learnt_as_this_ends(model, tokenizer, brief_practice, tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"prompt": "Hi", "reply": "Down.", "strength": -1}')
    with pytest.raises(ValueError, match="Give an opposite"):
        from_instruction(model, tokenizer, "Up.", prompts=PROMPTS, teacher=echo, practice_file=file)


def test_a_teacher_that_answers_both_sides_alike_is_reported(model, tokenizer, brief_practice, few_prompts):
    with pytest.warns(FitWarning, match="6 of 6 prompts got the same reply"):
        from_instruction(model, tokenizer, "Up.", opposite="Down.", teacher=lambda chats: ["Hm."] * len(chats))


@pytest.mark.parametrize(
    ("instruction", "opposite", "cause"),
    [([], None, "instruction must"), ("Up.", ["Down.", " "], "opposite must"), ("Up.", " Up.", "is both")],
)
def test_bad_instructions_are_refused(model, tokenizer, instruction, opposite, cause):
    with pytest.raises(ValueError, match=cause):
        from_instruction(model, tokenizer, instruction, opposite=opposite)
