"""A quiz that a random model passes only where the question has sevens, since its own reply is then the answer."""

from hf_icv import fit_answer_probe
from tests.support.concepts import as_chat, texts_and_labels
from tests.support.tiny import VOCABULARY


def talkative(model):
    """It writes only letters, and so never an empty reply."""
    model.lm_head.weight.data[[index for token, index in VOCABULARY.items() if not token.isalpha()]] = 0
    return model


def quiz(model, tokenizer, count, seed=0, tokens=6):
    """The questions, the model's replies, the accepted answers, and whether each reply is right."""
    questions, labels = texts_and_labels(count, seed)
    chats = list(map(as_chat, questions))
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    replies = tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[:, -tokens:])
    return questions, replies, [reply if right else "0" for reply, right in zip(replies, labels, strict=True)], labels


def fit_answers(model, tokenizer):
    questions, _, answers, _ = quiz(model, tokenizer, 120)
    return fit_answer_probe(model, tokenizer, questions, answers, max_new_tokens=6)
