"""The chat page, in headless Chromium."""

import base64
import os
import shutil
import time

import pytest
from selenium import webdriver

from tests.serving.conftest import KEY
from tests.support import HOUSE, encoded, noise, wait_until

MARKUP = "<img src=x onerror=\"document.title='hacked'\"><b>bold</b>"
GIVE_FILE = """
const [kind, data] = arguments, files = new DataTransfer();
const bytes = Uint8Array.from(atob(data), c => c.charCodeAt(0));
files.items.add(new File([bytes], "a.png", {type: "image/png"}));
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


@pytest.fixture
def browser():
    driver = shutil.which("chromedriver")
    if not (driver or os.environ.get("CI")):
        pytest.skip("needs Chromium and chromedriver")
    options = webdriver.ChromeOptions()
    for flag in ("headless", "no-sandbox", "disable-dev-shm-usage", "window-size=1100,800"):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver or "chromedriver")) as browser:
        yield browser


def test_images_go_in_and_the_answer_streams_out_as_text(server, browser):
    def find(selector):
        return browser.find_elements("css selector", selector)

    def give(kind, data):
        count = len(find(".tile"))
        browser.execute_script(GIVE_FILE, kind, base64.b64encode(data).decode())
        wait_until(lambda: len(find(".tile")) == count + 1)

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

    def attach(self, data):
        count = len(self.all(".tile"))
        self.run(GIVE_FILE, "drop", base64.b64encode(data).decode())
        wait_until(lambda: len(self.all(".tile")) > count)

    def ask(self, text, script, **variables):
        self.run(SCRIPT_REPLIES, script, variables)
        self["#question"].send_keys(text, "\n")

    def wait_for_the_end(self):
        wait_until(lambda: self["#send"].text == "Send")

    def stop(self):
        time.sleep(0.6)  # any sooner, and it would pass for a double click
        self["#send"].click()
        self.wait_for_the_end()

    def is_uncovered(self, selector):
        return self.run(
            "const e = arguments[0], box = e.getBoundingClientRect();"
            "return e.contains(document.elementFromPoint(box.x + 9, box.bottom - 9));",
            self[selector],
        )


@pytest.fixture(params=[(1100, 700), (390, 700)], ids=["desktop", "phone"])
def page(request, server, browser):
    width, height = request.param
    screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get(server.url)
    page = Page(browser)
    wait_until(lambda: page["#error"].text == "This server needs its API key.")
    page["#key"].send_keys("wr\u00f6ng\u2713\n")
    wait_until(lambda: page["#error"].text == "That API key is wrong.")
    page["#key"].clear()
    page["#key"].send_keys(KEY, "\n")
    wait_until(lambda: page["#model"].text == "tiny")
    return page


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
    page["#send"].click()
    wait_until(lambda: page["#error"].text == "The server is not answering.")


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
        page.attach(encoded(noise(20, 20)))
    assert page.is_uncovered("#send") and page[".tile button"].text == "\N{MULTIPLICATION SIGN}"
    assert "new pictures" in page["label"].text
