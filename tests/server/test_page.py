"""The page's jobs, in Chromium. Most run on scripted replies, which a test can hold back."""

import json
import shutil
import threading
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

from lockstep.protocol.messages import Finish, Scored, Update
from lockstep.server.service import ServerSettings
from tests.agents.stand_in import Script, StandIn
from tests.client.mock import Mock, Raw
from tests.server.process import wait_for
from tests.server.test_live import CODE, chat, steps

playwright_api = pytest.importorskip("playwright.sync_api")
expect = playwright_api.expect
pytestmark = pytest.mark.slow

STORY = "Tell a story about the sailor."
MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
PATIENCE_MS = 120_000


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with playwright_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@contextmanager
def opened(browser, url, **options):
    with browser.new_page(**options) as page:
        page.set_default_timeout(PATIENCE_MS)
        faults = []
        urls = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(url)
        yield page
        assert not faults
        assert all(requested.startswith(url) for requested in urls)
        assert page.title() == "Lockstep"


@pytest.fixture
def stand_in():
    with StandIn() as running:
        yield running


@pytest.fixture
def page(browser, stand_in):
    with opened(browser, stand_in.url) as page:
        yield page


class Panel:
    def __init__(self, page, index=0):
        self.root = page.locator("section").nth(index)
        self.box = self.root.get_by_label("Message")
        self.button = self.root.locator(".send")
        self.replies = self.root.locator(".reply")
        self.endings = self.root.locator(".ending")
        self.error = self.root.get_by_role("alert")

    def send(self, text):
        self.box.fill(text)
        self.box.press("Enter")

    def ask(self, text):
        self.send(text)
        expect(self.button).to_have_text("Send")


def set_setting(page, label, value):
    page.get_by_text("Settings").click()
    field = page.get_by_label(label)
    if label == "Thinking":
        field.select_option(label=value)
    else:
        field.fill(value)
    page.keyboard.press("Escape")


def side_by_side(page, *prompts):
    page.get_by_role("button", name="Compare", exact=True).click()
    panels = [Panel(page, 0), Panel(page, 1)]
    for panel, prompt in zip(panels, prompts, strict=True):
        panel.box.fill(prompt)
    page.get_by_role("button", name="Send both").click()
    return panels


def test_code_accepts_more_drafts_than_prose(browser, server):
    with opened(browser, server.url) as page:
        lengths = []
        for panel, prompt in zip(side_by_side(page, CODE, STORY), (CODE, STORY), strict=True):
            expect(panel.button).to_have_text("Send")
            whole = chat(server, prompt)
            meta = whole["meta_info"]
            find = panel.root.locator
            assert panel.replies.text_content() == whole["message"]["content"]
            accepted = [step["accepted"] for step in steps(server, prompt) if step["accepted"]]
            assert find("mark").all_text_contents() == accepted
            assert find(".passes .accepted").count() == meta["spec_num_correct_drafts"]
            assert float(find(".speed").text_content()) > 0
            assert find(".depth").text_content() == "3.0"
            lengths.append(float(find(".length").text_content()))
            assert lengths[-1] == pytest.approx((meta["completion_tokens"] - 1) / meta["spec_verify_ct"], abs=0.006)
        assert lengths[0] > lengths[1]


def test_a_conversation_keeps_its_history_through_a_reload_and_a_new_chat(page, stand_in):
    panel = Panel(page)
    stand_in.play("First answer", "Second answer", "Third answer")
    panel.ask("First question")
    panel.box.fill("Half a")
    page.reload()
    expect(panel.box).to_have_value("Half a")
    panel.ask("Second question")
    assert "First question<｜Assistant｜></think>First answer" in stand_in.prompt
    expect(panel.endings).to_have_text(["", ""])

    page.get_by_role("button", name="New chat").click()
    expect(panel.replies).to_have_count(0)
    page.get_by_role("button", name="Bring back").click()
    expect(panel.replies).to_have_text(["First answer", "Second answer"])
    page.get_by_role("button", name="New chat").click()
    panel.root.get_by_role("button", name="Write a poem").click()
    expect(panel.replies).to_have_text(["Third answer"])
    assert "question" not in stand_in.prompt


def test_reasoning_folds_away_and_a_limited_reply_is_marked(page, stand_in):
    panel = Panel(page)
    set_setting(page, "Thinking", "On")
    stand_in.play("Let me see.</think>Four.", "on and " * 20)
    panel.ask("Two and two?")
    expect(panel.replies).to_have_text("Four.")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Let me see.")).to_be_visible()

    set_setting(page, "Max tokens", "9")
    panel.ask("Go on")
    expect(panel.endings.last).to_have_text("Reached the limit of 9 tokens.")
    expect(page.get_by_text("on and")).to_be_visible()  # There is nothing but reasoning to show.


class Unfinishing(StandIn):
    async def _play(self, request, report):
        report(Update(id=request.id, output=[Scored(token, 0.0) for token in self.encode("Once upon")]))


def test_stop_works_with_an_empty_box_and_marks_the_reply(browser):
    with Unfinishing() as stand_in, opened(browser, stand_in.url) as page:
        panel = Panel(page)
        panel.send(STORY)
        expect(panel.replies).to_have_text("Once upon")
        expect(panel.box).to_have_value("")
        page.get_by_role("button", name="Stop").click()
        expect(panel.endings).to_have_text("Stopped.")
        expect(panel.replies).to_have_text("Once upon")
        wait_for(lambda: not stand_in.service.frontend.is_busy)


def test_a_panel_that_waits_its_turn_cannot_send_twice(page, stand_in):
    gate = threading.Event()
    stand_in.play(Script("Left reply", gate=gate), "Right reply", "Woven")
    left, right = side_by_side(page, "Left", "Right")
    expect(right.button).to_have_text("Stop")
    right.send("Again")
    gate.set()
    expect(right.button).to_have_text("Send")
    expect(left.replies).to_have_text(["Left reply"])
    expect(right.replies).to_have_text(["Right reply"])
    expect(right.box).to_have_value("Again")
    assert len(stand_in.requests) == 2


def test_stopping_before_any_token_returns_both_messages(page, stand_in):
    stand_in.play(Script("Never", gate=threading.Event()))
    left, right = side_by_side(page, "Left", "Right")
    wait_for(lambda: stand_in.requests)
    left.button.click()
    expect(left.box).to_have_value("Left")
    expect(right.box).to_have_value("Right")
    wait_for(lambda: not stand_in.service.frontend.is_busy)
    assert len(stand_in.requests) == 1


def test_a_send_that_never_happens_loses_nothing(page, stand_in):
    stand_in.play("Left reply", "Right reply")
    left, right = side_by_side(page, "Left", "Right")
    expect(right.button).to_have_text("Send")
    left.box.fill("More")
    page.get_by_role("button", name="Send both").click()
    expect(right.error).to_have_text("Write a message first.")

    set_setting(page, "Temperature", "-1")
    left.button.click()
    expect(page.get_by_label("Temperature")).to_be_focused()
    page.get_by_label("Temperature").fill("0")
    left.ask("too long " * 9000)
    expect(left.error).to_contain_text("Not sent: prompt is too long")
    assert left.box.input_value() == "too long " * 9000
    expect(page.locator(".reply")).to_have_text(["Left reply", "Right reply"])


def test_the_page_asks_for_the_key_and_forgets_a_refusal(browser):
    key = "clé-密码"
    with StandIn() as stand_in:
        object.__setattr__(stand_in.service.settings, "api_key", key)  # The stand-in's own client cannot send it.
        with opened(browser, stand_in.url) as page:
            panel = Panel(page)
            for wrong in ("wrong", "“ключ”🙂"):
                page.get_by_label("API key").fill(wrong)
                page.get_by_label("API key").press("Enter")
                expect(page.get_by_text("The server refused that key.")).to_be_visible()
            panel.ask("Hi")
            expect(panel.box).to_have_value("Hi")
            page.get_by_label("API key").fill(key)
            page.get_by_role("button", name="Use key").click()
            expect(page.locator("#login")).to_be_hidden()
            assert not any(page.locator("[role=alert]").all_text_contents())
            panel.ask("Hi")
            expect(panel.replies).to_have_text("Hello.")
            page.reload()
            assert key not in page.evaluate("JSON.stringify([{...sessionStorage}, {...localStorage}])")


def test_the_page_says_when_the_server_is_gone_starting_or_changed(browser):
    with StandIn() as first:
        page = browser.new_page()
        page.goto(first.url)
        panel = Panel(page)
        panel.ask("Hi")
    with page:
        expect(page.locator("#problem")).to_contain_text("The server is not answering.")
        panel.ask("Still there?")
        expect(panel.error).to_have_text("Not sent: The server is not answering.")
        expect(panel.box).to_have_value("Still there?")
        with StandIn(server=ServerSettings(port=urlsplit(first.url).port)) as second:
            second.service.model_name = "another"
            second.service.phase = "starting"
            expect(page.locator("#problem")).to_contain_text("The server is starting.")
            second.service.phase = "serving"
            expect(page.get_by_text("it serves another in place of stand-in")).to_be_visible()
            expect(page.locator("#problem")).to_be_empty()
            panel.ask("Still there?")
            expect(page.locator(".model")).to_have_text(["stand-in", "another"])


def test_text_stays_text_and_a_broken_reply_is_marked(page, stand_in):
    panel = Panel(page)
    stand_in.service.model_name = MARKUP
    set_setting(page, "Thinking", "On")
    stand_in.play(Script(f"{MARKUP}</think>{MARKUP}", ending=Finish("error", MARKUP)))
    panel.ask(MARKUP)
    page.reload()
    for part in (".prompt", ".model", ".reasoning div", ".reply", ".ending"):
        expect(page.locator(part)).to_contain_text(MARKUP)
    assert page.locator("main img, main script, header img").count() == 0

    step = {"drawn": "Half", "num_tokens": 1, "num_drafts": 0, "num_accepted": 0, "seconds": 1}
    page.route(
        "**/live", lambda route: route.fulfill(body=f": keep-alive\n\ndata: {json.dumps({'steps': [step]})}\n\n")
    )
    panel.ask("Hi")
    expect(panel.replies.last).to_have_text("Half")
    expect(panel.endings.last).to_have_text("Cut off: The connection to the server broke.")


def test_the_page_fits_a_phone(browser, stand_in):
    stand_in.play("x" * 300, "y" * 300)
    with opened(browser, stand_in.url, viewport={"width": 320, "height": 568}, is_mobile=True, has_touch=True) as page:
        _, right = side_by_side(page, "w" * 300, "Right")
        expect(right.button).to_have_text("Send")
        page.get_by_text("Settings").click()
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        assert page.locator(".scroller").evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)")


@pytest.mark.parametrize("is_admitted", [False, True])
def test_another_sites_page_gets_through_only_if_it_is_admitted(browser, is_admitted):
    with Mock() as site, browser.new_page() as page:
        site.files["/"] = Raw(b"<p>Another site</p>", headers={"Content-Type": "text/html"})
        settings = ServerSettings(port=0, api_key="key", cors_origins=[site.url] if is_admitted else None)
        with StandIn(server=settings) as stand_in:
            page.goto(site.url)
            request = {"method": "POST", "headers": {"Authorization": "Bearer key"}, "body": '{"text": "Hi"}'}
            send = "([url, request]) => fetch(url, request).then(reply => reply.json(), () => ({}))"
            reply = page.evaluate(send, [f"{stand_in.url}/generate", request])
            assert reply.get("text") == ("Hello." if is_admitted else None)
            assert len(stand_in.requests) == is_admitted
            with page.expect_response("**/flush_cache") as followed:
                page.evaluate("url => { location = url }", f"{stand_in.url}/flush_cache")
            assert followed.value.status == 403
