import io
import json
import logging
import re
import socket

import pytest

from hf_icv.cli.app import main
from hf_icv.serve import server
from tests.support.concepts import as_chat


@pytest.fixture
def run(capsys, monkeypatch, shelf):
    def run(command, *more, typed="", status=0):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([*command.split(), *more])
        output = capsys.readouterr()
        assert stopped.value.code == status, output.err
        return output

    monkeypatch.chdir(shelf.folder)
    monkeypatch.setenv("COLUMNS", "200")
    for setting in ("handlers", "propagate"):  # which `serve` changes
        monkeypatch.setattr(logger := logging.getLogger("hf_icv.serve"), setting, getattr(logger, setting))
    return run


def test_chat_keeps_its_history_and_takes_new_strengths(run, shelf):
    typed = "Hi\n\n/strength 0.1 p=-0.2\nAnd?\n/strength nobody=1\n/strength high\n/clear\nHi\n/quit\nNever read\n"
    output = run("chat p=plain fading --temperature 0 --max-new-tokens 9 -s 0.3 --system", "Be kind.", typed=typed)
    opening, changed = as_chat("Hi", "Be kind."), {"plain": -0.2, "fading": 0.1}
    first = shelf.reply(opening, {"plain": 0.3, "fading": 0.3}, 9)
    second = shelf.reply([*opening, {"role": "assistant", "content": first}, *as_chat("And?")], changed, 9)
    assert output.out == f"{first}\n{second}\n{shelf.reply(opening, changed, 9)}\n"
    assert "no adapter 'nobody'" in output.err
    assert "'high' is neither a number" in output.err


def test_generate_takes_a_system_prompt(run, shelf):
    output = run("generate fading Hi --temperature 0 --max-new-tokens 9 --json --system", "Be kind.")
    assert json.dumps(shelf.reply(as_chat("Hi", "Be kind."), {"fading": 1}, 9).strip())[1:-1] in output.out
    assert "cannot go with --no-chat" in run("generate fading Hi --no-chat --system x", status=2).err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Name an adapter, or a base model"),
        ("plain ./plain", "Two are called 'plain'"),
        ("__base__=plain", "cannot name an adapter"),
        ("plain --max-tokens 5000", "context holds 4096"),
        ("plain --allow-host https://demo.example", "with no scheme"),
        ("plain --allow-host *", "not a host's name"),
        ("plain --allow-origin *", "not the address of one site"),
        ("plain --allow-origin null", "not the address of one site"),
        ("plain --allow-origin app.example", "with its scheme"),
    ],
)
def test_serve_refuses_what_it_cannot_start_with(run, arguments, cause):
    assert cause in run(f"serve --port 0 {arguments}", status=1).err


def test_adapters_must_share_a_base(run, shelf, tmp_path):
    shelf.steered.save_pretrained(tmp_path, selected_adapters=["plain"])
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"base_model_name_or_path": "some/other"}))
    assert "must share a base model" in run(f"serve --port 0 plain other={tmp_path}", status=1).err


def test_a_port_in_use_is_named(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --host or --port" in run(f"serve plain --port {taken.getsockname()[1]}", status=1).err


@pytest.mark.parametrize(
    ("address", "flags", "key", "fitting"),
    [
        ("127.0.0.1", "--allow-host localhost --allow-origin https://app.example", None, True),
        ("::1", "--no-fitting", None, False),
        ("0.0.0.0", "", "printed", False),
        ("127.0.0.1", "--allow-host demo.example --allow-host localhost", "printed", False),
        ("0.0.0.0", "--api-key sesame --fitting", "sesame", True),
    ],
)
def test_where_others_can_reach_it_it_has_a_key_and_does_not_fit(run, monkeypatch, address, flags, key, fitting):
    class Unbound(socket.socket):
        def getsockname(self):
            return address, 8000

    made = {}
    monkeypatch.setattr(server, "listen", lambda *_: Unbound())
    monkeypatch.setattr(server, "make_app", lambda *_, **options: made.update(options))
    monkeypatch.setattr(server._Server, "run", lambda *_: None)
    monkeypatch.setattr(server.signal, "signal", lambda *_: None)
    said = run(f"serve plain --no-batching {flags}").err
    printed = re.findall(r"HF_ICV_API_KEY=(\w{32,})", said)
    assert len(printed) == (key == "printed")
    assert made == {"api_key": printed[0] if printed else key, "fitting": fitting}
    assert not re.search(r"Warning|sesame|0\.0\.0\.0", said)
