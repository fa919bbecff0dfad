"""A reply is fitted on the very tokens that the model sees when it writes it."""

import json

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from hf_icv import Probe, ProbeConfig, SteeredModelForCausalLM, fit_icv, fit_probe
from hf_icv.probes.truth.statements import encode_questions
from hf_icv.tokens.chat import with_template_kwargs
from hf_icv.tokens.encoding import encode_replies
from hf_icv.tokens.prompts import as_turns, instructed, question_of
from tests.support.templates import with_template
from tests.support.tiny import LABELS, PAIRS, STATEMENTS, make_tokenizer

ASK = "{% if add_generation_prompt %}<assistant>{% endif %}"
THINKS = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% if enable_thinking is false %}[]{% else %}[{% endif %}{% endif %}"
)
REPLIES = [("Well?", *pair) for pair in PAIRS]


def turns(each, ask=ASK):
    return f"{{% for m in messages %}}{each}{{% endfor %}}{ask}"


@pytest.mark.parametrize(
    ("template", "reply", "context", "own"),
    [
        (THINKS, "Yes", "<user>Hi</s><assistant>[", "Yes</s>"),
        (turns("<{{ m.role }}>{{ '<think></think>' if loop.index == 2 }}{{ m.content }}</s>"), "Yes", None, "Yes</s>"),
        (turns("<{{ m.role }}>{{ m.content.split(']')[-1] }}</s>"), "[so]Yes", None, "[so]Yes</s>"),
        (turns("<{{ m.role }}>{{ m.content }}"), "Yes", "<user>Hi<assistant>", "Yes<user>"),
        (turns("<{{ m.role }}>{% for part in m.content %}{{ part.text }}{% endfor %}</s>"), "Yes", None, "Yes</s>"),
        (turns("<{{ m.role }}>{{ ' ' if m.role != 'user' }}{{ m.content | trim }}</s>"), "Yes\n", None, " Yes</s>"),
        (turns("{{ m.role }}:{{ m.content }}\n", "assistant:"), "Yes", "user:Hi\nassistant:", "Yes</s>"),
    ],
    ids=["opens a thought", "cannot think, but shows one", "drops one", "no marker", "parts", "a space", "plain words"],
)
def test_a_reply_follows_the_generation_prompt_whatever_a_finished_chat_shows(template, reply, context, own):
    tokenizer = with_template(template.replace("assistant:", "{{ 'assistant:' if add_generation_prompt }}"))
    text = encode_replies(tokenizer, [(as_turns("Hi"), reply)])[0].closed
    assert (tokenizer.decode(text.context), tokenizer.decode(text.own)) == (context or "<user>Hi</s><assistant>", own)


def test_a_tokenizer_that_chats_in_code_is_not_taken_for_a_plain_one():
    class Coded(PreTrainedTokenizerFast):
        def apply_chat_template(self, chat, tokenize=True, **options):
            assert tokenize  # as with Mistral's, its text would not give its tokens back
            return [4, *self(chat[-1]["content"]).input_ids, 5]

    tokenizer = make_tokenizer()
    tokenizer.__class__ = Coded
    assert (
        tokenizer.decode(encode_replies(tokenizer, [(as_turns("Hi"), "Yes")])[0].closed.ids)
        == "<user>Hi<assistant>Yes</s>"
    )


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (turns("{{ m.text }}"), "drops the system turn"),
        (turns("{{ m.content if m.role != 'user' }}"), "drops the user turn"),
        ("{{ raise_exception('No system role') }}", "refused a chat with the roles system, user: No system role"),
        ("{% for %}", "refused a chat"),
    ],
)
def test_a_template_that_loses_or_refuses_the_prompt_is_named(model, template, message):
    prompt = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
    with pytest.raises(ValueError, match=message):
        fit_icv(model, with_template(template), [(prompt, "a", "b")])


def test_template_variables_reach_the_fit_and_come_back_with_the_adapter(saved_model, base_folder, tmp_path):
    tokenizer, off = with_template(THINKS), {"enable_thinking": False}
    fit = SteeredModelForCausalLM.from_demonstrations
    steered = fit(saved_model, tokenizer, REPLIES, method="mean", chat_template_kwargs=off)
    fixed = with_template(THINKS.replace("enable_thinking is false", "true"))
    assert steered.steering_vector == fit(saved_model, fixed, REPLIES, method="mean").steering_vector
    assert steered.steering_vector != fit(saved_model, tokenizer, REPLIES, method="mean").steering_vector
    assert steered.calibrate(tokenizer, ["Hi"]) == steered.calibrate(fixed, ["Hi"])

    steered.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["chat_template_kwargs"] == off
    shown = AutoTokenizer.from_pretrained(tmp_path, chat_template=THINKS).apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, tokenize=False
    )
    assert shown.endswith("[]")


@pytest.mark.filterwarnings("ignore:No layer beats chance")
@pytest.mark.heavy
def test_a_probe_scores_under_the_variables_that_it_was_fitted_with(model, tmp_path):
    tokenizer, fixed = with_template(THINKS), with_template(THINKS.replace("enable_thinking is false", "true"))
    config = ProbeConfig(chat=True, chat_template_kwargs={"enable_thinking": False})
    fit_probe(model, tokenizer, STATEMENTS, LABELS, config=config).save_pretrained(tmp_path)
    expected = fit_probe(model, fixed, STATEMENTS, LABELS, config=ProbeConfig(chat=True)).score(model, fixed, ["A"])
    assert Probe.from_pretrained(tmp_path).score(model, tokenizer, ["A"]) == expected


@pytest.mark.parametrize("options", [{"tokenize": False}, {"chat_template": "x"}, {"a": object()}, "enable_thinking"])
def test_only_variables_that_can_be_saved_are_taken(model, options):
    with pytest.raises((TypeError, ValueError), match="chat_template_kwargs"):
        fit_icv(model, make_tokenizer(chat=True), REPLIES, chat_template_kwargs=options)


def test_a_probe_reads_a_reply_as_a_finished_chat_shows_it():
    tokenizer = with_template(turns("<{{ m.role }}>{{ '[]' if m.role == 'assistant' }}{{ m.content }}</s>"))
    _, positive = encode_questions(tokenizer, [[(as_turns("So?"), "no", "yes")]], None)[0]
    assert (tokenizer.decode(positive.context), tokenizer.decode(positive.own)) == ("<user>So?</s><assistant>[]", "yes")


def test_a_tokenizer_with_variables_follows_later_changes_to_it():
    tokenizer = with_template_kwargs(with_template_kwargs(with_template("old"), {"a": 1, "b": 2}), {"b": 3})
    tokenizer.chat_template = "{{ a }}{{ b }}"
    assert tokenizer.apply_chat_template([{"role": "user", "content": ""}], tokenize=False) == "13"


def test_an_instruction_joins_content_that_is_in_parts():
    prompt = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert question_of(instructed(prompt, "Be brief.", chat=True)) == "Hi\n\nBe brief."
