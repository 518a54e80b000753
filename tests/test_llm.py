import asyncio
import gc
import json
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmm import (
    LLM,
    AsyncLLM,
    EngineError,
    OverloadedError,
    PlanError,
    RequestError,
    SamplingParams,
    SettingsError,
)
from jaxmm.chat.template import ChatTemplate
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.media.picture import Picture
from jaxmm.media.processor import ImageProcessor
from jaxmm.outputs.grammar import Grammars
from jaxmm.outputs.job import Job
from jaxmm.runtime.runner import Runner
from tests.support import (
    GIVEN_POOL,
    HOUSE,
    SHARED,
    SMALL,
    TINY,
    assert_same,
    encoded,
    is_idle,
    logprobs,
    needs_shared,
    noise,
    tiny_copy,
    user,
    wait_until,
)

SHORT = SamplingParams(max_tokens=6, temperature=0, logprobs=0, ignore_eos=True)
ENDLESS = SamplingParams(temperature=0, ignore_eos=True)


def test_live_arrays_equal_the_plan_and_closing_frees_them_for_a_second_llm():
    gc.collect()
    before = jax.live_arrays()

    def live_bytes():
        return sum(a.nbytes for a in jax.live_arrays() if not any(a is b for b in before))

    replies = []
    for _ in range(2):
        with LLM(TINY, **SMALL) as llm:
            assert live_bytes() == llm.plan.resident_bytes
            replies.append(llm.chat(user(HOUSE, "Hello"), SHORT))
            wait_until(lambda: live_bytes() == llm.plan.resident_bytes)
        assert live_bytes() == 0
    assert replies[0] == replies[1]
    with pytest.raises(EngineError, match="closed"):
        llm.chat(user("Hello"))


def test_fifty_random_image_sizes_cause_no_compilation(tiny_llm, caplog):
    sizes = np.random.default_rng(0).integers(1, 900, (50, 2))
    before = tiny_llm.stats
    params = SamplingParams(max_tokens=3, top_p=0.9, top_k=5, logprobs=20, seed=0)
    jax.config.update(
        "jax_log_compiles", True
    )  # the context manager would miss the engine's thread
    try:
        replies = tiny_llm.chat([user(noise(*size), "What?") for size in sizes], params)
    finally:
        jax.config.update("jax_log_compiles", False)
    assert len({reply.prompt_tokens for reply in replies}) > 4
    assert tiny_llm.stats.encoded_images == before.encoded_images + 50
    assert tiny_llm.stats.compilations_after_ready == before.compilations_after_ready
    assert not caplog.records  # nor any tracing


def test_the_compilation_counter_does_count(tiny_llm):
    before = tiny_llm.stats.compilations_after_ready
    jax.jit(lambda x: x * 1.2345)(np.ones(3))
    assert tiny_llm.stats.compilations_after_ready == before + 1


def test_streamed_pieces_add_up_to_the_reply(tiny_llm):
    whole = tiny_llm.chat(user(HOUSE, "Stream"), SHORT)
    pieces = list(tiny_llm.stream(user(HOUSE, "Stream"), SHORT))
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [piece.token_ids[0] for piece in pieces] == whole.token_ids
    assert [piece.finish_reason for piece in pieces] == [None] * 5 + ["length"]


def test_caches_tell_apart_images_of_one_size_under_the_same_text(tiny_llm):
    asks = [user("a" * 70, noise(90, 90, seed), "b" * 70) for seed in (1, 2, 1, 2)]
    with LLM(TINY, **SMALL, enable_prefix_caching=False) as uncached:
        expected = [uncached.chat(messages, SHORT) for messages in asks[:2]] * 2
    encoded_before = tiny_llm.stats.encoded_images
    replies = tiny_llm.chat(asks, SHORT)
    for reply, alone in zip(replies, expected, strict=True):
        assert_same(reply, alone)
    assert logprobs(replies[0]) != logprobs(replies[1])
    assert replies[1].cached_tokens == 64 < replies[3].cached_tokens
    assert tiny_llm.stats.encoded_images == encoded_before + 2


def test_one_image_at_two_sizes_is_encoded_twice(tiny_llm):
    image, before = noise(200, 200, 3), tiny_llm.stats.encoded_images
    small = tiny_llm.chat(user(image, image), SHORT, max_image_tokens=16)
    large = tiny_llm.chat(user(image, image), SHORT, max_image_tokens=80)
    assert small.prompt_tokens < large.prompt_tokens
    assert tiny_llm.stats.encoded_images == before + 2


def test_a_seed_fixes_the_reply_whatever_runs_beside_it(tiny_llm):
    def seeded(seed):
        return SamplingParams(
            max_tokens=20, temperature=1.5, top_p=0.95, seed=seed, ignore_eos=True
        )

    alone = tiny_llm.chat(user("Go"), seeded(2**40 + 1))
    batch = tiny_llm.chat(
        [user("Other"), user("Go"), user("Go")], [SHORT, seeded(2**40 + 1), seeded(1)]
    )
    assert alone.token_ids == batch[1].token_ids != batch[2].token_ids


def test_generation_ends_at_the_context_limit_and_at_the_end_token(tiny_llm):
    reply = tiny_llm.chat(user("x" * 2020), ENDLESS)
    assert reply.prompt_tokens + len(reply.token_ids) == 2048
    assert reply.finish_reason == "length"
    reply = tiny_llm.chat(user("x"), SamplingParams(temperature=100, seed=0))
    end = json.loads((TINY / "generation_config.json").read_text())["eos_token_id"]
    assert (reply.finish_reason, reply.token_ids.index(end)) == ("stop", len(reply.token_ids) - 1)


def test_dropping_a_stream_aborts_it(tiny_llm):
    before = tiny_llm.stats.generated_tokens
    stream = tiny_llm.stream(user(HOUSE), ENDLESS)
    next(stream)
    del stream
    wait_until(lambda: is_idle(tiny_llm))
    assert tiny_llm.stats.generated_tokens - before < 1000


def test_threads_share_one_llm(tiny_llm):
    asks = [user(f"Thread {i}") for i in range(8)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda messages: tiny_llm.chat(messages, SHORT), asks))
    for messages, reply in zip(asks, replies, strict=True):
        assert_same(reply, tiny_llm.chat(messages, SHORT))


def test_a_bad_conversation_in_a_batch_is_named_and_starts_nothing(tiny_llm):
    with pytest.raises(RequestError, match=r"not a readable.*conversation 1"):
        tiny_llm.chat([user("Fine"), user(b"%PDF-1.4")], ENDLESS)
    assert is_idle(tiny_llm)


def test_a_long_list_holds_few_images_at_once_and_keeps_its_order(tiny_llm, monkeypatch):
    images = [{"url": noise(9, 9, i), "detail": "low"} for i in range(100)]
    asks = [user(f"Say {i}", *[images[i]] * (i % 5 > 0)) for i in range(100)]
    params = [replace(SHORT, max_tokens=2, n=1 + i % 2) for i in range(100)]
    real, live, counts = PromptBuilder.decode, weakref.WeakValueDictionary(), []

    def decode(builder, measured):
        prompt = real(builder, measured)
        live.update({id(image): image for image in prompt.images})
        counts.append(len(live))
        return prompt

    monkeypatch.setattr(PromptBuilder, "decode", decode)
    replies = tiny_llm.chat(asks, params)
    assert max(counts) <= 30
    for i in range(0, 100, 9):
        assert len(replies[i].choices) == params[i].n
        assert_same(replies[i].choices[-1], tiny_llm.chat(asks[i], params[i]))

    before = tiny_llm.stats.generated_tokens
    with pytest.raises(RequestError, match=r"not a readable.*conversation 100"):
        tiny_llm.chat([*asks, user(b"%PDF-1.4")], SHORT)
    assert tiny_llm.stats.generated_tokens == before
    with pytest.raises(RequestError, match=r"cut short.*conversation 30"):
        tiny_llm.chat([*asks[:30], user(encoded(noise(99, 99), "JPEG")[:-128]), *asks], SHORT)
    wait_until(lambda: is_idle(tiny_llm))


def test_vast_images_hold_up_no_other_request(tiny_llm, monkeypatch):
    monkeypatch.setattr("jaxmm.intake.workers._HEAVY_PIXELS", 1000)
    real, gate = Picture.decode, threading.Event()

    def decode(picture, least):
        assert picture.size == (9, 9) or gate.wait(60)
        return real(picture, least)

    monkeypatch.setattr(Picture, "decode", decode)
    with ThreadPoolExecutor(10) as pool:
        vast = [pool.submit(tiny_llm.chat, user(noise(99, 99)), SHORT) for _ in range(10)]
        wait_until(lambda: tiny_llm.stats.queued_bytes)
        assert tiny_llm.chat(user(noise(9, 9)), SHORT).image_tokens
        assert not any(future.done() for future in vast)
        gate.set()
    assert all(future.result().image_tokens for future in vast)


def abandon(llm, has_begun, may_go_on):
    """Leaves a call of three images, while a worker thread is held at the first."""
    call = llm._new_call(user(*[noise(9, 9)] * 3), SHORT, {})
    with pytest.raises(KeyboardInterrupt), call.running(lambda _: None):
        assert has_begun.wait(60)
        raise KeyboardInterrupt
    assert llm.chat(user("a"), SHORT).token_ids  # which comes after the abort
    may_go_on.set()
    assert llm.chat(user("a"), SHORT).token_ids
    wait_until(lambda: is_idle(llm))


def test_an_abandoned_request_stops_being_decoded(tiny_llm, monkeypatch):
    real, outcomes, has_begun, may_go_on = Picture.decode, [], threading.Event(), threading.Event()

    def decode(picture, least):
        has_begun.set()
        may_go_on.wait(60)
        outcomes.append("tried")
        return real(picture, least)

    monkeypatch.setattr(Picture, "decode", decode)
    abandon(tiny_llm, has_begun, may_go_on)
    assert outcomes == ["tried"]


def test_an_abandoned_request_stops_having_its_headers_read(tiny_llm, monkeypatch):
    real, opened, has_begun, may_go_on = Picture.__init__, [], threading.Event(), threading.Event()

    def open_picture(picture, source, decoders):
        has_begun.set()
        may_go_on.wait(60)
        opened.append(picture)
        real(picture, source, decoders)

    monkeypatch.setattr(Picture, "__init__", open_picture)
    abandon(tiny_llm, has_begun, may_go_on)
    assert len(opened) == 1


def test_a_long_lists_prompts_start_in_their_order(tiny_llm):
    """Past the look-ahead, a large image takes longer to prepare than what follows it."""
    kinds = [user(noise(900, 900)), user(noise(9, 9)), user("a"), user(noise(9, 9))]
    pieces = tiny_llm.stream(kinds * 12, replace(SHORT, max_tokens=1))
    assert [piece.index for piece in pieces] == list(range(48))


def test_a_call_that_is_alone_is_never_refused_for_the_queues_size(tmp_path):
    (picture := tmp_path / "a.png").write_bytes(HOUSE.read_bytes())
    with LLM(TINY, **SMALL, max_queued_bytes=100, allowed_local_media_path=str(tmp_path)) as llm:
        assert len(llm.chat([user(picture.as_uri())] * 3, SHORT)) == 3
        other = llm.stream(user("a"), ENDLESS)
        with pytest.raises(OverloadedError, match="max_queued_bytes"):
            llm.chat(user("b"), SHORT)
        del other
        assert llm.chat(user("b"), SHORT).token_ids


@needs_shared
@pytest.mark.slow
def test_every_shared_image_gets_an_answer(tiny_llm):
    paths = [path for path in SHARED.glob("images/*/*") if path.suffix != ".txt"]
    replies = tiny_llm.chat([user(path) for path in paths], SHORT)
    assert len(paths) >= 34 and all(r.image_tokens and len(r.token_ids) == 6 for r in replies)


class Panic(BaseException):
    """As the Rust libraries raise."""


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (ImageProcessor, "cut"),
        (ChatTemplate, "render"),
        (Grammars, "matcher"),
        (Job, "banned"),
        (Job, "accept"),
    ],
)
def test_a_fault_in_one_requests_host_work_fails_it_alone(tiny_llm, monkeypatch, owner, method):
    params, real = replace(SHORT, max_tokens=100), getattr(owner, method)
    alone, beside = tiny_llm.chat(user("Text"), params), tiny_llm.stream(user("Text"), params)
    first = next(beside)

    def fail(self, *args):
        if isinstance(self, Job) and not self.matcher:
            return real(self, *args)
        raise Panic("it broke")

    monkeypatch.setattr(owner, method, fail)
    with pytest.raises(EngineError, match="it broke"):
        tiny_llm.chat(user(HOUSE), replace(SHORT, structured_outputs={"regex": "a+"}))
    assert [piece.token_ids[0] for piece in (first, *beside)] == alone.token_ids
    wait_until(lambda: is_idle(tiny_llm))


def test_async_calls_match_and_cancelling_aborts(tiny_llm):
    async def main():
        async with AsyncLLM(TINY, **SMALL) as llm:
            one, [two] = await asyncio.gather(
                llm.chat(user(HOUSE), SHORT), llm.chat([user("b")], SHORT)
            )
            assert_same(one, tiny_llm.chat(user(HOUSE), SHORT))
            assert [p.token_ids[0] async for p in llm.stream(user("b"), SHORT)] == two.token_ids

            endless = asyncio.create_task(llm.chat([user("c")] * 6, ENDLESS))
            await asyncio.to_thread(wait_until, lambda: llm.stats.running)
            endless.cancel()
            await asyncio.to_thread(wait_until, lambda: is_idle(llm))
            assert llm.stats.generated_tokens < 2000

            endless = asyncio.create_task(llm.chat([user("d")] * 6, ENDLESS))
            await asyncio.to_thread(wait_until, lambda: llm.stats.running)
            await llm.close()
            with pytest.raises(EngineError, match="closed"):
                await endless

    asyncio.run(main())


def test_faults_fail_requests_and_never_hang(tmp_path, monkeypatch):
    folder = tiny_copy(tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.vision_model.post_layernorm.bias"][0] = np.nan
    save_file(tensors, folder / "model.safetensors")
    with LLM(folder, **SMALL) as llm:
        # Logits that are not finite fail their own request alone, though its pages are reused.
        params = SamplingParams(max_tokens=200, temperature=0, ignore_eos=True)
        alone = llm.chat(user("Text"), params)
        beside = llm.stream(user("Text"), params)
        first = next(beside)
        with pytest.raises(EngineError, match="not finite"):
            llm.chat(user({"url": HOUSE, "detail": "low"}), SHORT)
        assert [piece.token_ids[0] for piece in (first, *beside)] == alone.token_ids

        def lose_the_device(*_):
            raise RuntimeError("device lost")

        monkeypatch.setattr(Runner, "compute", lose_the_device)
        for _ in range(2):
            with pytest.raises(EngineError, match="device lost"):
                llm.chat(user("Text"))
        assert "device lost" in llm.stats.error


@pytest.mark.slow
def test_dummy_weights_need_only_a_config(tmp_path):
    shutil.copy(TINY / "config.json", tmp_path)
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 32, **GIVEN_POOL}
    with LLM(tmp_path, load_format="dummy", **limits) as llm:
        assert len(llm.chat(user(HOUSE, "Hello"), SHORT).token_ids) == 6
        assert any("preprocessor_config.json" in note for note in llm.plan.notes)


@pytest.mark.parametrize(
    ("memory", "shown"),
    [
        ("64KiB", "64.0 KiB"),
        # The weights fit in this, so each lower precision is probed for a suggestion.
        pytest.param("2MiB", "2.0 MiB", marks=pytest.mark.matrix),
    ],
)
def test_a_model_that_does_not_fit_is_refused_with_the_figures(memory, shown):
    with pytest.raises(PlanError, match=f"does not fit.*more than the budget of {shown}.*memory="):
        LLM(TINY, **SMALL, memory=memory)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_tokens": 3}, "max_tokens is not a setting"),
        ({"dtype": "int8"}, "dtype is one of"),
        ({"memory": "lots"}, "memory must be a size"),
        ({"memory": "900TiB"}, "more than the"),
        ({"max_num_seqs": 0}, "max_num_seqs must be"),
        ({"max_num_seqs": 9, "max_num_batched_tokens": 8}, "is above max_num_batched_tokens"),
        ({"max_model_len": 4096}, "own limit of 2048"),
        ({"limit_mm_per_prompt": {"image": -1}}, "image must be a whole number"),
        ({"limit_mm_per_prompt": "images=2"}, "is like image=10"),
        ({"max_image_tokens": 3}, "at least 16"),
        ({"mm_processor_kwargs": {"fps": 2}}, "does not take 'fps'"),
        ({"kernels": "pallas", "dtype": "float32"}, "kernels='pallas' has no"),
    ],
)
def test_wrong_settings_are_named(settings, message):
    with pytest.raises(SettingsError, match=message):
        LLM(TINY, **settings)


@pytest.mark.parametrize(
    "params",
    [
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"temperature": float("nan")},
        {"top_p": 1.1},
        {"top_k": -2},
        {"seed": 2**64},
        {"logprobs": 21},
        {"stop": [""]},
        {"stop": ["a"] * 65},
        {"n": 129},
        {"min_p": 2},
        {"min_tokens": 5, "max_tokens": 4},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"logit_bias": {"a": 1}},
        {"logit_bias": {1: 101}},
        {"stop_token_ids": [None]},
    ],
)
def test_wrong_sampling_params_are_named(params):
    with pytest.raises(RequestError, match=rf"\b{next(iter(params))}\b"):
        SamplingParams(**params)
