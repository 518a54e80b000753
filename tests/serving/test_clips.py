"""Video and audio over HTTP, and on the chat page."""

import base64

import httpx
import openai
import pytest

from tests import clips
from tests.support import DATA, flags_of, serving, tight, wait_until

pytestmark = pytest.mark.slow

OMNI = DATA / "tiny-qwen3-omni-audio"
VIDEO = clips.video(clips.moving_frames(24))
SOUND = base64.b64encode(clips.wav(clips.chirps(1))).decode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    (folder / "a.mp4").write_bytes(VIDEO)
    (folder / "a.wav").write_bytes(base64.b64decode(SOUND))
    return folder


@pytest.fixture(scope="module")
def omni(folder, replicas):
    flags = [*flags_of(tight(OMNI)), f"--allowed-local-media-path={folder}", f"-dp={replicas}"]
    with serving(folder / "log", OMNI, *flags) as server:
        yield server


def messages(*parts):
    return [{"role": "user", "content": list(parts)}]


def video_url(url):
    return {"type": "video_url", "video_url": {"url": url}}


def test_the_official_client_sends_both_and_usage_counts_them(omni, folder):
    sound = {"type": "input_audio", "input_audio": {"data": SOUND, "format": "wav"}}
    asked = messages(video_url((folder / "a.mp4").as_uri()), sound)
    extra = {"media_io_kwargs": {"video": {"num_frames": 2}}}
    with openai.OpenAI(base_url=f"{omni.url}/v1", api_key="-") as api:
        usage = api.chat.completions.create(
            model="", messages=asked, max_tokens=2, extra_body=extra
        ).usage
    details = usage.prompt_tokens_details
    # One pair, scaled up to Qwen's least of 128 tokens, which is 15x9 at this shape.
    assert (details.image_tokens, details.video_tokens, details.audio_tokens) == (0, 135, 13)
    counted = httpx.post(f"{omni.url}/tokenize", json={"messages": asked, **extra})
    assert counted.json()["count"] == usage.prompt_tokens


def test_paths_and_damaged_files_get_a_400_with_the_cause(omni, folder):
    cut = base64.b64encode(VIDEO[:500]).decode()
    for part, cause in [
        (video_url(str(folder / "a.mp4")), "a video must be an http"),
        ({"type": "video", "video": [str(folder / "a.png")]}, "a video must be an http"),
        ({"type": "audio", "audio": str(folder / "a.wav")}, "audio must be an http"),
        (video_url(f"data:video/mp4;base64,{cut}"), "the video is damaged or cut short"),
        (video_url("data:video/mp4;base64,"), "the video is empty"),
    ]:
        answer = httpx.post(f"{omni.url}/v1/chat/completions", json={"messages": messages(part)})
        assert answer.status_code == 400 and cause in answer.text


def test_the_page_plays_and_sends_them(omni, folder, browser):
    def find(selector):
        return browser.find_elements("css selector", selector)

    browser.get(omni.url)
    wait_until(lambda: "audio/*" in find("#files")[0].get_attribute("accept"))
    find("#files")[0].send_keys(f"{folder / 'a.mp4'}\n{folder / 'a.wav'}")
    wait_until(lambda: len(find("#attached button")) == 2)
    find("#send")[0].click()
    wait_until(lambda: "of video, 13 of audio" in find("#turns")[0].text)
    assert find(".turn audio")[0].get_property("duration") == 1
    assert find(".turn video")[0].get_property("videoWidth") == 80
