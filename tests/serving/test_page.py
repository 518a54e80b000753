"""The chat page, in headless Chromium."""

import base64
import json
import re

import pytest
from selenium import webdriver
from selenium.common import StaleElementReferenceException
from selenium.webdriver import Keys
from selenium.webdriver.support.wait import WebDriverWait

from tests.clips import moving_frames, video
from tests.documents import pdf_of
from tests.serving.conftest import KEY
from tests.support import HOUSE, encoded, noise

PICTURE = encoded(noise(20, 20))
MARKUP = "<img src=x onerror=\"document.title='hacked'\"><b>bold</b>"
GIVE_FILE = """
const [kind, data, name, type] = arguments, files = new DataTransfer();
const bytes = Uint8Array.from(atob(data), c => c.charCodeAt(0));
files.items.add(new File([bytes], name, {type}));
const options = {bubbles: true, cancelable: true, dataTransfer: files, clipboardData: files};
document.body.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, options));
"""
# The page has no field for a script, so one is added to what it sends.
SCRIPT_REPLIES = """
const [script, more] = arguments, real = window.realFetch ??= window.fetch;
const extra = {max_tokens: 500, chat_template_kwargs: {script, pause: 0.03, ...more}};
window.fetch = (url, options) => real(url, options?.body
  ? {...options, body: JSON.stringify({...JSON.parse(options.body), ...extra})} : options);
"""
# A large file is slow to read. This makes any file so, until finishReading() or failReading().
HOLD_READING = """
const real = FileReader.prototype.readAsDataURL;
FileReader.prototype.readAsDataURL = function (file) {
  FileReader.prototype.readAsDataURL = real;
  window.finishReading = () => real.call(this, file);
  window.failReading = () => { real.call(this, file); this.abort(); };
};
"""
# Answers the next request for a path as a proxy might. With no status, it never answers.
INTERCEPT_ONCE = """
const [path, status, body] = arguments, real = window.fetch;
window.fetch = async (url, options) => {
  if (url !== path) return real(url, options);
  window.fetch = real;
  window.intercepted = true;
  if (status) return new Response(body, {status});
  const signal = options?.signal;
  return new Promise((_, fail) => signal?.addEventListener("abort", () => fail(signal.reason)));
};
"""


def wait_until(condition):
    """It polls seldom, since each look at the browser costs CPU time."""
    WebDriverWait(None, 60, 0.1, [StaleElementReferenceException]).until(lambda _: condition())


@pytest.mark.parametrize("browser", [1100], indirect=True)
@pytest.mark.slow
def test_images_go_in_and_the_answer_streams_out_as_text(server, browser):
    def find(selector):
        return browser.find_elements("css selector", selector)

    def give(kind, data):
        count = len(find(".tile"))
        browser.execute_script(
            GIVE_FILE, kind, base64.b64encode(data).decode(), "a.png", "image/png"
        )
        wait_until(lambda: len(find(".tile:not(.loading)")) == count + 1)

    browser.get(server.url)
    wait_until(find("#key")[0].is_displayed)
    find("#key")[0].send_keys(KEY, "\t")
    wait_until(lambda: "KV cache" in find("#parts")[0].text)
    assert find("#model")[0].text == "tiny" and not find("#error")[0].is_displayed()

    browser.execute_script(SCRIPT_REPLIES, f"{MARKUP} and so on{'.' * 60}<end>")
    give("drop", HOUSE.read_bytes())
    give("paste", HOUSE.read_bytes())
    give("paste", b"%PDF")
    find("#detail")[0].send_keys("low")
    find("#question")[0].send_keys(MARKUP, "\n")
    wait_until(lambda: "a.png: " in find("#error")[0].text and len(find(".tile")) == 3)
    assert [tile.get_attribute("class") for tile in find(".tile")] == ["tile", "tile", "tile bad"]
    find("#attached button")[2].click()
    find("#send")[0].click()

    wait_until(lambda: "Running 1" in find("#live")[0].text and find(".answer")[0].text)
    partial = find(".answer")[0].text
    wait_until(lambda: "(32 of images)" in find(".assistant small")[0].text)
    answer = find(".answer")[0].text
    assert answer.startswith(MARKUP) and answer.startswith(partial) and answer != partial
    assert find(".user div")[0].text == MARKUP and len(find("#turns img")) == 2
    assert browser.title == "jaxmm" and not find("#turns b")
    loaded = browser.execute_script(
        "return performance.getEntriesByType('resource').map(e => e.name)"
    )
    assert loaded and all(url.startswith(server.url) for url in loaded)


class Page:
    def __init__(self, browser):
        self.browser = browser
        self.run = browser.execute_script

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def __getitem__(self, selector):
        return self.all(selector)[-1]

    def drop(self, data, name="a.png", type="image/png"):
        self.run(GIVE_FILE, "drop", base64.b64encode(data).decode(), name, type)

    def attach(self, *file):
        count = len(self.all(".tile"))
        self.drop(*file)
        wait_until(lambda: len(self.all(".tile:not(.loading)")) > count)

    def tiles(self, selector=".tile"):
        return [tile.get_attribute("title") for tile in self.all(selector)]

    def draft(self):
        return self["#question"].get_property("value"), self.tiles()

    def focused(self):
        return self.run("return document.activeElement.id")

    def double_click(self, element, between):
        """The second click comes at the same place, once the first has had its effect."""
        box = self.run("return arguments[0].getBoundingClientRect()", element)
        place = {"x": box["right"] - 9, "y": box["top"] + 9, "button": "left"}
        for count in (1, 2):
            for kind in ("mousePressed", "mouseReleased"):
                event = {**place, "type": kind, "clickCount": count}
                self.browser.execute_cdp_cmd("Input.dispatchMouseEvent", event)
            if count == 1:
                wait_until(between)

    def ask(self, text, script, **variables):
        self.run(SCRIPT_REPLIES, script, variables)
        self["#question"].send_keys(text, "\n")

    def wait_for_the_end(self):
        wait_until(lambda: self["#send"].text == "Send")

    def stop(self):
        self["#send"].send_keys("\n")  # a click so soon after Send's would be a double click
        self.wait_for_the_end()

    def is_uncovered(self, selector):
        return self.run(
            "const e = arguments[0], box = e.getBoundingClientRect();"
            "return e.contains(document.elementFromPoint(box.x + 9, box.bottom - 9));",
            self[selector],
        )


@pytest.fixture
def locked_page(server, browser):
    browser.get(server.url)
    page = Page(browser)
    wait_until(lambda: page["#error"].text == "This server needs its API key.")
    return page


@pytest.fixture
def page(locked_page):
    locked_page["#key"].send_keys(KEY, "\n")
    wait_until(lambda: not locked_page["#error"].is_displayed())
    return locked_page


@pytest.mark.slow
def test_stopping_and_refusals_lose_nothing_and_say_what_happened(page):
    page.attach(encoded(noise(20, 20), "TIFF"))
    wait_until(lambda: page[".tile"].text.startswith("a.png"))  # its name, not a broken image
    page.ask("First", "a" * 400, enable_thinking=True)
    wait_until(lambda: page[".reasoning"].text.startswith("aaa"))
    page["#question"].send_keys("Second")
    page.attach(HOUSE.read_bytes())
    page.stop()
    assert page["#question"].get_property("value") == "First\nSecond"
    assert len(page.all(".tile")) == 2 and not page.all(".turn")

    page.run(SCRIPT_REPLIES, "Hm.</think>" + "b" * 400, {"enable_thinking": True})
    webdriver.ActionChains(page.browser).double_click(page["#send"]).perform()
    wait_until(lambda: page[".answer"].text.startswith("bbb"))
    assert page[".reasoning"].text == "Hm." and page["#send"].text == "Stop"
    page.stop()
    assert page[".ending"].text == "Stopped."

    page.ask("More", "c" * 600, pause=0)
    wait_until(lambda: page[".ending"].text.startswith("Cut off"))
    page.run("arguments[0].value = 'x'.repeat(3000)", page["#question"])
    page.ask("", "")
    wait_until(lambda: "Start a new chat" in page["#error"].text)
    assert "--" not in page["#error"].text
    page["#clear"].click()
    assert not page["#error"].is_displayed()

    page.browser.set_network_conditions(offline=True, latency=0, throughput=0)
    try:
        page["#send"].click()  # New chat was the advice, so it has kept the question
        wait_until(lambda: page["#error"].text == "The server is not answering.")
    finally:
        page.browser.delete_network_conditions()


@pytest.mark.slow
def test_the_reader_decides_what_is_in_view(page):
    def scrolled():
        return page["#turns"].get_property("scrollTop")

    page.ask("Go", "a\n" * 200, pause=0.015)
    wait_until(lambda: scrolled() > 50)
    page.run("arguments[0].scrollTop = 0; window.scrollTo(0, 9999)", page["#turns"])
    length = len(page[".answer"].text)
    wait_until(lambda: len(page[".answer"].text) > length + 10)
    assert scrolled() == 0 and page.is_uncovered("#limits")
    page.run("window.scrollTo(0, 0)")
    page.stop()

    page.ask("Next", "b<end>", pause=1)
    assert page.is_uncovered(".user")
    page.wait_for_the_end()
    for _ in range(25):
        page.drop(PICTURE)
    wait_until(lambda: len(page.all(".tile img")) == 25)
    assert page.is_uncovered("#send") and page[".tile button"].text == "\N{MULTIPLICATION SIGN}"


@pytest.mark.slow
def test_send_waits_for_a_file_that_is_loading(page):
    page.run(HOLD_READING)
    page.drop(PICTURE, "lost.png")
    page.ask("Look", "b<end>")
    assert page["#attached"].text.startswith("Loading lost.png") and not page.all(".turn")
    page.run("failReading()")
    wait_until(lambda: page["#error"].text == "The browser could not read lost.png.")
    assert page.draft() == ("Look", []) and page["#send"].text == "Send"

    page.run(HOLD_READING)
    page.drop(PICTURE)
    page["#question"].send_keys("\n")
    assert page["#send"].text.startswith("Waiting") and not page.all(".turn")
    page.run("finishReading()")
    wait_until(lambda: "of images" in page["#turns"].text)
    assert page.draft() == ("", [])


@pytest.mark.slow
def test_a_double_click_on_stop_sends_nothing(page):
    page.run(INTERCEPT_ONCE, "v1/chat/completions")
    page["#question"].send_keys("Look\n")
    page.double_click(page["#send"], between=lambda: page["#send"].text == "Send")
    assert page.draft() == ("Look", []) and not page.all(".turn")


@pytest.mark.slow
def test_a_double_click_removes_one_file(page):
    for name in "abc":
        page.attach(PICTURE, name)
    page.double_click(page.all(".tile button")[0], between=lambda: len(page.all(".tile")) == 2)
    assert page.tiles() == ["b", "c"]


@pytest.mark.slow
def test_a_new_chat_has_an_empty_box(page):
    page.attach(PICTURE)
    page.run(INTERCEPT_ONCE, "v1/chat/completions")
    page["#question"].send_keys("Look\n")
    page.stop()
    assert page.draft() == ("Look", ["a.png"])
    page["#clear"].click()
    assert page.draft() == ("", [])


@pytest.mark.slow
def test_leaving_warns_only_if_something_would_be_lost(page):
    def warns():
        """The driver would accept the real dialog unseen."""
        event = "new Event('beforeunload', {cancelable: true})"
        return page.run(f"return !window.dispatchEvent({event})")

    assert not warns()
    page["#question"].send_keys("Hi")
    assert warns()
    page.ask("", "b<end>")
    page.wait_for_the_end()
    assert page.draft() == ("", []) and warns()
    page["#clear"].click()
    assert not warns()


@pytest.mark.slow
def test_a_videos_tile_has_a_play_mark_and_its_name_as_text(page):
    page.attach(video(moving_frames(2)), "<b>a.mp4", "video/mp4")
    assert page[".tile"].text.startswith("\u25b6\ufe0e <b>a.mp4") and page.all(".tile video")


@pytest.mark.slow
def test_the_detail_is_of_the_pictures_that_its_label_names(page):
    page.attach(HOUSE.read_bytes())
    page["#detail"].send_keys("low")
    page.ask("Look", "b<end>")
    wait_until(lambda: "(16 of images)" in page["#turns"].text)
    assert page["label"].text.startswith("Detail of attached pictures")


@pytest.mark.slow
def test_a_long_pdf_is_marked_with_the_tokens_needed_and_allowed(page, http):
    pdf = pdf_of(["Page"] * 150)
    urls = [f"data:;base64,{base64.b64encode(data).decode()}" for data in (PICTURE, pdf)]
    content = [
        {"type": "image_url", "image_url": {"url": urls[0]}},
        {"type": "file", "file": {"file_data": urls[1]}},
        {"type": "text", "text": "Look"},
    ]
    body = {"messages": [{"role": "user", "content": content}]}
    refusal = http.post("/v1/chat/completions", json=body).json()["error"]["message"]
    allowed, needed = map(int, re.findall(r"\d+", refusal)[:2])
    page.attach(PICTURE)
    page.attach(pdf, "long.pdf", "application/pdf")
    page["#question"].send_keys("Look\n")
    wait_until(page["#error"].is_displayed)
    assert f"needs {needed:,} tokens, and the model can read {allowed:,}" in page["#error"].text
    assert page.tiles(".bad") == ["long.pdf"] and "--" not in page["#error"].text

    page.run(INTERCEPT_ONCE, "v1/chat/completions", 502, "")
    page["#question"].send_keys("\n")
    wait_until(lambda: "502" in page["#error"].text)
    assert not page.tiles(".bad")
    page.run(INTERCEPT_ONCE, "v1/chat/completions", 413, "")
    page["#question"].send_keys("\n")
    wait_until(lambda: page.tiles(".bad") == ["long.pdf"])


@pytest.mark.slow
def test_focus_returns_to_the_question(locked_page):
    page = locked_page
    page["#key"].send_keys("wr\u00f6ng\u2713\n")
    wait_until(lambda: page["#error"].text == "That API key is wrong.")
    assert page.focused() == "key"
    page["#key"].send_keys(Keys.BACKSPACE * 6, KEY, "\n")
    wait_until(lambda: not page["#error"].is_displayed())
    assert page.focused() == "question"

    page.run("arguments[0].focus()", page["#add"])
    page["#files"].send_keys(str(HOUSE))
    wait_until(lambda: page.all(".tile img"))
    assert page.focused() == "question"
    for button in (".tile button", "#clear"):
        page[button].click()
        assert page.focused() == "question"


@pytest.mark.slow
def test_a_failure_with_no_reason_still_says_what_happened(page):
    page["#question"].send_keys("Look")
    for status, body, shown in [
        (502, "<html>Bad gateway</html>", "The server answered with status 502."),
        (503, json.dumps({"error": {"message": ""}}), "The server answered with status 503."),
        (200, "", "The connection closed before the answer ended."),
    ]:
        page.run(INTERCEPT_ONCE, "v1/chat/completions", status, body)
        page["#question"].send_keys("\n")
        page.wait_for_the_end()
        assert page["#error"].text == shown and page.draft() == ("Look", [])


@pytest.mark.slow
def test_the_panel_recovers_from_a_call_that_fails_or_hangs(locked_page):
    page = locked_page
    page.run(INTERCEPT_ONCE, "metrics")
    wait_until(lambda: page.run("return window.intercepted"))
    page.run(INTERCEPT_ONCE, "v1/plan", 502, "")
    page["#key"].send_keys(KEY, "\n")
    wait_until(lambda: "tokens" in page["#live"].text)  # which takes both the plan and the metrics
    assert "KV cache" in page["#parts"].text and not page["#error"].is_displayed()
