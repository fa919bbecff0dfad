import io
import json
import logging
import re
import socket

import httpx
import pytest

from hf_icv.cli.app import main
from tests.support.concepts import as_chat
from tests.support.serving import serving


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


def test_a_folder_for_adapters_that_nobody_may_make_is_refused(run, tmp_path):
    assert "needs --fitting" in run(f"serve --port 0 --no-fitting --adapter-dir {tmp_path}/new", status=2).err
    assert not (tmp_path / "new").exists()


def test_a_port_in_use_is_named(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --host or --port" in run(f"serve plain --port {taken.getsockname()[1]}", status=1).err


@pytest.mark.heavy
def test_behind_a_proxy_it_prints_a_key_and_does_not_fit(shelf, tmp_path):
    with serving(tmp_path / "log", *shelf.ids("plain"), "--allow-host", "demo.example", "--no-batching") as server:
        said = server.log.read_text()
        (key,) = re.findall(r"HF_ICV_API_KEY=(\w{32,})", said)
        assert "Warning" not in said
        assert httpx.get(f"{server.url}/config").status_code == 401
        assert "Making adapters is switched off" in httpx.get(f"{server.url}/config", auth=("", key)).text
        assert httpx.post(f"{server.url}/gradio_api/upload", auth=("", key)).status_code == 404


@pytest.mark.heavy
def test_without_gradio_it_serves_the_api_and_says_how_to_get_the_playground(shelf, tmp_path):
    advice = 'pip install ".[serve]"'
    with serving(tmp_path / "log", "--model", *shelf.ids("base"), missing=["gradio", "pandas"]) as server:
        with server.client() as client:
            chunks = client.completions.create(model="__base__", prompt="Once", temperature=0, stream=True)
            assert "".join(chunk.choices[0].text for chunk in chunks) == shelf.reply("Once", {}, 16)
        assert advice in server.log.read_text()
        page = httpx.get(server.url)
        assert (page.status_code, advice in page.json()["error"]["message"]) == (404, True)
