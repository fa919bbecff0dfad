"""The page, in Chromium."""

import json
import re
import shutil
import signal
import subprocess
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import openpyxl
import pytest
from playwright.sync_api import expect, sync_playwright
from transformers import AutoModelForCausalLM

from hf_icv import SteeredModelForCausalLM, StepDecay
from tests.support.answers import fit_answers
from tests.support.concepts import as_chat
from tests.support.puppet import HELD_AFTER_TOKENS
from tests.support.serving import MARKUP, serving, wait_until
from tests.support.tiny import PAIRS
from tests.support.wire import Wire

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
pytestmark = [pytest.mark.browser, pytest.mark.skipif(CHROMIUM is None, reason="needs chromium")]
NEW, LENGTH = 12, "Longest reply, in tokens"
CODE = "def f():\n    if x:\n        return 1"
expect.set_options(timeout=120_000)


class Visitor:
    def __init__(self, browser, url, width=1280, **options):
        self.page, self.troubles = browser.new_page(viewport={"width": width, "height": 900}, **options), []
        own = (url, "data:", "blob:")
        self.page.on("request", lambda request: request.url.startswith(own) or self.troubles.append(request.url))
        self.page.on("response", lambda response: response.ok or self.troubles.append(response.url))
        self.page.on("pageerror", self.troubles.append)
        self.page.goto(url)
        expect(self.page.get_by_label("Your message")).to_be_visible()
        self.opened_at = self.page.evaluate("scrollY")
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

    def choose(self, label, option):
        self.page.get_by_role("combobox", name=label).click()
        self.press(option, "option")
        expect(self.page.get_by_role("option")).to_have_count(0)

    def upload(self, file):
        self.page.locator("input[type=file]").last.set_input_files(file)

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


def cancel_each_sign_in(page):
    network, cancel = page.context.new_cdp_session(page), {"authChallengeResponse": {"response": "CancelAuth"}}

    def answer(method, options, event):
        network.send(method, {"requestId": event["requestId"], **options})

    network.on("Fetch.requestPaused", lambda event: answer("Fetch.continueRequest", {}, event))
    network.on("Fetch.authRequired", lambda event: answer("Fetch.continueWithAuth", cancel, event))
    network.send("Fetch.enable", {"handleAuthRequests": True, "patterns": [{"resourceType": "Document"}]})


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
    me.choose("Steering fades", "All at once")
    me.set("Over this many tokens", 3)
    expect(me.page.locator("#curve")).to_contain_text("fading")
    expect(me.page.locator("#curve .mark-line path[stroke]")).to_have_count(2)
    me.press("Answer again")
    first = shelf.reply(opening, strengths, NEW, StepDecay(3))
    me.sees("steered", first)
    expect(me.page.locator("#reading-1")).to_contain_text("Probe")

    me.page.reload()
    me.sees("steered", first)
    expect(me.slider("fading")).to_have_value("-1")
    me.press("Sampling")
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

    fade = partial(me.choose, "Steering fades")
    expect(me.page.locator("#curve .mark-line path[stroke]")).to_have_count(1)
    shows("flat")
    me.press("Fade out")
    fade("Evenly")
    shows("fades")
    fade("Never")
    shows("flat")
    me.set("fading", -1)
    shows("flat", "flat")
    lines, legend = (
        me.page.locator(f"#curve {part} path[stroke]").evaluate_all("ps => ps.map(p => p.getAttribute('stroke'))")
        for part in (".mark-line", ".role-legend-symbol")
    )
    assert len(set(lines)) == 2
    assert set(lines) == set(legend)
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
    other.send("x" * 500_000)
    expect(other.page.locator("#notice")).to_contain_text("Your message is over the limit")
    other.send("x" * 5000)
    expect(other.page.locator("#notice")).to_contain_text("its reply together is 4096")
    expect(other.page.get_by_label("Your message")).to_have_value("x" * 5000)
    other.send("Hi")
    other.sees("steered", shelf.reply(as_chat("Hi"), {"plain": 1}, NEW))
    other.send("x" * 4085)
    expect(other.page.locator("#notice")).to_contain_text("The chat is full")
    other.send("x" * 5000)  # which no Clear would make room for
    expect(other.page.locator("#notice")).to_contain_text("Your message is too long")
    other.slider("plain").fill("")
    other.set("plain", 0)
    other.set("fading", 1)
    other.press("Apply to the last reply")
    other.sees("steered", shelf.reply(as_chat("Hi"), {"fading": 1}, NEW))
    assert other.page.evaluate("document.documentElement.scrollWidth") <= 390
    assert other.opened_at == 0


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


def test_replies_stream_say_that_they_are_busy_and_stop(visit, server, shelf):
    me, begun = visit(), shelf.reply(as_chat("Hi"), {"plain": 1}, HELD_AFTER_TOKENS)
    notice, message = me.page.locator("#notice"), me.page.get_by_label("Your message")
    with server.puppet.holding("replies"):
        sent = []
        me.page.route(
            "**/queue/join*", lambda route: sent.append(route) if "Hi" in route.request.post_data else route.continue_()
        )
        me.send("Hi")
        wait_until(lambda: me.page.title() and sent)
        message.fill("HiToo soon")  # before the server has the message
        sent.pop().continue_()
        me.page.unroute("**/queue/join*")
        me.sees("steered", begun)
        expect(message).to_have_value("Too soon")
        message.press("Enter")
        expect(notice).to_contain_text("still being written")
        me.press("Stop")
        expect(me.page.locator("#reading-1")).to_contain_text("Probe: truth")
        wait_until(lambda: httpx.get(f"{server.url}/health").json()["replies"] == 0)
    me.sees("steered", begun)
    expect(message).to_have_value("Too soon")

    for button in ("Send", "Answer again"):
        with server.puppet.holding("replies"):
            me.press("Answer again")
            expect(notice).to_contain_text("Writing")
            me.press(button)
            expect(notice).to_contain_text("still being written")
        expect(notice).to_contain_text("cut off")


def test_a_message_is_answered_while_the_probes_read_and_replies_keep_their_shape(visit, server):
    me, claims = visit(), ["J.K. Rowling wrote it.", "Dr. Lee did not."]
    with server.puppet.holding("probes"):
        with server.puppet.saying(CODE):
            me.send("Code?", length=64)
            expect(me.page.locator("#reading-1 span[title]")).to_have_count(len(CODE))
            expect(me.page.locator("#notice")).to_be_empty()
        assert me.said("steered").inner_text().strip() == CODE
        with server.puppet.saying(" ".join(claims)):
            me.send("Who?", length=64)
            me.sees("steered", CODE, " ".join(claims))
            expect(me.page.locator("#notice")).to_be_empty()
    expect(me.page.locator("#reading-1 li")).to_contain_text(claims)
    expect(me.page.locator("#reading-1 li")).to_have_count(len(claims))


def test_a_reply_and_a_fit_outlive_a_network_cut(browser, server, shelf):
    with Wire(server.url) as wire, (me := Visitor(browser, wire.url)).page as page:
        banner, status = page.locator("#connection"), page.locator("#status")

        def cut(meanwhile=lambda: None):
            with wire.cut():
                expect(banner).to_contain_text("cannot be reached")
                meanwhile()
            expect(banner).to_be_empty()

        with server.puppet.holding("replies"):
            me.send("Hi")
            me.sees("steered", shelf.reply(as_chat("Hi"), {"plain": 1}, HELD_AFTER_TOKENS))
            cut(lambda: page.get_by_label("Your message").fill("Half a thought"))
        me.sees("steered", shelf.reply(as_chat("Hi"), {"plain": 1}, NEW))
        expect(page.get_by_label("Your message")).to_have_value("Half a thought")

        me.press("Make an adapter", "tab")
        page.get_by_role("textbox", name="Instruction").fill("Shout.")
        with server.puppet.holding("fits"):
            me.press("Make it from the instruction")
            expect(status).to_contain_text("will probably not learn")  # a random model follows no instruction
            cut()
            expect(status.get_by_role("progressbar")).to_be_visible()
        expect(status).to_contain_text("“my-adapter-1” has probably not learnt")
        expect(status.get_by_role("columnheader")).to_have_text(["Prompt", "Unsteered", "Steered"])
        assert "teacher" not in status.inner_text()
        expect(page.get_by_role("radio", name="my-adapter-1")).to_be_checked()


def test_the_table_takes_what_people_paste_and_is_one_in_all_tabs(visit):
    me = visit()
    me.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    me.press("Make an adapter", "tab")
    me.press("Table", "tab")

    def paste(text, label):
        me.page.evaluate("text => navigator.clipboard.writeText(text)", text)
        me.page.get_by_label(label).press("ControlOrMeta+v")

    def has(*texts):
        wait_until(
            lambda: me.page.locator("#pairs textarea").evaluate_all("all => all.map(a => a.value)")[:6] == [*texts], 30
        )

    paste("after\tBefore\nGood!\tBad.\n", "Question 1")
    paste(code := "\tif x:\n\t\treturn 1", "Wanted reply 2")
    has("", "Bad.", "Good!", "", "", code)
    # To the page, a frame that writes to its storage is another tab.
    frame = "document.body.appendChild(document.createElement('iframe')).contentWindow"
    me.page.evaluate(f"rows => {frame}.localStorage['hf_icv.table'] = JSON.stringify(rows)", [["a", "b", "c"]])
    has("a", "b", "c", "", "", "")


def test_an_adapter_from_a_file_is_tried_and_downloaded(visit, shelf, client, tmp_path):
    me = visit()
    preview = me.page.locator("#preview")
    me.press("Make an adapter", "tab")
    me.press("File", "tab")
    me.page.get_by_role("checkbox", name="Be quick").check()

    (tmp_path / "own.csv").write_text("Question,Plain reply,Wanted reply\n<b>a</b>,Bad.,Good!")
    me.upload(tmp_path / "own.csv")
    expect(preview).to_contain_text("<b>a</b>")
    expect(me.page.get_by_label("Column for “Wanted reply”")).to_have_value("Wanted reply")
    me.page.get_by_role("button", name="Clear").click()

    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    workbook.create_sheet("Empty")
    sheet = workbook.create_sheet("Mine")
    for source, target in [("Dull", "Fun"), *PAIRS]:
        sheet.append([target, source])
    workbook.save(tmp_path / "pairs.xlsx")
    me.upload(tmp_path / "pairs.xlsx")
    me.choose("Sheet", "Mine")
    expect(preview).to_contain_text(PAIRS[0][1])
    me.press("Make it from the file")
    expect(me.page.locator("#status")).to_contain_text("Choose the columns")
    me.choose("Column for “Plain reply”", "Dull")
    with me.page.expect_response("**/queue/join*"):
        me.choose("Column for “Wanted reply”", "Fun")
    me.page.reload()
    expect(preview.get_by_text(PAIRS[0][1])).to_be_visible()
    me.press("Make it from the file")
    expect(me.page.locator("#status")).to_contain_text("“my-adapter-1” is ready")
    with me.page.expect_download() as download:
        me.page.get_by_text("Download it").click()
    zipfile.ZipFile(download.value.path()).extractall(tmp_path)
    base = AutoModelForCausalLM.from_pretrained(shelf.folder / "base")
    expected = SteeredModelForCausalLM.from_demonstrations(base, shelf.tokenizer, PAIRS, method="mean")
    made = SteeredModelForCausalLM.from_pretrained(base, tmp_path / "my-adapter-1")
    directions = [each.steering_vector["default"].directions[1] for each in (made, expected)]
    assert directions[0].allclose(directions[1], atol=1e-4)

    me.press("Try it")
    expect(me.slider("my-adapter-1")).to_have_value("1")
    me.press("Sampling")
    me.send("Hi")
    inputs = shelf.tokenizer.apply_chat_template(as_chat("Hi"), add_generation_prompt=True, return_tensors="pt")
    output = made.generate(**inputs, max_new_tokens=NEW, do_sample=False)
    me.sees("steered", shelf.tokenizer.decode(output[0, -NEW:]))
    assert len(client.models.list().data) == 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::hf_icv.FitWarning")
def test_work_outlives_a_reload_and_a_restart(browser, shelf, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(shelf.folder / "base")
    fit_answers(base, shelf.tokenizer).save_pretrained(tmp_path / "sure")
    arguments = str(tmp_path / "sure"), "--adapter-dir", str(tmp_path / "kept"), "--api-key", "key", "--no-batching"
    signed_in = {"http_credentials": {"username": "", "password": "key"}}

    with serving(tmp_path / "log", *arguments, puppet=True) as server:
        with browser.new_page() as stranger:
            cancel_each_sign_in(stranger)
            stranger.goto(server.url)
            expect(stranger.locator("body")).to_contain_text("This playground needs a key.")
        me = Visitor(browser, server.url, permissions=["clipboard-read", "clipboard-write"], **signed_in)
        page, status, banner = me.page, me.page.locator("#status"), me.page.locator("#connection")
        expect(page.get_by_text("No adapter is loaded yet")).to_be_visible()

        def make(name, source):
            page.get_by_label("Name of the new adapter").fill(name)
            me.press(f"Make it from the {source}")

        me.press("Make an adapter", "tab")
        me.press("Table", "tab")
        page.get_by_role("checkbox", name="Be quick").check()
        page.get_by_label("Plain reply 1").click()
        page.keyboard.type("Bad.")
        make("first", "table")
        expect(status).to_contain_text("Row 1 has no “Wanted reply”")
        page.get_by_label("Wanted reply 1").fill("Good!")
        page.evaluate("text => navigator.clipboard.writeText(text)", 'No.\t"Yes,\n""yes""!"\r\nSad.\tGlad!\r\n')
        page.get_by_label("Plain reply 2").press("ControlOrMeta+v")
        expect(page.get_by_label("Wanted reply 3")).to_have_value("Glad!")
        for name in ("first", "second"):
            make(name, "table")
            expect(status).to_contain_text(f"“{name}” is ready")

        me.press("Instruction", "tab")
        page.get_by_role("textbox", name="Instruction").fill("Shout.")
        with server.puppet.holding("fits"):
            make("third", "instruction")
            expect(status).to_contain_text("Making “third”")
            page.reload()
            expect(status).to_contain_text("Making “third”")
            expect(page.get_by_role("textbox", name="Instruction")).to_have_value("Shout.")
            me.press("Cancel")
            expect(status).to_contain_text("Cancelled")
        me.press("Table", "tab")
        for label, text in {"Plain reply 1": "Bad.", "Wanted reply 2": 'Yes,\n"yes"!'}.items():
            expect(page.get_by_label(label)).to_have_value(text)

        me.press("Chat", "tab")
        me.press("Sampling")
        expect(page.get_by_text("No adapter is loaded yet")).to_have_count(0)
        me.set("second", 1)
        me.send("Hi")
        expect(page.locator("#reading-0")).to_contain_text(re.compile(r"\d+% likely to be right"))
        expect(page.locator("#reading-1")).to_contain_text("it reads the unsteered reply")
        reply = me.said("steered").inner_text()
        assert reply != me.said("unsteered").inner_text()

        me.press("Make an adapter", "tab")
        me.press("Instruction", "tab")
        with server.puppet.holding("fits"):
            make("third", "instruction")
            expect(status.get_by_role("progressbar")).to_be_visible()
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0
        assert sorted(path.name for path in tmp_path.glob("kept/*/*")) == ["first", "second"]

    with serving(tmp_path / "log", *arguments, "--port", server.url.rpartition(":")[2]), page:
        expect(banner).to_contain_text("The server was restarted")
        me.press("Chat", "tab")
        expect(me.slider("first")).to_have_value("0")
        me.set("second", 1)
        me.press("Sampling")
        me.send("Hi")
        me.sees("steered", reply)
        me.press("Make an adapter", "tab")
        page.get_by_role("radio", name="first").check()
        page.once("dialog", lambda dialog: dialog.accept())
        me.press("Delete it")
        expect(page.get_by_role("radio")).to_have_count(1)
        me.press("Chat", "tab")
        expect(me.slider("second")).to_have_value("1")

        page.context.clear_cookies()  # and so as another visitor
        page.reload()
        me.press("Sampling")
        me.send("Hi")
        expect(page.locator("#reading-0")).to_contain_text("likely to be right")
        expect(me.said("steered")).to_have_count(1)
        expect(me.slider("second")).to_have_count(0)

        page.route("**/app_id", lambda route: route.fulfill(status=401))
        expect(banner).to_contain_text("another key")
