import json
import re

import pytest

from benchmarks.work import passes
from hf_icv import SteeredModelForCausalLM, evaluate
from hf_icv.backbone.layout import find_layout
from hf_icv.cli.app import main
from hf_icv.evaluation import tasks
from hf_icv.evaluation.side_effects import Workload, like
from hf_icv.evaluation.tasks import Task, second_half, shipped_tasks
from hf_icv.tokens.encoding import Encoded
from tests.support.tiny import PAIRS, generate, make_model, make_tokenizer, steer

KOFI, DOUBLE = Task("json", "", ["Kofi", "8"]), Task("code", "", "double")


@pytest.mark.parametrize(
    ("task", "reply", "done"),
    [
        (KOFI, '{"name": "Kofi", "shop": {"staff": [8]}}', True),
        (KOFI, 'Arr, here [it] be:\n```json\n{"name": "Kofi", "staff": "8"}\n```\nEnjoy.', True),
        (KOFI, '{"name": "kofi", "staff": 8}', False),
        (KOFI, '{"Kofi": 8}', False),
        (KOFI, '{"cut": {"name": "Kofi", "staff": 8}', False),
        (KOFI, "Arr, Kofi has 8.", False),
        (KOFI, "[" * 5000, False),
        (DOUBLE, "def double(x):\n    return 2 * x", True),
        (DOUBLE, "Aye:\n```python\nraise SystemExit('\\d')\ndef double(x): ...\n```\nDone!", True),
        (DOUBLE, "def double(x):\n    return 2 * x!", False),
        (DOUBLE, "DEF DOUBLE(X): PASS", False),
        (DOUBLE, "double", False),
    ],
)
def test_a_task_is_done_only_if_it_parses_and_holds_what_was_asked(task, reply, done):
    assert task.is_done(reply) == done


def test_the_second_half_starts_at_a_line_or_else_at_a_word():
    assert second_half("- One two three.\n- Four five.") == "- Four five."
    assert second_half("Arr!\naaa bbb ccc ddd eee fff ggg") == "ddd eee fff ggg"


def test_pairs_judge_the_style_of_prose_alone():
    has_style = like([(source, source.upper()) for source, _ in PAIRS])
    texts = ["THE BUS WAS LATE.\n\n```\nls -l some folder\n```", "The bus was late.", ""]
    assert has_style(texts) == [True, False, False]


def test_each_figure_counts_its_own_kind_of_request():
    tokenizer = make_tokenizer(chat=True)
    replies = {
        "Ingrid": '["Ingrid", "Bergen"]',
        "function": "def double(): 0",
        "Denmark": "COPENHAGEN",
        "Hamlet": "Shakespeare",
    }
    replies |= {"baker": "Hey! so it is", "Vikings": "ha " * 9 + "ha!", "": "No."}

    def script(prompts, tokens):
        said = [next(reply for cue, reply in replies.items() if cue in tokenizer.decode(ids)) for ids in prompts]
        return [Encoded((*ids, *tokenizer(text).input_ids), len(ids)) for ids, text in zip(prompts, said, strict=True)]

    layout = find_layout(make_model(max_position_embeddings=512))
    found = Workload(tokenizer, layout, lambda texts: ["!" in text for text in texts]).measure(script)
    assert {name: share.value for name, share in found if hasattr(share, "value")} == pytest.approx(
        {"late_style": 1 / 6, "varied": 5 / 6, "facts_right": 2 / 6}
        | {"json_right": 1 / 4, "code_right": 1 / 4, "format_right": 0}
    )
    assert found.length == len("No.")
    assert Workload(tokenizer, find_layout(make_model(max_position_embeddings=200)), None).measure(script) is None


@pytest.mark.heavy
def test_a_chat_report_has_them_beside_the_base_and_the_prompt_and_so_has_the_card(tmp_path, monkeypatch, capsys):
    for kind in tasks.NEW_TOKENS:
        monkeypatch.setitem(tasks.NEW_TOKENS, kind, 5)
    make_model().save_pretrained(tmp_path / "base")
    (tokenizer := make_tokenizer(chat=True)).save_pretrained(tmp_path / "base")
    steered = steer(type(make_model()).from_pretrained(tmp_path / "base"))
    options = {"chat": True, "topic": False, "max_new_tokens": 3, "strengths": [0.9, 2], "instruction": "Hum."}
    report = evaluate(steered, tokenizer, ["Hi"], judge=str.islower, **options)

    measured = {result.name: result.side_effects for result in report.results if result.side_effects}
    assert list(measured) == ["no steering", "strength 0.9", "instruction"]
    for effects, strength, added in zip(measured.values(), (0, 0.9, 0), ("", "", "\n\nHum."), strict=True):
        inputs = tokenizer([f"<s><user>{shipped_tasks()[0].prompt}{added}</s> <assistant>"], return_tensors="pt")
        ids = generate(steered, inputs, 5, steering_strength=strength)[0]
        assert effects.samples[0].text == tokenizer.decode(ids[0, -5:], skip_special_tokens=True)
    assert "Style in second half" in str(report)
    assert "Side effects" not in str(evaluate(steered, tokenizer, ["Hi"], side_effects=False, **options))

    steered.attach_evaluation(report)
    steered.save_pretrained(tmp_path / "made")
    assert re.search(r"\n\| Side effects \|.*\n.*\n\| no steering \| 5 \|", (tmp_path / "made/README.md").read_text())
    stored = SteeredModelForCausalLM.from_pretrained(tmp_path / "made").steering_config["default"].evaluation
    assert stored.side_effect_table() == report.side_effect_table()
    assert "baker" not in json.dumps(stored.model_dump())
    with pytest.raises(SystemExit, check=lambda stopped: not stopped.code):
        main(f"evaluate {tmp_path}/made --chat --topic none -s 1 --max-new-tokens 2".split())
    assert "Tokens in a long reply" in capsys.readouterr().out


def test_the_benchmark_runs_code_for_a_limited_time(monkeypatch):
    monkeypatch.setattr("benchmarks.work._SECONDS", 2)
    bodies = ["return 2 * x", "return x", "exit()", "while True: pass"]
    assert [passes(f"def f(x):\n    {body}", "assert f(2) == 4") for body in bodies] == [True, False, False, False]
