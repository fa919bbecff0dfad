"""Texts that already carry a chat template."""

import pytest

from hf_icv import SteeredModelForCausalLM, fit_icv
from hf_icv.tokens.encoding import as_chat, encode_prompt, encode_replies
from tests.support.tiny import make_tokenizer

TURNS = "<system>Be kind.\n</s> <user>Hi?</s> <assistant>"


@pytest.mark.parametrize("opening", ["<s>", ""])
@pytest.mark.parametrize("read", ["mean", "last"])
def test_the_model_sees_one_bos_no_lead_in_and_real_line_breaks(model, opening, read):
    tokenizer, seen = make_tokenizer(chat=True, bos=True), set()
    model.model.embed_tokens.register_forward_pre_hook(lambda _, given: seen.update(map(tokenizer.decode, given[0])))
    source, target = (f"{opening}{TURNS}{reply}".replace("\n", "\\n") for reply in ("Go.", "Hello."))
    options = {"sources": [source], "targets": [target], "prompts": ["So"], "read": read, "batch_size": 1}
    SteeredModelForCausalLM.from_demonstrations(model, tokenizer, **options)
    assert {text for text in seen if "Be kind" in text} == {f"<s>{TURNS}Go.", f"<s>{TURNS}Hello."}


def test_a_templated_prompt_is_not_templated_again():
    tokenizer = make_tokenizer(chat=True, bos=True)
    assert tokenizer.decode(encode_prompt(tokenizer, f"<s>{TURNS}")) == f"<s>{TURNS}"
    text = encode_replies(tokenizer, [(as_chat(tokenizer, f"<s>{TURNS}"), "Go.")])[0].text
    assert (tokenizer.decode(text.context), tokenizer.decode(text.own)) == (f"<s>{TURNS}", "Go.")


@pytest.mark.parametrize("prompt", ["<b>Hi</b>", "<unk> said", "[NOTE] Hi"])
def test_other_markup_is_only_text(prompt):
    tokenizer = make_tokenizer(chat=True, bos=True)
    assert tokenizer.decode(encode_prompt(tokenizer, prompt)) == f"<s><user>{prompt}</s> <assistant>"


def test_another_models_template_is_pointed_out(model):
    with pytest.raises(ValueError, match="chat template of another model"):
        fit_icv(model, make_tokenizer(chat=True), [("<|im_start|>Go.", "<|im_start|>Hello.")])
