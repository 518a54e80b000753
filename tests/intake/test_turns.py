"""Long media take turns, so no request waits for the whole of another's."""

import asyncio
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from jaxmm.chat.messages import parse_prompt
from jaxmm.intake.backlog import Backlog
from jaxmm.intake.event_loop import EventLoopThread
from jaxmm.intake.lane import Lane
from jaxmm.intake.sender import Sender
from jaxmm.intake.workers import Workers
from jaxmm.isolation.channel import never
from jaxmm.isolation.turns import Turns, long_job, pause
from jaxmm.media.fetch import Fetcher
from jaxmm.media.frame_shape import Resizing
from tests import clips
from tests.media.clip_support import numbers_at
from tests.support import encoded, noise, wait_until

PDF = encoded(noise(20, 20), "PDF")
LONG_WORK = {
    "video": (clips.video(clips.numbered_frames(50)), lambda video: numbers_at(video, range(50))),
    "audio": (clips.wav(clips.chirps(9)), lambda sound: sound.decode(clips.RATE)),
    "file": (PDF, lambda pdf: [pdf.page(0).decode() for _ in range(3)]),
    "image": (
        encoded(noise(20, 20), "TIFF", save_all=True, append_images=[noise(20, 20)]),
        lambda tiff: tiff.page(1).decode(),
    ),
}


def asking(kind, source):
    return parse_prompt([{"role": "user", "content": [{"type": kind, kind: source}]}])


@pytest.fixture
def workers(monkeypatch):
    """One works at a time. Its turn ends at each pause, and never by the clock."""
    monkeypatch.setattr("jaxmm.intake.workers._TURNS", 1)
    monkeypatch.setattr("jaxmm.isolation.turns._TURN_SECONDS", 0)
    monkeypatch.setattr("jaxmm.isolation.turns._MOST_YIELDED_SECONDS", 0)
    monkeypatch.setattr("jaxmm.isolation.turns._MOST_OVERDUE", 0)
    monkeypatch.setattr("jaxmm.media.shared_file._LONG_SECONDS", 0)
    monkeypatch.setattr("jaxmm.intake.workers._THREADS", 2)
    workers, loop = Workers(Fetcher([], None), Backlog(None)), EventLoopThread()
    loop.start()
    with ExitStack() as running:

        def submit(conversation, work, decodes):
            run = workers.run(
                conversation, lambda opened, _: work(opened), Sender(object()), decodes=decodes
            )
            return running.enter_context(loop.running(run))

        yield SimpleNamespace(submit=submit)
    loop.close()
    workers.close()


@pytest.mark.parametrize("kind", LONG_WORK)
def test_a_pdf_and_an_image_are_served_while_two_endless_requests_go_on(workers, kind):
    source, decode = LONG_WORK[kind]
    begun, may_end = threading.Semaphore(0), threading.Event()

    def endless(conversation):
        begun.release()
        while not may_end.is_set():
            decode(conversation.media[0].media)

    def draw(conversation):
        return conversation.media[0].media.page(0).decode().size

    others = [workers.submit(asking(kind, source), endless, decodes=True) for _ in range(2)]
    try:
        assert begun.acquire(timeout=60) and begun.acquire(timeout=60)
        assert workers.submit(asking("file", PDF), draw, decodes=True).result(60) == (56, 56)
        assert workers.submit(asking("image", noise(9, 9)), len, decodes=True).result(60)
        assert not any(other.done() for other in others)
    finally:
        may_end.set()
    assert [other.result(60) for other in others] == [None, None]


def test_two_videos_are_decoded_in_alternate_pieces(workers):
    source, _ = LONG_WORK["video"]
    begun, order = set(), []

    def decode(name, video):
        def take(frames):
            begun.add(name)
            while len(begun) < 2:
                pause()
            return [order.append(name) or clips.number_of(frame) for frame in frames]

        return video.decode(np.arange(50), Resizing([(64, 32)], Image.Resampling.BICUBIC), take)

    futures = [
        workers.submit(
            asking("video", source),
            lambda opened, name=name: decode(name, opened.media[0].media),
            decodes=True,
        )
        for name in "ab"
    ]
    assert [future.result(60) for future in futures] == [list(range(50))] * 2
    assert set(order[:20]) == set(order[-40:]) == {"a", "b"}


def test_work_that_cannot_pause_does_not_keep_the_turn():
    turns = Turns(at_once=1, long_jobs=1)

    def work():
        with turns.taking(never):
            return "done"

    with ThreadPoolExecutor(1) as pool, turns.taking(never):
        assert pool.submit(work).result(60) == "done"


def test_a_long_job_waits_only_for_others_as_long_and_can_be_cancelled_meanwhile():
    turns = Turns(at_once=2, long_jobs=1)
    cancelled = threading.Event()

    def work(seconds, is_cancelled=never):
        with turns.taking(is_cancelled), long_job(seconds):
            return "done"

    with ThreadPoolExecutor(2) as pool:
        with turns.taking(never), long_job(600):
            as_long = pool.submit(work, 600, cancelled.is_set)
            assert pool.submit(work, 2).result(60) == "done"
            with pytest.raises(TimeoutError):
                as_long.result(0.5)
            cancelled.set()
            with pytest.raises(CancelledError):
                as_long.result(60)
        assert pool.submit(work, 600).result(60) == "done"


def test_a_long_job_that_waits_goes_before_one_that_comes_later():
    turns = Turns(at_once=2, long_jobs=1)
    order = []

    def work():
        with turns.taking(never), long_job(600):
            order.append("waited")

    with ThreadPoolExecutor(1) as pool, turns.taking(never):
        with long_job(600):
            waiting = pool.submit(work)
            wait_until(lambda: len(turns._waiting) == 1)
        with long_job(600):
            order.append("came later")
        waiting.result(60)
    assert order == ["waited", "came later"]


def test_one_call_takes_only_its_share_of_the_threads():
    lane, order = Lane(4, "test", threads_per_call=1), []

    async def main():
        may_end = threading.Event()
        first = asyncio.create_task(
            lane.run(Sender("a"), lambda: (may_end.wait(60), order.append("a1")))
        )
        second = asyncio.create_task(lane.run(Sender("a"), order.append, "a2"))
        await asyncio.create_task(lane.run(Sender("b"), order.append, "b1"))
        may_end.set()
        await asyncio.gather(first, second)

    asyncio.run(main())
    assert order == ["b1", "a1", "a2"]
