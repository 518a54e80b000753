"""Video and audio through the whole engine, against transformers in float32."""

import json
from dataclasses import replace

import numpy as np
import pytest

from jaxmm import LLM, RequestError, plan
from jaxmm.engine.setup import open_model
from jaxmm.loading.checkpoint import open_weights
from jaxmm.loading.converted import write_converted
from jaxmm.media.clip import Footage
from jaxmm.media.video_settings import VideoSettings
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.glm.model import Glm
from jaxmm.models.qwen.video import OmniVideo
from jaxmm.options.settings import Settings
from tests import clips
from tests.models.test_families import GREEDY, assert_matches
from tests.support import (
    DATA,
    ROOT,
    SHARED,
    logprobs,
    needs_gpu_compiler,
    needs_shared,
    start_tight,
    tight,
    tiny_copy,
)

OMNI = DATA / "tiny-qwen3-omni-audio"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
FILES = clips.reference_files()


def cases_of(path):
    cases = json.loads(path.read_text())
    for case in cases.values():
        for part in case["messages"][0]["content"]:
            kind = part["type"]
            if kind != "text":
                part[kind] = FILES.get(part[kind]) or ROOT / part[kind]
    return cases


def ask(llm, case, params=GREEDY, times=1):
    replies = llm.chat(
        [case["messages"]] * times, params, mm_processor_kwargs=case["mm_processor_kwargs"]
    )
    return replies[0]


def check(llm, case):
    """Chunks of 32 tokens end inside the clip. The second time, it is a prefix hit."""
    options = {"mm_processor_kwargs": case["mm_processor_kwargs"]}
    assert llm.tokenize(case["messages"], **options) == case["prompt_ids"]
    first = ask(llm, case)
    again = ask(llm, case)
    assert_matches([first, again], [case, case])
    if llm.plan.prefix_caching:
        assert again.cached_tokens == (len(case["prompt_ids"]) - 1) // 64 * 64
    return first


def asking(kind, source, **settings):
    return [{"role": "user", "content": [{"type": kind, kind: source, **settings}]}]


@pytest.fixture(scope="module")
def omni():
    with start_tight(OMNI) as llm:
        yield llm


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "devices"),
    [
        ("qwen2.5-vl", 1),
        ("qwen3-vl", 1),
        ("internvl-300m", 1),
        pytest.param("glm4v", 1, marks=pytest.mark.matrix),
        pytest.param("glm4v", 2, marks=pytest.mark.matrix),
        pytest.param("qwen2-vl", 1, marks=pytest.mark.matrix),
        pytest.param("qwen3.5", 1, marks=pytest.mark.matrix),
        pytest.param("qwen3-omni-audio", 2, marks=pytest.mark.matrix),
    ],
)
def test_each_family_matches_transformers(family, devices):
    folder = DATA / f"tiny-{family}"
    with start_tight(folder, tensor_parallel_size=devices) as llm:
        for case in cases_of(folder / "clips.json").values():
            check(llm, case)


def glm_with_processor(folder, prefix):
    tiny_copy(folder, source=DATA / "tiny-glm4v")
    named = {"processor_class": f"{prefix}Processor"}
    (folder / "processor_config.json").write_text(json.dumps(named))
    return folder


@pytest.mark.matrix
def test_glm_4_6_is_known_by_its_processor_and_has_its_own_frames_and_times(tmp_path):
    with start_tight(glm_with_processor(tmp_path, "Glm46V")) as llm:
        check(llm, cases_of(tmp_path / "clips-4.6.json")["video"])


@pytest.mark.parametrize("prefix", ["Glm4v", "Glm46V"])
def test_glm_takes_the_references_frames_at_every_length_and_rate(tmp_path, prefix):
    folder = ModelFolder(glm_with_processor(tmp_path, prefix))
    processor = Glm.processors(folder).video
    expected = json.loads((tmp_path / "frames.json").read_text())
    for (total, fps), taken in zip(expected["videos"], expected[prefix], strict=True):
        indices = processor.layout(Footage(64, 64, total, fps), VideoSettings(), 64, np.inf).indices
        paired = [*indices, indices[-1]] if len(indices) % 2 else indices
        assert [len(paired), sum(paired)] == taken, (total, fps)


@pytest.mark.parametrize(
    ("name", "images", "video", "audio"),
    [
        ("video", 0, 3 * 15, 0),
        ("video_and_image", 88, 3 * 15, 0),
        ("audio_and_image", 88, 0, 9 * 13 + 5),
        ("short_audio", 0, 0, 8),
        ("video_with_sound", 88, 3 * 15, 4 * 13),
    ],
)
def test_omni_matches_transformers_and_counts_each_kind(omni, name, images, video, audio):
    reply = check(omni, cases_of(OMNI / "clips.json")[name])
    assert (reply.image_tokens, reply.video_tokens, reply.audio_tokens) == (images, video, audio)


def test_whole_time_positions_give_other_answers_and_share_no_pages(omni, monkeypatch):
    case = cases_of(OMNI / "clips.json")["video_and_image"]
    ask(omni, case)
    times = OmniVideo._times
    monkeypatch.setattr(OmniVideo, "_times", lambda *arguments: np.floor(times(*arguments)))
    broken = ask(omni, case)
    assert broken.cached_tokens == 0
    assert np.abs(np.subtract(logprobs(broken), case["logprobs"])).max() > 1e-3


def test_a_clip_is_computed_again_after_preemption(omni):
    case = cases_of(OMNI / "clips.json")["video"]
    other = asking("audio", FILES["long.wav"])
    before = omni.stats.preemptions
    long = replace(GREEDY, max_tokens=150)
    options = {"mm_processor_kwargs": case["mm_processor_kwargs"]}
    _, pressed = omni.chat([other, case["messages"]], long, **options)
    assert omni.stats.preemptions > before
    np.testing.assert_allclose(logprobs(pressed), logprobs(ask(omni, case, long)), atol=1e-4)


@needs_shared
def test_every_shared_file_gets_an_answer_with_no_compilation(omni, monkeypatch):
    monkeypatch.setattr("jax._src.compiler.compile_or_get_cached", pytest.fail)
    for kind in ("video", "audio"):
        paths = sorted((SHARED / "media" / kind).iterdir())
        replies = omni.chat([asking(kind, path) for path in paths], replace(GREEDY, max_tokens=2))
        assert len(replies) >= 4
        assert all(getattr(reply, f"{kind}_tokens") and reply.token_ids for reply in replies)


@needs_gpu_compiler
@pytest.mark.matrix
def test_on_interpreted_triton_kernels():
    case = cases_of(OMNI / "clips.json")["video_with_sound"]
    with start_tight(OMNI, kernels="triton", max_num_seqs=1, max_num_batched_tokens=256) as llm:
        assert_matches([ask(llm, case, replace(GREEDY, max_tokens=3))], [case], tokens=3)


@pytest.mark.matrix
def test_smolvlm2_with_its_real_weights(smolvlm):
    case = cases_of(DATA / "smolvlm2.json")["video"]
    with LLM(SMOLVLM2, dtype="float32", max_image_tokens=64, max_num_seqs=1) as llm:
        assert llm.tokenize(case["messages"]) == case["prompt_ids"]
        assert ask(llm, case).token_ids == case["token_ids"]


@pytest.mark.slow
def test_switching_a_kind_off_frees_its_weights_and_programs(omni):
    off = {"video": 0, "audio": 0}
    without = plan(OMNI, **tight(OMNI), limit_mm_per_prompt=off)
    assert (without.max_video_tokens, without.takes_audio) == (0, False)
    assert (omni.plan.max_video_tokens, omni.plan.takes_audio) == (320, True)
    assert not any(each.name.startswith(("video", "audio")) for each in without.programs)
    tensors = open_model(OMNI, Settings()).tensors
    tower = sum(np.prod(shape) for name, shape in tensors.items() if "audio_tower" in name)
    second_frames_kernel = 32 * 3 * 8 * 8
    assert omni.plan.weights_bytes - without.weights_bytes == 4 * (tower + second_frames_kernel)


def convert(out, **limits):
    blueprint = open_model(OMNI, Settings(limit_mm_per_prompt=limits))
    write_converted(blueprint, open_weights(blueprint), out)
    return out


@pytest.mark.parametrize("limits", [{}, {"audio": 0}])
def test_a_converted_checkpoint_has_every_encoder(tmp_path, limits):
    settings = Settings(limit_mm_per_prompt=limits)
    folders = convert(tmp_path / "out"), OMNI
    for new, old in zip(*(open_weights(open_model(f, settings)) for f in folders), strict=True):
        np.testing.assert_array_equal(new, old)


@pytest.mark.slow
def test_a_version_1_checkpoint_serves_images_and_asks_to_be_converted_for_the_rest(omni, tmp_path):
    """tests/loading checks that these are the very parameters that version 1 had."""
    folder = convert(tmp_path / "out", video=0, audio=0)
    parts = json.loads((folder / "jaxmm.json").read_text())["parts"]
    (folder / "jaxmm.json").write_text(json.dumps({"format_version": 1, "parts": parts}))
    image = asking("image", ROOT / "docs/house.png")
    with start_tight(folder) as llm:
        assert llm.chat(image, GREEDY).token_ids == omni.chat(image, GREEDY).token_ids
        assert sum("jaxmm convert" in note for note in llm.plan.notes) == 2
        for kind, name in (("video", "clip.mov"), ("audio", "short.wav")):
            with pytest.raises(RequestError, match="Run jaxmm convert on the original model"):
                llm.chat(asking(kind, FILES[name]))
