import json
from functools import partial

import pytest
import torch

from hf_icv import FitWarning, SteeredModelForCausalLM
from hf_icv.fit.methods.practice import method as practice
from hf_icv.fit.prompts import REPLY_TOKENS, pool
from hf_icv.fit.training import Imitation, imitation, wanted_probabilities
from tests.support.tiny import PAIRS, make_model, make_tokenizer
from tests.support.watching import inputs_of, texts_in

pytestmark = [
    pytest.mark.filterwarnings("ignore:Only .* practice", "ignore:The teacher does not seem"),
    pytest.mark.usefixtures("short_practice"),
]

from_demonstrations, from_instruction = (
    SteeredModelForCausalLM.from_demonstrations,
    SteeredModelForCausalLM.from_instruction,
)
PROMPTS = [f"Is {n} big?" for n in range(6)]
REPLIES = [("Well?", *pair) for pair in PAIRS]


@pytest.fixture
def tokenizer():
    return make_tokenizer(chat=True)


def sleepy(chats):
    return ["zzz." if "Sleep" in chat[-1]["content"] else "Awake." for chat in chats]


def loss(model, tokenizer, reply, **options):
    """Of a reply to a new question, from transformers' own loss."""
    ids = tokenizer([f"<s><user>New?</s> <assistant>{reply}"], return_tensors="pt").input_ids
    start = ids.shape[1] - len(reply)
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < start, -100)
    return model(ids, labels=labels, prompt_length=start, **options).loss.item()


@pytest.mark.parametrize(
    ("rule", "tokens"),
    [("low-rank", "all"), ("add", "all"), ("norm", "all"), ("mlp", "all"), ("low-rank", "generated")],
)
@pytest.mark.heavy
def test_an_instruction_is_learnt_under_the_rule_that_is_applied(model, tokenizer, rule, tokens):
    options = {"prompts": PROMPTS, "teacher": sleepy, "layers": [0, 1, 2]}
    steered = from_instruction(model, tokenizer, "Sleep.", rule=rule, tokens=tokens, **options)
    assert loss(steered, tokenizer, "zzz.") < loss(steered, tokenizer, "zzz.", steering_strength=0) - 0.5
    if (rule, tokens) != ("low-rank", "all"):
        usual = from_instruction(model, tokenizer, "Sleep.", **options)
        assert steered.steering_vector != usual.steering_vector


def test_the_instruction_is_the_teachers_alone(saved_model, tokenizer, positive_end_alone, tmp_path):
    trained_on = inputs_of(saved_model, training=True)
    from_instruction(saved_model, tokenizer, "Sleep.", prompts=["Hi"], teacher=sleepy).save_pretrained(tmp_path)
    assert texts_in(trained_on, tokenizer) == {"<s><user>Hi</s> <assistant>zzz.</s>"}
    assert not any(b"Sleep" in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.heavy
def test_a_model_as_teacher_writes_what_it_would_generate(model, tokenizer, positive_end_alone):
    larger, trained_on = make_model(seed=5, hidden_size=64), inputs_of(model, training=True)
    from_instruction(model, tokenizer, "Sleep.", prompts=["Hi"], teacher=(larger, tokenizer))
    ids = tokenizer(["<s><user>Hi\n\nSleep.</s> <assistant>"], return_tensors="pt").input_ids
    reply = larger.generate(ids, max_new_tokens=48, do_sample=False)[0, ids.shape[1] :]
    written = tokenizer.decode(reply, skip_special_tokens=True).strip()
    assert texts_in(trained_on, tokenizer) == {f"<s><user>Hi</s> <assistant>{written}"}


@pytest.mark.heavy
def test_chat_pairs_are_practised_by_default_and_the_trained_vector_needs_no_scale(saved_model, tokenizer, tmp_path):
    steered = from_demonstrations(saved_model, tokenizer, REPLIES, description="Cheers <b>up</b>\nreplies.")
    steered.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    assert (stored["recipe"]["method"], stored["scale"], stored["layers"]) == ("practice", 1, [1, 2])
    assert stored["rule"] == "low-rank"
    assert {"steps", "rate", "shots"} <= stored["recipe"]["constants"].keys()
    assert stored["kl"] > 0
    assert "\n\nCheers &lt;b&gt;up&lt;/b&gt; replies.\n\nMade with" in (tmp_path / "README.md").read_text()
    loaded = SteeredModelForCausalLM.from_pretrained(tmp_path).steering_config["default"]
    assert (loaded.recipe, loaded.description) == (steered.steering_config["default"].recipe, stored["description"])


@pytest.mark.parametrize(("chats", "options"), [(False, {}), (True, {"read": "last"})])
@pytest.mark.heavy
def test_pairs_that_cannot_be_practised_keep_the_preference_method(model, chats, options):
    steered = from_demonstrations(model, make_tokenizer(chat=chats), REPLIES, **options)
    assert steered.steering_config["default"].recipe.method == "preference"


@pytest.mark.heavy
def test_a_target_kl_rescales_what_was_learnt(model, tokenizer):
    steered = from_demonstrations(model, tokenizer, REPLIES, prompts=PROMPTS, target_kl=0.05)
    assert steered.steering_config["default"].kl == pytest.approx(0.05, rel=0.02)


@pytest.mark.heavy
def test_the_negative_end_learns_the_sources_and_leaves_the_positive_one(model, tokenizer):
    def fit(source):
        pairs = [(prompt, source, "zzz.") for prompt in PROMPTS]
        return from_demonstrations(model, tokenizer, pairs, prompts=PROMPTS, teacher=lambda chats: [""] * len(chats))

    first, second = fit("aaa."), fit("bbb.")
    assert loss(first, tokenizer, "zzz.") == loss(second, tokenizer, "zzz.")
    for reply, own, other in (("aaa.", first, second), ("bbb.", second, first)):
        assert (
            loss(own, tokenizer, reply, steering_strength=-1)
            < loss(other, tokenizer, reply, steering_strength=-1) - 0.3
        )


@pytest.mark.heavy
def test_the_negative_end_of_a_short_style_practises_whole_long_answers(model, tokenizer, monkeypatch):
    monkeypatch.setattr(practice, "pool", lambda *args: pool(*args)[:1] if "long" in args else [])
    trained = []
    monkeypatch.setattr(
        Imitation, "train_negative_end", lambda self, _, edit, groups, *__: trained.extend(groups) or edit
    )
    monkeypatch.setattr(practice, "Imitation", partial(Imitation, steps=2))
    model.lm_head.weight.data[:7] = 0  # so that it writes no special token
    pairs = [("A?", "It is blue, they say.", "Blue.")]
    from_demonstrations(model, tokenizer, pairs, prompts=["C?"], teacher=lambda chats: ["Blue."] * len(chats))
    (long,) = (text for group in trained if group.loops for text in group.texts)
    assert len(long.own) > 100


@pytest.mark.heavy
def test_a_low_rank_edit_comes_with_a_vector_that_works_alone(model, tokenizer):
    steered = from_instruction(model, tokenizer, "Sleep.", prompts=PROMPTS, teacher=sleepy, layers=[0, 1, 2])
    edited, plain = (loss(steered, tokenizer, "zzz.", steering_strength=strength) for strength in (1, 0))
    steered.steering_config["default"].rule = "add"
    assert edited != loss(steered, tokenizer, "zzz.") < plain - 0.5


@pytest.mark.parametrize(
    ("source", "target", "end"),
    [("It is blue.", "IT IS BLUE.", ""), ("It is blue, they say.", "BLUE.", "</s>"), ("It is, they say,", "IT IS", "")],
)
def test_a_target_teaches_an_end_only_if_the_pairs_shorten(brief_practice, model, tokenizer, source, target, end):
    trained_on = inputs_of(model, training=True)
    from_demonstrations(model, tokenizer, [("A?", source, target)], prompts=["C?"], teacher=lambda _: [""])
    assert texts_in(trained_on, tokenizer) == {f"<s><user>A?</s> <assistant>{target}{end}"}


@pytest.mark.parametrize(("target", "kinds"), [("X = 1;", {"short", "long"}), ("x = 1;", set(REPLY_TOKENS))])
@pytest.mark.heavy
def test_own_prompts_are_joined_by_real_work_unless_the_style_changes_code(
    brief_practice, model, tokenizer, monkeypatch, tmp_path, target, kinds
):
    monkeypatch.setattr(practice, "pool", lambda *args: pool(*args)[:1])
    trained_on, options = inputs_of(model, training=True), {"prompts": ["C?"], "batch_size": 1}
    pairs = [("A?", "So:\n\nx = 1;", f"SO:\n\n{target}")]
    from_demonstrations(model, tokenizer, pairs, teacher=sleepy, practice_file=tmp_path / "a.jsonl", **options)
    lines = {line["kind"]: line for line in map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())}
    assert lines.keys() == kinds
    if exact := lines.get("exact"):
        ids = tokenizer([asked := f"<s><user>{exact['prompt']}</s> <assistant>"], return_tensors="pt").input_ids
        own = model.generate(ids, max_new_tokens=48, do_sample=False)[0, ids.shape[1] :]
        assert asked + tokenizer.decode(own, skip_special_tokens=True).strip() in texts_in(trained_on, tokenizer)


def test_a_backward_pass_does_not_grow_with_the_replies(brief_practice, tokenizer, tmp_path):
    def largest(length):
        model, file = make_model(max_position_embeddings=8192), tmp_path / f"{length}.jsonl"
        lines = [{"prompt": prompt, "kind": "long", "reply": "ab " * length} for prompt in PROMPTS]
        file.write_text("\n".join(map(json.dumps, lines)))
        trained_on = inputs_of(model, training=True)
        pairs = [("A?", "ab " * length, "AB " * length)]
        from_demonstrations(model, tokenizer, pairs, prompts=PROMPTS, practice_file=file)
        return max(ids.numel() for ids in trained_on)

    assert largest(100) == largest(2000) <= 768


@pytest.mark.heavy
def test_it_is_repeatable_and_leaves_the_model_and_the_random_state_alone(model, tokenizer):
    model.train()
    state, first = torch.get_rng_state(), from_demonstrations(model, tokenizer, REPLIES, prompts=PROMPTS)
    with torch.inference_mode():
        assert from_demonstrations(model, tokenizer, REPLIES, prompts=PROMPTS).steering_vector == first.steering_vector
    assert all(weight.grad is None for weight in model.parameters())
    assert all(module.training for module in model.modules())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda m, t: from_instruction(m, t, " "), "instruction must be a sentence"),
        (lambda m, t: from_instruction(m, make_tokenizer(), "Hi."), "needs a chat model"),
        (lambda m, t: from_instruction(m, t, "Hi.", prompts="Hi"), "not one string"),
        (lambda m, t: from_instruction(m, t, "Hi.", prompts=["a" * 300]), "context holds 256"),
        (lambda m, t: from_instruction(m, t, "Hi. " * 100), "wrote nothing"),
        (lambda m, t: from_instruction(m, t, "Hi.", teacher=m), r"must be a \(model, tokenizer\)"),
        (lambda m, t: from_instruction(m, t, "Hi.", teacher=(m, make_tokenizer())), "teacher's tokenizer"),
        (lambda m, t: from_instruction(m, t, "Hi.", teacher=lambda chats: ["a"]), "one string for each chat"),
        (lambda m, t: from_instruction(m, t, "Hi.", prompts=["A"], teacher=lambda _: {"A": "B"}), "one string for"),
        (lambda m, t: from_demonstrations(m, t, [("Q" * 245, "No.", "Nay!")]), "with 12 new tokens is 262"),
        (lambda m, t: from_demonstrations(m, t, [("Q", "No.", "N" * 250)]), "257 tokens long"),
        (lambda m, t: from_instruction(m, t, "Hi.", description="a" * 501), "up to 500"),
        (lambda m, t: from_demonstrations(m, t, REPLIES, method="mean", teacher=sleepy), "no use for a teacher"),
        (lambda m, t: from_demonstrations(m, t, REPLIES, method="practice", read="last"), "would do nothing"),
        (lambda m, t: from_demonstrations(m, t, sources=["a"], targets=["b"], method="practice"), "needs pairs"),
    ],
)
def test_bad_input_is_named(model, tokenizer, fit, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(model, tokenizer)


def test_only_tokens_that_the_model_would_not_choose_are_pushed():
    own, best = torch.tensor([0.6, 0.1]).log().requires_grad_(), torch.tensor([0.6, 0.7]).log()
    imitation(own, wanted_probabilities(own.detach(), best), torch.tensor([0.5, 0.5])).backward()
    assert own.grad.tolist() == pytest.approx([0, -0.5], abs=1e-6)


def test_one_short_reply_is_learnt_with_a_warning(model, tokenizer):
    with pytest.warns(FitWarning, match="Only 1 practice prompts were given"):
        from_instruction(model, tokenizer, "Hi.", prompts=["Hi"], teacher=lambda chats: ["A"])
