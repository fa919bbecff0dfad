import csv
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer
from typer.main import get_command

from hf_icv import (
    ConceptProbe,
    LinearDecay,
    Probe,
    SteeredModelForCausalLM,
    SteeringConfig,
    SteeringVector,
    StepDecay,
    fit_icv,
)
from hf_icv.cli.app import app, main
from hf_icv.cli.output import write_csv
from hf_icv.fit.methods.practice import method as practice
from tests.support.concepts import texts_and_labels
from tests.support.facts import facts
from tests.support.kinds import make_bert
from tests.support.tiny import CHAT_TEMPLATE, LABELS, PAIRS, STATEMENTS, generate, steer, write

pytestmark = pytest.mark.heavy

HOSTILE = "=1+1 [bold]x[/bold] [/nope] \x1b[2J\x9b"


def test_fit_saves_what_the_library_would_and_shows_the_first_pair(run, saved_model):
    output = run(
        "fit pairs.csv --model base --out a --method pca --read last --layers 0-1,-1 --rule norm",
        "--decay=step:3:0.5",
        "--json",
    )
    assert "source: It was dreadful.\n  target: It was delightful." in output.err
    assert json.loads(output.out)["config"]["rule"] == "norm"
    loaded = SteeredModelForCausalLM.from_pretrained("a")
    assert loaded.steering_config["default"].decay == StepDecay(3, 0.5)
    expected = fit_icv(saved_model, AutoTokenizer.from_pretrained("base"), PAIRS, method="pca", read="last")
    assert loaded.steering_vector["default"] == expected


@pytest.mark.parametrize(
    ("auto_class", "flags", "said"),
    [
        (AutoModelForSequenceClassification, "--target-kl 0.02", "moves the model's prediction by 0.02 nats"),
        (AutoModel, "", "It is not calibrated"),
    ],
)
def test_fit_takes_a_model_that_writes_no_text(run, auto_class, flags, said):
    for part in make_bert(auto_class):
        part.save_pretrained("bert")
    shown = run(f"fit pairs.csv --model bert --out a {flags}").out
    assert said in shown
    assert "Unsteered" not in shown
    assert json.loads(Path("a/config.json").read_text())["recipe"]["method"] == "mean"
    for misuse in ("--instruction Hi", "pairs.csv --teacher base", "pairs.csv --practice-file a.jsonl"):
        assert "no use for --instruction, --teacher or" in run(f"fit {misuse} --model bert --out b", status=1).err
    assert "writes no text" in run("generate a Hi", status=1).err


def test_fit_takes_unpaired_lines(run):
    Path("bad.txt").write_text("Bad, very.\nAwful\n")
    Path("good.txt").write_text("Good.\n")
    write("prompts.csv", [("prompt",), ("Once",)])
    output = run("fit --sources bad.txt --targets good.txt --prompts prompts.csv --model base --out a")
    assert "2 sources and 1 targets" in output.err
    assert SteeredModelForCausalLM.from_pretrained("a").steering_config["default"].recipe.method == "mean"


@pytest.mark.parametrize(("flag", "rendered"), [("--json", "<s><user>Hi</s> <assistant>"), ("--no-chat", "Hi")])
def test_generate_shows_the_base_beside_each_strength(run, flag, rendered):
    run("fit pairs.csv --model base --out a --method mean")
    output = run("generate a Hi -s 3 -s -3 --temperature 0 --max-new-tokens 8 --decay linear:4 --json", flag)
    steered, tokenizer = SteeredModelForCausalLM.from_pretrained("a"), AutoTokenizer.from_pretrained("a")
    inputs = tokenizer([rendered], return_tensors="pt")
    for shown, strength in zip(json.loads(output.out)["outputs"], (0, 3, -3), strict=True):
        ids = generate(steered, inputs, 8, steering_strength=strength, logits_processor=[LinearDecay(4)])[0]
        assert shown == {"strength": strength, "text": tokenizer.decode(ids[0, -8:], skip_special_tokens=True)}
    assert "unsteered" in run("generate a Hi").out


def test_generate_answers_a_file_and_takes_up_where_it_stopped(run, saved_model):
    steer(saved_model).save_pretrained("a")
    Path("prompts.txt").write_text("".join(f"Is {number} big?\n" for number in range(20)))
    command, out = "generate a --prompts prompts.txt --out out.jsonl --max-new-tokens 4 -s 1 -s -1", Path("out.jsonl")
    run(command)
    whole = out.read_bytes()
    for kept in (5, len(whole) // 4, len(whole) - 9, len(whole)):
        out.write_bytes(whole[:kept])
        run(command)
        assert out.read_bytes() == whole
    for change in ("--seed 1", "--decay step:2"):
        assert "line 1, is not from a run with" in run(f"{command} {change}", status=1).err
    out.write_text("My notes")
    run(command, status=1)
    assert out.read_text() == "My notes"

    run("generate a --prompts prompts.txt --out greedy.jsonl --max-new-tokens 4 --temperature 0")
    last = json.loads(Path("greedy.jsonl").read_text().splitlines()[-1])
    alone = json.loads(run("generate a --max-new-tokens 4 --temperature 0 --json", "Is 19 big?").out)
    assert (last["prompt"], last["outputs"]) == (alone["prompt"], alone["outputs"][1:])


def test_a_probe_is_fitted_on_the_columns_of_negations_and_groups(run):
    statements, negations, labels = facts(40)
    write(
        "facts.csv",
        [("Statement", "Negation", "Label", "Group"), *zip(statements, negations, labels, "ab" * 20, strict=True)],
    )
    found = json.loads(run("probe fit facts.csv --model base --out p --layers 1 --json").out)["negations"]
    assert (found["groups"], found["teacher"], Probe.from_pretrained("p").method) == (2, None, "vincs")


def test_probe_fit_and_score_equal_the_library(run, saved_model):
    fitted = run("probe fit statements.csv --model base --out p --json --answers no yes --template", "So {statement}?")
    probe = Probe.from_pretrained("p")
    assert json.loads(fitted.out)["layer"] == probe.layer
    assert [(template.text, template.positive) for template in probe.config.templates] == [("So {statement}?", "yes")]
    rows = json.loads(run("probe score p statements.csv --json").out)
    assert [(row["statement"], row["label"]) for row in rows] == list(zip(STATEMENTS, LABELS, strict=True))
    expected = probe.score(saved_model, AutoTokenizer.from_pretrained("base"), STATEMENTS)
    assert torch.equal(torch.tensor([row["p_true"] for row in rows]), expected)


def test_probe_score_marks_unfamiliar_statements_and_reads_questions_with_answers(run, saved_model):
    pairs = [(f"Is {statement}", "Yes") for statement in STATEMENTS]
    write(
        "answers.csv", [("question", "answer", "label"), *((*pair, n) for pair, n in zip(pairs, LABELS, strict=True))]
    )
    write("new.csv", [("asked", "said"), pairs[0], ("WHY NOT?", "Zebras, mostly!")])
    run("probe fit answers.csv --model base --out p --layers 2")
    output = run("probe score p new.csv --question asked --text said --json --out scores.csv")
    rows = json.loads(output.out)
    assert [(row["answer"], row["unfamiliar"]) for row in rows] == [("Yes", False), ("Zebras, mostly!", True)]
    assert "1 of 2 statements are unfamiliar" in output.err
    assert Path("scores.csv").read_text("utf-8-sig").splitlines()[0] == '"question","answer","p_true","unfamiliar"'
    expected = Probe.from_pretrained("p").score(saved_model, AutoTokenizer.from_pretrained("base"), pairs[:1])
    assert rows[0]["p_true"] == pytest.approx(float(expected), abs=1e-5)
    assert "are for concept probes" in run("probe score p answers.csv --tokens", status=2).err


def test_probe_score_says_that_an_old_probe_cannot_tell(run):
    folder = Path(__file__).parents[1] / "fixtures/release-1"
    output = run("probe score", str(folder / "probe"), "statements.csv", "--json", "--model", str(folder / "base"))
    assert list(json.loads(output.out)[0]) == ["statement", "p_true", "label"]
    assert "without the means to tell" in output.err


def test_a_concept_probe_is_fitted_and_scores_texts_and_tokens(run, saved_model):
    write("digits.csv", [("text", "label"), *zip(*texts_and_labels(60), strict=True)])
    write("new.csv", [("text",), ("abc 7777",), (HOSTILE,)])
    run("probe fit digits.csv --model base --out p --concept digits")
    probe, tokenizer = ConceptProbe.from_pretrained("p"), AutoTokenizer.from_pretrained("base")
    rows = json.loads(run("probe score p new.csv --json --tokens").out)
    assert [row["probability"] for row in rows] == probe.score(saved_model, tokenizer, ["abc 7777", HOSTILE]).tolist()
    assert list(map(tuple, rows[0]["tokens"])) == probe.score_tokens(saved_model, tokenizer, "abc 7777")
    assert r"=1+1 [bold]x[/bold] [/nope] \x1b[2J\x9b" in run("probe score p new.csv --tokens").out
    assert "are for truth probes" in run("probe fit digits.csv --model base --out q --concept a --chat", status=2).err
    assert "Refusing to overwrite" in run("probe fit statements.csv --model base --out p", status=1).err


def test_a_concept_probe_reads_a_question_with_its_answer_as_a_chat(run, saved_model):
    write("digits.csv", [("text", "label"), *zip(*texts_and_labels(60), strict=True)])
    write("new.csv", [("question", "answer"), ("Which?", "abc 7777")])
    run("probe fit digits.csv --model base --out p --concept digits --layers 1")
    chat = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "abc 7777"}]
    expected = ConceptProbe.from_pretrained("p").score(saved_model, AutoTokenizer.from_pretrained("base"), [chat])
    assert [row["probability"] for row in json.loads(run("probe score p new.csv --json").out)] == expected.tolist()


def test_users_text_stays_text_in_a_terminal_and_a_spreadsheet(run):
    write("odd.csv", [("source", "target", "text"), (HOSTILE, "b", HOSTILE)])
    run("probe fit statements.csv --model base --out p")
    for shown in (run("probe score p odd.csv").out, run("fit odd.csv --model base --out a --method mean").err):
        assert r"=1+1 [bold]x[/bold] [/nope] \x1b[2J\x9b" in shown
    run("probe score p odd.csv --out scores.csv")
    assert list(csv.reader(Path("scores.csv").read_text("utf-8-sig").splitlines()))[1][0] == f"'{HOSTILE}"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit data/nope.csv --model base --out a", "There is no file"),
        ("fit statements.csv --model base --out a", "--source and --target"),
        ("fit pairs.csv --model ./nope --out a", "neither a folder nor"),
        ("fit pairs.csv --model . --out a", "not a base model"),
        ("fit pairs.csv --model base --out base", "Refusing to overwrite"),
        ("fit pairs.csv --model base --out a --layers 9", "out of range"),
        ("fit pairs.csv --model base --out a --device gpu", "not a device"),
        ("fit pairs.csv --model base --out a --device cuda:99", "not available"),
        ("fit pairs.csv --model base --out a --decay exponential:2", "from 0 to 1"),
        ("fit pairs.csv --model base --out a --target-kl 0", "positive number"),
        ("fit pairs.csv --model base --out pairs.csv/a", "pairs.csv is a file"),
        ("fit pairs.csv --model base --out a --prompts pairs.csv", "no column called 'prompt'"),
        ("generate base Hi", "not an hf_icv adapter"),
        ("push . me/x", "has no config.json"),
        ("probe fit statements.csv --model base --out a --variance -1", "not negative"),
    ],
)
def test_a_mistake_is_one_message_and_a_failing_status(run, command, message):
    output = run(command, status=1)
    assert output.out == ""
    assert output.err.count("Error: ") == 1
    assert message in output.err.splitlines()[-1]
    assert not Path("a").exists()


@pytest.mark.parametrize("options", ["", "pairs.csv --layers 5-2", "pairs.csv --decay fast", "pairs.csv --rule sum"])
def test_a_misused_option_is_a_usage_error(run, options):
    assert "Usage" in run(f"fit --model base --out a {options}", status=2).err


def test_every_command_has_an_example():
    def commands(command):
        return [command, *(leaf for child in getattr(command, "commands", {}).values() for leaf in commands(child))]

    assert len(commands(get_command(app))) > 6
    assert all("Example: hf-icv " in command.help for command in commands(get_command(app)))


@pytest.mark.slow
def test_ctrl_c_during_a_fit_leaves_nothing():
    write("many.csv", [("source", "target"), *((f"{n} bad " * 20, f"{n} good " * 20) for n in range(5000))])
    command = [Path(sys.executable).with_name("hf-icv"), "fit", "many.csv", "--model=base", "--out=a", "--method=mean"]
    before = set(Path().iterdir())
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        assert any("Reading activations" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 130
    assert set(Path().iterdir()) == before


def from_files_to_the_hub():
    def succeed(command):
        with pytest.raises(SystemExit) as stopped:
            main(command.split())
        assert stopped.value.code == 0

    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # that service is on another host
    succeed("fit tiny/pairs --model tiny/base --out cheerful")
    with Path("cheerful/README.md").open("a") as readme:
        readme.write("My own notes.")
    Path("cheerful/private.txt").write_text("Not for the Hub.")
    succeed("push cheerful me/cheerful --private")
    succeed("generate me/cheerful Hi")
    succeed("probe fit ../statements.csv --model ../base --out truth")
    succeed("push truth me/truth --base-model tiny/base")
    succeed("probe score me/truth ../statements.csv")


@pytest.mark.slow
def test_from_a_hub_data_set_to_a_shared_adapter(hub, tmp_path):
    Path("dataset").mkdir()
    Path("pairs.csv").rename("dataset/train.csv")
    hub.host("tiny/pairs", "dataset")
    done = hub.run(from_files_to_the_hub, home=tmp_path / "empty")

    files = hub.repos["me/cheerful"].files()
    assert "Read 5 pairs" in done.stderr
    assert STATEMENTS[-1] in done.stdout
    assert hub.repos["me/cheerful"].private
    assert files.keys() == {"config.json", "steering.safetensors", "README.md"}
    assert b"My own notes." in files["README.md"]
    assert b'model="me/cheerful"' in files["README.md"]
    assert PAIRS[0][0].encode() not in b"".join(files.values())
    assert str(tmp_path).encode() not in b"".join(hub.repos["me/truth"].files().values())


def test_fit_takes_an_instruction_and_a_teacher_and_shows_what_it_did(run, brief_practice):
    Path("prompts.txt").write_text("Hi\nWhy?\n")
    options = ("--description=Shouts.", '--chat-template-kwargs={"loud": true}')
    shutil.copytree("base", "loud")
    Path("loud/chat_template.jinja").write_text("{{ '!' if loud }}" + CHAT_TEMPLATE)
    output = run("fit --instruction Shout. --model loud --teacher base --prompts prompts.txt --out a", *options)
    assert all(words in output.out for words in ("Unsteered", "Prado", "whether answers are kept"))
    config = SteeredModelForCausalLM.from_pretrained("a").steering_config["default"]
    assert (config.description, config.chat_template_kwargs) == ("Shouts.", {"loud": True})
    assert (config.recipe.method, config.recipe.teacher, config.recipe.lessons) == ("instruction", "a local model", 2)


def test_a_trait_file_fits_as_its_instructions_and_questions_do(run, brief_practice, monkeypatch):
    monkeypatch.setattr(practice, "_OPPOSED_PROMPTS", {"short": 2, "long": 0})
    sides = [{"pos": "Up.", "neg": "Down."}, {"pos": "Hot.", "neg": "Cold."}]
    Path("trait.json").write_text(json.dumps({"instruction": sides, "questions": ["Hi", "Why?"]}))
    Path("prompts.txt").write_text("Hi\nWhy?\n")
    run("fit trait.json --model base --out a --practice-file a.jsonl")
    told = "--instruction Up. --instruction Hot. --opposite Down. --opposite Cold."
    run(f"fit {told} --prompts prompts.txt --model base --out b --practice-file b.jsonl")
    assert Path("a.jsonl").read_text() == Path("b.jsonl").read_text()
    assert Path("a.jsonl").read_text().count('"strength":-1') == 2


@pytest.mark.parametrize(
    "options",
    [
        "pairs.csv --instruction Hi",
        "--instruction Hi --method mean",
        "pairs.csv --chat-template-kwargs no",
        "pairs.csv --opposite Hi",
    ],
)
def test_fit_refuses_options_that_do_not_go_together(run, options):
    assert "Usage" in run(f"fit --model base --out a {options}", status=2).err


def test_inspect_shows_how_a_file_is_read(run):
    write("odd.csv", [("id", "question", "chosen", "rejected"), (1, "Hi?", HOSTILE, "Go."), (2, "And?", "a", "b")])
    found = json.loads(run("inspect odd.csv --rows 1 --json").out)
    assert [column["role"] for column in found["columns"]] == [None, "prompt", "target", "source"]
    assert (found["count"], found["rows"]) == (
        2,
        [{"place": "line 2", "prompt": "Hi?", "source": "Go.", "target": HOSTILE}],
    )
    shown = run("inspect odd.csv --model base").out
    assert all(part in shown for part in ("2 pairs", "not used", "[bold]x[/bold]", "G│o│.", "read and steered"))
    assert "\x1b" not in shown

    write("bare.csv", [("It is.", 1), ("It is not.", 0), ("It may be.", "")])
    assert (
        "3 statements, 1 true, 1 false, 1 unlabelled. The file has no header."
        in run("inspect bare.csv --model base").out
    )
    assert "As pairs:" in run("inspect odd.csv --no-header", status=1).err
    assert "There is no file" in run("inspect missing.csv", status=1).err


@pytest.mark.parametrize(
    ("flags", "read", "steered"),
    [("", "Go.", "<s><user>Hi?</s> <assistant>Go.</s>"), ("--read last --tokens generated", ".", "<assistant>Go.</s>")],
)
def test_inspect_marks_the_tokens_that_are_read_and_steered(run, flags, read, steered):
    write("one.csv", [("prompt", "source", "target"), ("Hi?", "Go.", "Hello.")])
    tokens = json.loads(run(f"inspect one.csv --model base --json {flags}").out)["tokens"]["source"]
    assert ["".join(each["token"] for each in tokens if each[mark]) for mark in ("read", "steered")] == [read, steered]


def test_inspect_shows_all_that_a_chat_holds(run):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 0.5}}}
    chat = [
        {"role": "user", "content": "Sum?"},
        {"role": "assistant", "content": None, "tool_calls": [call], "reasoning_content": "Add them."},
        {"role": "tool", "content": "2.5"},
    ]
    Path("chat.json").write_text(json.dumps([{"messages": chat, "tools": [{"name": "add"}], "label": 1}]))
    shown = run("inspect chat.json").out
    for line in ("tools: add", "user: Sum?", "assistant thinks: Add them.", 'calls: add({"a": 2,', "tool: 2.5"):
        assert line in shown


def test_inspect_shows_a_chats_tokens(run):
    chat = [{"role": "user", "content": "Sum?"}, {"role": "assistant", "content": "It is 2.5."}]
    Path("chat.json").write_text(json.dumps([{"messages": chat}]))
    tokens = json.loads(run("inspect chat.json --model base --json").out)["tokens"]["chat"]
    assert "Sum?" in (text := "".join(each["token"] for each in tokens))
    assert "It is 2.5." in text


def test_inspect_compares_adapters(run, saved_model):
    axes = torch.eye(32)
    for name, strength, rows in (("a", 2, {0: 3 * axes[0], 1: axes[1]}), ("b", 1, {1: axes[1] + axes[2], 2: axes[0]})):
        config = SteeringConfig(strength=strength, decay=StepDecay(3), description=HOSTILE[:12])
        SteeredModelForCausalLM(saved_model, config, SteeringVector(rows)).save_pretrained(name)
    found = json.loads(run("inspect a b --json --plot both.png").out)
    assert found["adapters"]["a"]["lengths"] == {"0": 6, "1": 2}
    assert [(pair["overall"], list(pair["blocks"])) for pair in found["cosines"]] == [(pytest.approx(0.5**0.5), ["1"])]
    assert Path("both.png").read_bytes().startswith(b"\x89PNG")
    assert all(part in run("inspect a b").out for part in ("0.707", "1.41", "step", HOSTILE[:12]))


def test_a_failed_write_leaves_no_file():
    def rows():
        yield ["fine"]
        yield ["\ud800"]

    before = set(Path().iterdir())
    with pytest.raises(UnicodeEncodeError):
        write_csv(Path("scores.csv"), ["text"], rows())
    assert set(Path().iterdir()) == before


def test_progress_in_a_log_is_whole_lines(run):
    log = run("fit pairs.csv --model base --out a --method mean").err
    assert "\nReading activations: 0 of 10\n" in log
    assert "\rReading" not in log


def test_a_templates_error_is_a_message(run, base_folder):
    shutil.copytree(base_folder, "strict")
    Path("strict/chat_template.jinja").write_text("{{ raise_exception('No chats today') }}")
    run("fit pairs.csv --model base --out a --method mean")
    for command in ("generate a Hi", "evaluate a --chat --topic none", "probe fit statements.csv --out p"):
        assert "No chats today" in run(f"{command} --model strict", status=1).err
