"""The page, in Chromium."""

import json
import re
import shutil
import subprocess
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from transformers import AutoModelForCausalLM

from hf_icv import SteeredModelForCausalLM, StepDecay
from tests.support.concepts import as_chat
from tests.support.serving import MARKUP, wait_until
from tests.support.tiny import PAIRS

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = [pytest.mark.browser, pytest.mark.skipif(CHROMIUM is None, reason="needs chromium")]
NEW, LENGTH = 12, "Longest reply, in tokens"
expect.set_options(timeout=120_000)


class Visitor:
    def __init__(self, browser, url, width):
        self.page, self.troubles = browser.new_page(viewport={"width": width, "height": 900}), []
        own = (url, "data:", "blob:")
        self.page.on("request", lambda request: request.url.startswith(own) or self.troubles.append(request.url))
        self.page.on("response", lambda response: response.ok or self.troubles.append(response.url))
        self.page.on("pageerror", self.troubles.append)
        self.page.goto(url)
        self.press("Sampling")

    def press(self, name, role="button"):
        self.page.get_by_role(role, name=name).click()

    def slider(self, name):
        return self.page.get_by_label(f"number input for {name}")

    def set(self, name, value):
        self.slider(name).fill(str(value))
        self.slider(name).blur()

    def send(self, message, length=NEW):
        def has_length():
            """A slider that has only just appeared may lose what is typed in it."""
            self.set(LENGTH, length)
            self.page.get_by_label("Your message").fill(message)
            return self.slider(LENGTH).input_value() == str(length)

        wait_until(has_length)
        self.press("Send")

    def said(self, side, who="bot"):
        return self.page.locator(f"#{side}").get_by_test_id(who)

    def sees(self, side, *replies):
        expect(self.said(side)).to_have_text([reply.strip() for reply in replies])

    def code(self, language):
        self.page.locator(f"#{language}").get_by_label("Copy").click()
        return self.page.evaluate("navigator.clipboard.readText()")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


@pytest.fixture
def visit(browser, server):
    def visit(width=1280):
        visitors.append(Visitor(browser, server.url, width))
        return visitors[-1]

    visitors, logged = [], len(server.log.read_text())
    yield visit
    for visitor in visitors:
        visitor.page.close()
    assert [trouble for visitor in visitors for trouble in visitor.troubles] == []
    assert "Traceback" not in server.log.read_text()[logged:]


def turn(reply):
    return {"role": "assistant", "content": reply}


def test_a_chat_with_its_sliders_and_the_code_that_repeats_it(visit, shelf, capsys):
    me, opening = visit(), as_chat('It\'s "7777" $HOME', "Be kind.")
    me.press("System prompt")
    me.page.get_by_label("What the model is told").fill("Be kind.")
    me.send(opening[1]["content"])
    plain = shelf.reply(opening, {}, NEW)
    me.sees("unsteered", plain)
    me.sees("steered", shelf.reply(opening, {"plain": 1}, NEW))
    expect(me.page.get_by_label("Your message")).to_have_value("")
    expect(me.page.locator("#reading-1 span[title]")).to_have_count(NEW)
    expect(me.page.locator("#reading-1")).to_contain_text("the threshold of")
    expect(me.page.locator("#reading-1 .mark").first).to_have_text("unfamiliar")

    strengths = {"plain": 0.2, "fading": -1}
    for name, value in strengths.items():
        me.set(name, value)
    me.press("Fade out")
    me.page.get_by_label("Steering fades").click()
    me.press("All at once", "option")
    me.set("Over this many tokens", 3)
    expect(me.page.locator("#curve")).to_contain_text("fading")
    expect(me.page.locator("#curve .mark-line path[stroke]")).to_have_count(2)
    me.press("Answer again")
    first = shelf.reply(opening, strengths, NEW, StepDecay(3))
    me.sees("steered", first)
    expect(me.page.locator("#reading-1")).to_contain_text("Probe")

    me.send("And?")
    second = shelf.reply([*opening, turn(first), *as_chat("And?")], strengths, NEW, StepDecay(3))
    me.sees("steered", first, second)
    me.sees("unsteered", plain, shelf.reply([*opening, turn(plain), *as_chat("And?")], {}, NEW))

    me.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    me.press("Code that gives")
    expect(me.page.locator("#python")).to_contain_text("And?")
    capsys.readouterr()
    exec(me.code("python"), {})
    assert capsys.readouterr().out == f"{second}\n"
    curled = subprocess.run(me.code("curl"), shell=True, capture_output=True, check=True)
    assert json.loads(curled.stdout)["choices"][0]["message"]["content"] == second

    me.page.get_by_role("button", name="Clear", exact=True).last.click()
    me.sees("steered")


def test_the_curve_follows_each_change(visit):
    me = visit()

    def shows(*shapes):
        def drawn():
            paths = me.page.locator("#curve .mark-line path[stroke]").evaluate_all("ps => ps.map(p => p.outerHTML)")
            heights = [set(re.findall(r"[ML][\d.]+,(-?[\d.]+)", path)) for path in paths]
            return sorted("flat" if len(each) == 1 else "fades" for each in heights)

        wait_until(lambda: drawn() == list(shapes), seconds=30)

    def fade(how):
        me.page.get_by_label("Steering fades").click()
        me.press(how, "option")

    expect(me.page.locator("#curve .mark-line path[stroke]")).to_have_count(1)
    shows("flat")
    me.press("Fade out")
    fade("Evenly")
    shows("fades")
    fade("Never")
    shows("flat")
    me.set("fading", -1)
    shows("flat", "flat")
    fade("As each adapter")
    shows("fades", "flat")
    me.set("plain", 0)
    shows("fades")
    me.set("fading", 0)
    shows()
    me.set("gated", 1)
    shows("flat")


def test_visitors_are_apart_text_stays_text_and_mistakes_lose_nothing(visit, shelf):
    me, other = visit(), visit(width=390)
    me.set("plain", -0.5)
    me.send(MARKUP)
    me.sees("steered", shelf.reply(as_chat(MARKUP), {"plain": -0.5}, NEW))
    expect(me.said("steered", "user")).to_have_text(MARKUP)
    expect(me.page.locator(".adapter").first).to_contain_text(MARKUP)
    expect(me.page.locator("img[src=x]")).to_have_count(0)

    other.press("Answer again")
    expect(other.page.get_by_role("alert").first).to_contain_text("nothing to answer again")
    other.send("x" * 5000)
    expect(other.page.locator("#notice")).to_contain_text("the limit for both together is 4096")
    expect(other.page.get_by_label("Your message")).to_have_value("x" * 5000)
    other.send("Hi")
    other.sees("steered", shelf.reply(as_chat("Hi"), {"plain": 1}, NEW))
    other.slider("plain").fill("")
    other.set("plain", 0)
    other.set("fading", 1)
    other.press("Apply to the last reply")
    other.sees("steered", shelf.reply(as_chat("Hi"), {"fading": 1}, NEW))
    assert other.page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_page_of_another_site_can_only_link_to_it(browser, server, tmp_path):
    (tmp_path / "index.html").write_text(f'<a href="{server.url}/health">Go</a>')
    body = json.dumps({"model": "plain", "prompt": "Once"})
    attempts = {
        "/v1/completions": f"url => void fetch(url, {{method: 'POST', mode: 'no-cors', body: '{body}'}})",
        "/config": "url => void fetch(url, {mode: 'no-cors'})",
        "/": "src => document.body.append(Object.assign(document.createElement('iframe'), {src}))",
    }
    files = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as site, browser.new_page() as page:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        page.goto(f"http://localhost:{site.server_port}")
        site.shutdown()
        network, statuses = page.context.new_cdp_session(page), []  # which tells of responses that a page may not see
        network.send("Network.enable")
        network.on("Network.responseReceivedExtraInfo", lambda response: statuses.append(response["statusCode"]))
        for route, attempt in attempts.items():
            page.evaluate(attempt, server.url + route)
        wait_until(lambda: page.title() is not None and statuses.count(403) + statuses.count(200) == len(attempts))
        assert 200 not in statuses
        page.get_by_text("Go").click()
        expect(page.locator("body")).to_contain_text('"ok"')


def test_both_replies_stream_and_stop_frees_their_places(visit, server):
    me = visit()
    me.send("Hi", length=1024)
    for side in ("unsteered", "steered"):
        expect(me.said(side)).to_have_text(re.compile(r"\S"))
    me.press("Stop")
    expect(me.page.locator("#reading-1")).to_contain_text("Probe")
    assert 0 < len(me.said("steered").inner_text()) < 1000
    wait_until(lambda: httpx.get(f"{server.url}/health").json()["replies"] == 0)


def test_an_adapter_from_a_file_is_tried_and_downloaded(visit, shelf, client, tmp_path):
    me, status = visit(), "#status"
    me.press("Make an adapter", "tab")
    me.press("From a file", "tab")
    me.page.get_by_role("checkbox", name="Be quick").check()

    def upload(name, rows):
        (tmp_path / name).write_text("\n".join(map(",".join, rows)))
        me.page.locator("input[type=file]").last.set_input_files(tmp_path / name)
        expect(me.page.get_by_role("link", name="B ⇣")).to_be_visible()
        me.press("Make it from the file")

    upload("odd.csv", [("<b>a</b>", "b", "c", "d"), ("1", "2", "3", "4")])
    expect(me.page.locator(status)).to_contain_text(re.compile(r"^\s*odd\.csv.*<b>a</b>", re.S))
    me.page.get_by_role("button", name="Clear").click()
    upload("pairs.csv", [("source", "target"), *PAIRS])
    expect(me.page.locator(status)).to_contain_text("Your adapter is ready")
    with me.page.expect_download() as download:
        me.page.get_by_text("Download it").click()
    zipfile.ZipFile(download.value.path()).extractall(tmp_path)
    base = AutoModelForCausalLM.from_pretrained(shelf.folder / "base")
    expected = SteeredModelForCausalLM.from_demonstrations(base, shelf.tokenizer, PAIRS, method="mean")
    made = SteeredModelForCausalLM.from_pretrained(base, tmp_path / "my-adapter")
    assert (
        made.steering_vector["default"]
        .directions[1]
        .allclose(expected.steering_vector["default"].directions[1], atol=1e-4)
    )

    me.press("Try it")
    expect(me.slider("Your adapter")).to_have_value("1")
    me.send("Hi")
    inputs = shelf.tokenizer.apply_chat_template(as_chat("Hi"), add_generation_prompt=True, return_tensors="pt")
    output = made.generate(**inputs, max_new_tokens=NEW, do_sample=False)
    me.sees("steered", shelf.tokenizer.decode(output[0, -NEW:]))
    assert len(client.models.list().data) == 4


def test_a_fit_shows_progress_and_can_be_cancelled_and_a_table_is_checked(visit):
    me = visit()
    status = me.page.locator("#status")
    me.press("Make an adapter", "tab")
    me.page.get_by_role("textbox", name="Instruction").fill("Shout.")
    me.press("Make it from the instruction")
    expect(status).to_contain_text(re.compile(r"\d+ of \d+"))
    me.press("Cancel")
    expect(status).to_contain_text("Cancelled")
    expect(me.page.get_by_role("textbox", name="Instruction")).to_have_value("Shout.")

    def type_in(row, column, text):
        me.page.locator("#pairs").get_by_test_id(f"cell-{row}-{column}").last.click()
        me.page.keyboard.press("Enter")
        expect(me.page.locator("#pairs textarea")).to_be_focused()  # a frame later, and keys before that are lost
        me.page.keyboard.type(text)
        me.page.keyboard.press("Tab")

    me.press("From a table", "tab")
    me.page.get_by_role("checkbox", name="Be quick").check()
    type_in(0, 1, "Bad.")
    me.press("Make it from the table")
    expect(status).to_contain_text("Row 1 has an empty cell")
    type_in(0, 2, "Good!")
    me.press("Make it from the table")
    expect(status).to_contain_text("Your adapter is ready")
