"""The chat page, in headless Chromium."""

import base64
import os
import shutil

import pytest
from selenium import webdriver

from tests.serving.conftest import KEY
from tests.support import HOUSE, wait_until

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
const [script] = arguments, real = window.fetch;
const extra = {max_tokens: 500, chat_template_kwargs: {script, pause: 0.03}};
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
        count = len(find("#attached img"))
        browser.execute_script(GIVE_FILE, kind, base64.b64encode(data).decode())
        wait_until(lambda: len(find("#attached img")) == count + 1)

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
    wait_until(lambda: "content[2]" in find("#error")[0].text and len(find("#attached img")) == 3)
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
    assert all(url.startswith(server.url) for url in loaded)
