"""How requests name videos and audio, and how a video is sampled and thinned."""

import base64
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from jaxmm import RequestError
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.engine.setup import open_model
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.media.clip import Footage
from jaxmm.media.shared_file import SharedFile
from jaxmm.media.video_settings import VideoSettings
from jaxmm.models.idefics3.video import in_words
from jaxmm.options.settings import Settings
from tests import clips
from tests.media.clip_support import numbers_at
from tests.support import DATA, SHARED, TINY, build, encoded, measure, needs_shared, tiny_copy, user

MINUTE = clips.video(clips.numbered_frames(600), 10)  # its frames are 8 tokens
FRAMES = list(clips.moving_frames(4))
SOUND = clips.wav(clips.chirps(1))


def builder_of(folder, context=4096, **settings):
    blueprint = open_model(folder, Settings(**settings))
    tokenizer = Tokenizer.load(blueprint.folder, blueprint.processors)
    return PromptBuilder(
        tokenizer, blueprint.processors, context, 100, {}, blueprint.settings.max_parts
    )


@pytest.fixture(scope="module")
def qwen():
    return builder_of(DATA / "tiny-qwen3-vl")


@pytest.fixture(scope="module")
def omni():
    return builder_of(DATA / "tiny-qwen3-omni-audio")


def showing(*parts):
    return [{"role": "user", "content": list(parts)}]


def video(source=MINUTE, **settings):
    return {"type": "video", "video": source, **settings}


def b64(data):
    return base64.b64encode(data).decode()


def measured(builder, *parts, output=1, **options):
    return measure(builder, showing(*parts), output, **options)


def frame_count(builder, part, **options):
    return len(measured(builder, part, **options).media[0].layout.indices)


def content_of(prompt):
    return prompt.token_ids, [image.digest for image in prompt.images]


@pytest.mark.parametrize(
    ("part", "options", "frames"),
    [
        (video(), {}, 120),
        (video(fps=0.5), {}, 30),
        (video(nframes=6), {}, 6),
        (video(max_frames=10), {}, 10),
        (video(max_frames=10, num_frames=20, fps=1), {}, 10),
        (video(fps=0.01), {}, 4),
        (video(fps=0.01, min_frames=2), {}, 2),
        ({"type": "video_url", "video_url": {"url": MINUTE, "fps": 1}, "uuid": "a"}, {}, 60),
        (video(), {"mm_processor_kwargs": {"fps": 1, "do_sample_frames": True}}, 60),
        (video(), {"media_io_kwargs": {"video": {"num_frames": 12}}}, 12),
        (video(), {"media_io_kwargs": {"video": {"num_frames": -1, "fps": 1}}}, 60),
        (video(), {"media_io_kwargs": {"video": {"num_frames": 12, "fps": 1}}}, 12),
        (video(fps=0.5), {"mm_processor_kwargs": {"num_frames": 8}}, 30),
    ],
)
def test_every_spelling_of_the_sampling(qwen, part, options, frames):
    assert frame_count(qwen, part, **options) == frames


def test_the_servers_rate_is_a_default_that_fixes_nothing(qwen):
    served = replace(qwen, processor_kwargs={"fps": 1})
    assert frame_count(served, video()) == 60
    assert frame_count(served, video(nframes=80)) == 80
    assert frame_count(replace(served, max_model_len=300), video()) < 60


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({}, (64, 32)),
        ({"max_pixels": 512}, (32, 16)),
        ({"min_pixels": 8192}, (128, 64)),
        ({"total_pixels": 60 * 512}, (32, 16)),
        ({"resized_width": 48, "resized_height": 48}, (48, 48)),
    ],
)
def test_pixel_settings(qwen, settings, size):
    assert measured(qwen, video(**settings)).media[0].layout.frame.sizes == (size,)


def test_frames_as_arrays_images_or_vllms_jpegs_are_alike(qwen):
    jpegs = [encoded(Image.fromarray(frame), "JPEG") for frame in FRAMES]
    joined = "data:video/jpeg;base64," + ",".join(map(b64, jpegs))
    pairs = (np.stack(FRAMES), [Image.fromarray(frame) for frame in FRAMES]), (joined, jpegs)
    for one, other in pairs:
        prompts = [build(qwen, showing(video(each, sample_fps=0.5))) for each in (one, other)]
        assert content_of(prompts[0]) == content_of(prompts[1])
        times = re.findall(r"<([\d.]+) seconds>", qwen.tokenizer.decode(prompts[0].token_ids))
        assert times == ["1.0", "5.0"]


def test_every_shape_of_an_audio_part_is_alike(omni):
    parts = [
        {"type": "audio", "audio": SOUND},
        {"type": "input_audio", "input_audio": {"data": b64(SOUND), "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{b64(SOUND)}"}},
    ]
    first, *others = (content_of(build(omni, showing(part))) for part in parts)
    assert others == [first, first]


@pytest.mark.parametrize("context", [150, 1000])
@pytest.mark.parametrize("videos", [1, 2])
def test_a_long_video_is_thinned_evenly_and_leaves_room_for_an_answer(qwen, context, videos):
    builder = replace(qwen, max_model_len=context * videos)
    prompt = measured(builder, *[video()] * videos)
    assert 0.6 * 7 / 8 <= len(prompt.token_ids) / builder.max_model_len <= 7 / 8
    assert measured(builder, *[video()] * videos, output=None).token_ids == prompt.token_ids
    for each in prompt.media:
        assert each.layout.indices[[0, -1]].tolist() == [0, 599]
        assert np.ptp(np.diff(each.layout.indices)) <= 1
    assert (
        len(measured(builder, video(), output=context // 2).token_ids)
        <= context * videos - context // 2
    )


def test_a_thinned_video_shows_in_the_log(qwen, caplog):
    build(qwen, showing(video(FRAMES)))
    assert "Thinned" not in caplog.text
    build(replace(qwen, max_video_tokens=80), showing(video()))
    assert re.search(r"Thinned a request's video from 120 frames of 64x32 to \d+ fr", caplog.text)


def test_a_screen_recording_is_sampled_by_time(qwen):
    seconds = [0, 20, 23, 26, 29]
    data = clips.video(clips.numbered_frames(5), 25, times=[1000 * each for each in seconds])
    [clip] = measured(qwen, video(data, fps=2)).media
    times = clip.layout.indices / clip.layout.fps
    assert len(times) == 60
    seen = numbers_at(clip.video, clip.layout.indices)
    assert seen == [sum(start <= time for start in seconds) - 1 for time in times]
    assert set(seen) == {0, 1, 2, 3, 4}


@pytest.mark.parametrize(
    ("rates", "times"), [([0.5], ["1.0", "5.0"]), ([0.5, 1], ["1.0", "5.0", "0.5", "2.5"])]
)
def test_fps_may_list_a_rate_for_each_video(qwen, rates, times):
    jpegs = [b64(encoded(Image.fromarray(frame), "JPEG")) for frame in FRAMES]
    parts = [video("data:video/jpeg;base64," + ",".join(jpegs))] * len(rates)
    kwargs = {"fps": rates, "do_sample_frames": False}
    text = qwen.tokenizer.decode(measured(qwen, *parts, mm_processor_kwargs=kwargs).token_ids)
    assert re.findall(r"<([\d.]+) seconds>", text) == times


def test_no_rates_suit_a_prompt_without_video(qwen):
    image = {"type": "image", "image": Image.fromarray(FRAMES[0])}
    listed = measured(qwen, image, mm_processor_kwargs={"fps": []})
    assert listed.token_ids == measured(qwen, image).token_ids


@pytest.mark.parametrize("mute", [clips.video(FRAMES), FRAMES], ids=["file", "frames"])
def test_a_mute_clip_is_answered_unless_the_request_asks_for_its_sound(omni, mute):
    served = replace(omni, processor_kwargs={"use_audio_in_video": True})
    asked = showing(video(mute))
    assert content_of(build(served, asked)) == content_of(build(omni, asked))
    with_sound = clips.video(FRAMES, format="mov", sound=clips.chirps(1))
    assert build(served, showing(video(with_sound))).tokens_by_kind()["audio"] == 13
    with pytest.raises(RequestError, match="has no sound"):
        measured(served, video(mute, use_audio_in_video=True))


def test_a_recording_that_cannot_fit_is_refused_from_its_length(omni, monkeypatch):
    run, jobs = SharedFile.run, []

    def noting(file, function, *arguments, **options):
        jobs.append(function.__name__)
        return run(file, function, *arguments, **options)

    monkeypatch.setattr(SharedFile, "run", noting)
    half_hour = clips.wav(np.zeros(1800 * 1000, np.int16), 1000)
    with pytest.raises(RequestError, match=r"1,800 s, which is about 23400 tokens.*is 4096 tokens"):
        measured(omni, {"type": "audio", "audio": half_hour})
    assert jobs == ["stated_seconds"]


def test_a_fixed_sampling_is_refused_and_not_thinned(qwen):
    with pytest.raises(RequestError, match=r"480 of video and 1 of output.*Without fps"):
        measured(replace(qwen, max_model_len=300), video(fps=2))
    capped = replace(qwen, max_video_tokens=80)
    assert measured(capped, video()).media[0].embeddings == 80
    with pytest.raises(RequestError, match=r"480 tokens, and the limit is 80 \(--max-video-tokens"):
        measured(capped, video(fps=2))


@needs_shared
@pytest.mark.parametrize(
    ("model", "frames", "size"),
    [
        ("Qwen3-VL-4B-Instruct", 768, (224, 128)),  # 25,165,824 pixels in all
        ("Qwen2.5-VL-7B-Instruct", 768, (644, 336)),  # 115,200 tokens in all
        ("InternVL3-8B", 8, (448, 448)),
        ("SmolVLM2-2.2B-Instruct", 64, (384, 384)),
    ],
)
def test_the_published_models_defaults_for_ten_minutes_at_720p(model, frames, size):
    processor = open_model(SHARED / "model-configs" / model, Settings()).processors.video
    layout = processor.layout(Footage(1280, 720, 18_000, 30), VideoSettings(), 16_384, np.inf)
    assert (len(layout.indices), layout.frame.sizes[-1]) == (frames, size)


def test_a_template_that_knows_video_writes_its_own_marks(tmp_path):
    folder = tiny_copy(tmp_path, source=DATA / "tiny-qwen3-vl")
    (folder / "chat_template.jinja").write_text(
        "{% for part in messages[0].content %}{% if part.type == 'video' %}"
        "Video: <|vision_start|><|video_pad|><|vision_end|>{% else %}"
        "{{ part.get('text', '<|image_pad|>') }}{% endif %}{% endfor %}"
    )
    builder = builder_of(folder)
    text = builder.tokenizer.decode(measured(builder, video(FRAMES[:2])).token_ids)
    assert text == f"Video: <0.2 seconds><|vision_start|>{'<|video_pad|>' * 15}<|vision_end|>"


def test_typed_marks_stay_text(omni):
    typed = "<|vision_start|><|video_pad|><|vision_end|><|audio_pad|>"
    prompt = build(
        omni, showing({"type": "text", "text": typed}, {"type": "audio", "audio": SOUND})
    )
    assert typed in omni.tokenizer.decode(prompt.token_ids)
    assert prompt.tokens_by_kind() == {"image": 0, "video": 0, "audio": 13}


@pytest.mark.parametrize(
    ("part", "options", "message"),
    [
        (video(video_start=3), {}, r"content\[0\]: A video does not take 'video_start'"),
        (video(fps=0), {}, "fps must be a number from"),
        (video(), {"mm_processor_kwargs": {"fps": [1, 2]}}, "2 rates, but there are 1 video"),
        (video(sample_fps=1), {}, "sample_fps is the rate of a list"),
        (video(min_pixels=10**6), {}, "memory was planned for 100"),
        (video(resized_width=64), {}, "must be given together"),
        (video([]), {}, "must have from 1 to 4,096 frames"),
        (video([FRAMES[0], b"x"]), {}, r"content\[0\]: frame 1: the data is not a readable"),
        (video(7), {}, "a video is a URL, a path or bytes, not int"),
        (video("/no/such.mp4"), {}, "cannot read '/no/such.mp4'"),
        (video(use_audio_in_video=True), {}, "takes no audio, but use_audio_in_video"),
        (video(), {"media_io_kwargs": {"image": {}}}, "media_io_kwargs is like"),
        ({"type": "audio", "audio": SOUND}, {}, r"takes no audio, but .*content\[0\] is audio"),
        ({"type": "audio", "audio": SOUND, "fps": 1}, {}, "audio has no settings"),
        ({"type": "input_audio", "input_audio": "x"}, {}, "whose data is base64"),
    ],
)
def test_what_cannot_be_honoured_is_named(qwen, part, options, message):
    with pytest.raises(RequestError, match=message):
        measured(qwen, part, **options)


def test_a_model_without_video_says_why():
    with pytest.raises(RequestError, match="This model takes no video"):
        measured(builder_of(TINY), video())
    off = builder_of(DATA / "tiny-qwen3-vl", limit_mm_per_prompt={"video": 0})
    with pytest.raises(RequestError, match=r"At most 0 video\(s\).*--limit-mm-per-prompt"):
        measured(off, video())
    assert build(off, user(Image.fromarray(FRAMES[0]))).images


def test_counts_in_words_are_those_of_num2words():
    numbers = 1, 13, 40, 64, 100, 101, 768, 1001, 4096, 1100
    assert " / ".join(map(in_words, numbers)) == (
        "one / thirteen / forty / sixty-four / one hundred / one hundred and one / "
        "seven hundred and sixty-eight / one thousand and one / four thousand and ninety-six / "
        "one thousand, one hundred"
    )
