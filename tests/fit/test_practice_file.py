import json

import pytest

from hf_icv import SteeredModelForCausalLM
from hf_icv.cli.app import main
from hf_icv.fit.methods.practice import lessons
from tests.support.tiny import assert_close, make_tokenizer
from tests.support.watching import inputs_of, texts_in

pytestmark = [pytest.mark.filterwarnings("ignore::hf_icv.FitWarning"), pytest.mark.usefixtures("brief_practice")]

PAIRS = [("A?", "The sky is blue.", "THE SKY IS BLUE."), ("B?", "The road is long.", "THE ROAD IS LONG.")]
PROMPTS = [f"Is {n} big?" for n in range(5)]


class Shouter:
    """A teacher that breaks down after some calls."""

    def __init__(self, calls=100):
        self.calls, self.asked = calls, []

    def __call__(self, chats):
        if (calls := self.calls) == 0:
            raise ConnectionError
        self.calls, asked = calls - 1, [chat[-1]["content"] for chat in chats]
        self.asked += asked
        return [
            text.removeprefix("Rewrite: ").upper() if "Rewrite" in text else f"The {text[3]} is big." for text in asked
        ]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "new" / "practice.jsonl"


@pytest.fixture
def fit(model, file):
    def fit(teacher, given=PAIRS, **options):
        options = {"prompts": PROMPTS, "teacher": teacher, "practice_file": file, "batch_size": 1} | options
        method = "from_instruction" if isinstance(given, str) else "from_demonstrations"
        return getattr(SteeredModelForCausalLM, method)(model, make_tokenizer(chat=True), given, **options)

    return fit


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.mark.parametrize("given", [PAIRS, "Shout."])
@pytest.mark.parametrize("calls", [1, 4])
def test_a_fit_that_failed_asks_only_for_what_is_missing_and_ends_the_same(fit, given, calls, monkeypatch):
    monkeypatch.setattr(lessons, "_SAVED_EVERY", 2)
    whole, first, second = Shouter(), Shouter(calls), Shouter()
    expected = fit(whole, given, practice_file=None).state_dict()
    with pytest.raises(ConnectionError):
        fit(first, given)
    assert_close(fit(second, given).state_dict(), expected, 0)
    assert first.asked + second.asked == whole.asked
    assert_close(fit(Shouter(0), given).state_dict(), expected, 0)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_edits_are_what_is_practised(fit, model, file, encoding, newline):
    fit(Shouter())
    edited, emptied, reanswered, _deleted, kept = lines_of(file)
    assert (kept["prompt"], kept["answer"], kept["reply"]) == ("Is 4 big?", "The 4 is big.", "THE 4 IS BIG.")
    lines = [
        edited | {"reply": "NO"} | {"ends": False},
        emptied | {"reply": ""},
        reanswered | {"answer": "The two is small.", "reply": None},
        kept,
        {"prompt": "Mine?", "reply": "YES."},
    ]
    file.write_text("\n\n".join(map(json.dumps, lines)), encoding, newline=newline)
    file.chmod(0o600)
    trained_on = inputs_of(model, training=True)
    fit(teacher := Shouter())
    assert teacher.asked == ["Is 3 big?", "Rewrite: The two is small.", "Rewrite: The 3 is big."]
    assert {text.split("<assistant>")[1] for text in texts_in(trained_on, make_tokenizer())} == {
        *("NO", "THE TWO IS SMALL.</s>", "THE 3 IS BIG.</s>", "THE 4 IS BIG.</s>", "YES.</s>"),
        *(target for _, _, target in PAIRS),
    }
    assert (len(lines_of(file)), file.stat().st_mode & 0o777) == (6, 0o600)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "Hi", "reply": "HO', "line 2: this is not a JSON object"),
        ('{"prompt": "Hi", "replly": "HO"}', "line 2.*'replly'"),
        ('{"prompt": "Hi", "reply": "A", "reply": "B"}', "line 2.*repeats a key"),
        ('{"prompt": "Hi", "source": "ho", "target": "HO"}', "line 2.*'source'"),
        ('{"prompt": 3, "reply": "HO"}', "line 2.*'prompt'"),
        ('{"prompt": "Hi", "reply": "HO", "kind": "poem"}', "line 2.*'kind'"),
        ('{"prompt": "Hi", "reply": "HO", "style": "another"}', "line 2.*other pairs or another instruction"),
    ],
)
def test_a_bad_line_is_named_and_the_file_is_left_as_it_is(fit, file, line, message):
    file.parent.mkdir()
    file.write_text(text := f'{{"prompt": "A", "reply": "B"}}\n{line}\n')
    with pytest.raises(ValueError, match=message):
        fit(Shouter(0))
    assert file.read_text() == text


def test_replies_for_another_style_are_refused(fit):
    fit(Shouter())
    fit(Shouter(0), PAIRS[::-1])
    for other in (PAIRS[:1], "Shout."):
        with pytest.raises(ValueError, match="other pairs or another instruction"):
            fit(Shouter(0), other)


def test_a_file_that_is_of_no_use_is_refused_before_the_teacher_works(fit, tmp_path):
    (tmp_path / "taken").touch()
    with pytest.raises(OSError, match="taken"):
        fit(Shouter(0), practice_file=tmp_path / "taken" / "practice.jsonl")
    with pytest.raises(ValueError, match="no use for a practice file"):
        fit(None, method="mean")


def test_the_command_keeps_the_replies_and_none_is_in_the_adapter(base_folder, file, tmp_path):
    (tmp_path / "prompts.txt").write_text("Hi\nWell?")
    flags = f"--model {base_folder} --prompts {tmp_path}/prompts.txt --practice-file {file} --out {tmp_path}/made"
    with pytest.raises(SystemExit, check=lambda stopped: not stopped.code):
        main(f"fit --instruction Shout. {flags}".split())
    assert [(line["prompt"], bool(line["reply"])) for line in lines_of(file)] == [("Hi", True), ("Well?", True)]
    assert not any(b"Well?" in path.read_bytes() for path in (tmp_path / "made").iterdir())


def test_an_answer_whose_rewrite_failed_still_ends_when_it_is_rewritten_again(fit, file):
    file.parent.mkdir()
    file.write_text(json.dumps({"prompt": PROMPTS[0], "answer": "The 0 is big."}))
    fit(lambda chats: ["The same." for _ in chats], prompts=PROMPTS[:1])
    (failed,) = lines_of(file)
    assert failed["reply"] == ""
    file.write_text(json.dumps(failed | {"reply": None}))
    fit(Shouter(), prompts=PROMPTS[:1])
    assert [(line["reply"], line["ends"]) for line in lines_of(file)] == [("THE 0 IS BIG.", True)]


def test_the_model_is_not_credited_with_a_files_replies(fit):
    assert fit(Shouter()).steering_config["default"].recipe.teacher == "a function"
    assert "practice file" in fit(None).steering_config["default"].recipe.teacher


def test_a_function_gets_at_most_64_chats_at_a_time(fit):
    sizes = []
    fit(lambda chats: sizes.append(len(chats)) or ["Hm."] * len(chats), prompts=[f"Is {n} big?" for n in range(70)])
    assert sizes[:2] == [64, 6]
