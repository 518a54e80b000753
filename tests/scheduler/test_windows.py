"""Property tests of sliding windows and spans, on the model device of test_scheduler.py.

Its bands lie in the same memory as the full layers' pages. As in a real layer, a call writes all
its tokens before any of them reads its window.
"""

import random
from dataclasses import replace

import numpy as np
import pytest

from jaxmm.common.units import PAGE
from jaxmm.ops.paging import Paging
from jaxmm.scheduler.limits import SchedulerLimits
from jaxmm.scheduler.scheduler import Scheduler
from tests.scheduler.test_scheduler import (
    Device,
    drive,
    expected_tokens,
    make_request,
    random_case,
)


class WindowDevice(Device):
    def __init__(self, limits):
        super().__init__(limits)
        self.paging = limits.paging
        self.buckets = self.buckets._replace(bands=self.paging.bands, has_spans=True)
        self.packer._buckets = self.buckets
        self.ring = self.paging.window_pages(limits.step_tokens)
        self.rings = np.zeros((limits.requests, self.paging.bands, self.ring), int)
        self.cells = [[] for _ in range(limits.requests)]  # what each slot's KV should be
        self.before = {}  # by cell

    def run(self, step):
        for admission in step.admitted:
            self.cells[admission.slot] = []
        for slot, first, bands in step.cache.window_rows:
            self.rings[slot][:, (first + np.arange(bands.shape[1])) % self.ring] = bands
        self.ahead = []
        sampled = super().run(step)
        expected = [0] * (step.tokens - sum(len(chunk.token_ids) for chunk in step.chunks))
        for chunk in step.chunks:
            spans = [image for image in chunk.request.prompt.images if image.is_span]
            assert not any(s.start < cut < s.end for s in spans for cut in (chunk.start, chunk.end))
            for index in range(chunk.start, chunk.end):
                expected.append(sum(s.end - 1 - index for s in spans if s.start <= index < s.end))
        assert self.ahead == expected
        return sampled

    def forward(self, f):
        self.written = []
        outputs = super().forward(f)
        starts = f["query_starts"]
        self.ahead += f["ahead"][: starts[-1]]
        assert not any(f["ahead"][end - 1] for end in starts if end), "a call has cut a span"
        for slot, index in self.written:
            if index % 16 == 0 or (slot, index + 1) not in self.written:
                for seen in range(max(0, index - self.paging.window + 1), index + 1):
                    for band in range(self.paging.bands):
                        assert self.in_band(slot, band, seen) == (band, self.cells[slot][seen])
        return outputs

    def write(self, f, slot, index, t, back):
        cells = self.cells[slot]
        if index and not cells:  # after a prefix hit, whose last cell names all those before it
            cells[:] = [self.in_band(slot, 0, index - 1)[1]]
            while len(cells) < index:
                cells.insert(0, self.before[cells[0]])
        cell = self.value(f, slot, index, t, back)
        self.before[cell] = cells[index - 1] if index else None
        cells[index:] = [cell]
        if self.paging.has_full_layers:
            super().write(f, slot, index, t, back)
        for band, places in enumerate(f["window_slots"]):
            self.rings[slot, band, index // PAGE % self.ring] = (places[t] - back) // PAGE
            self.kv[places[t] - back] = band, cell
        self.written.append((slot, index))

    def cell(self, slot, index):
        return super().cell(slot, index) if self.paging.has_full_layers else self.cells[slot][index]

    def in_band(self, slot, band, index):
        return self.kv[self.rings[slot, band, index // PAGE % self.ring] * PAGE + index % PAGE]


def windowed_case(rng):
    limits, requests = random_case(rng)
    paging = Paging(rng.random() < 0.7, rng.choice([2, 40, 64, 65, 130]), rng.choice([1, 3]))
    has_spans = rng.random() < 0.6
    span = 1
    for request in requests if has_spans else ():
        images = request.prompt.images
        images[:] = [replace(image, is_span=True) for image in images]
        span = max([span, *(image.end - image.start for image in images)])
    step_tokens = max(limits.step_tokens, span)
    chunk = rng.choice([span, step_tokens])
    least = paging.pages_for(max(request.max_length for request in requests), chunk)
    pages = least + rng.choice([0, 0, 3, 40])
    changes = {"step_tokens": step_tokens, "least_chunk": chunk, "pages": pages, "snapshots": 0}
    return limits._replace(paging=paging, **changes), requests


@pytest.mark.parametrize(
    "block",
    [
        0,
        pytest.param(1, marks=pytest.mark.slow),
        *(pytest.param(n, marks=pytest.mark.matrix) for n in range(2, 12)),
    ],
)
def test_no_page_is_read_after_it_is_given_back_nothing_leaks_and_all_finish(block):
    preemptions = hits = 0
    for seed in range(20 * block, 20 * block + 20):
        rng = random.Random(seed)
        limits, requests = windowed_case(rng)
        options = {"overlap": rng.random() < 0.8, "abort_rate": rng.choice([0, 0.01])}
        restarts = rng.choice([(), (), (9, 30)])
        scheduler, aborted = drive(
            limits, requests, rng, restarts=restarts, make_device=WindowDevice, **options
        )
        for request in set(requests) - aborted:
            assert request.token_ids == expected_tokens(request, limits.short_context), seed
        assert scheduler.cache.pool.available == limits.pages
        preemptions += scheduler.preemptions
        hits += sum(bool(request.cached_tokens) for request in requests)
    assert preemptions and hits


def alone(scheduler, ids, new_tokens=1, **finishing):
    """Runs a request to its end. Returns its prefix hit, and the most pages that it kept."""
    request = make_request([ids], new_tokens)
    scheduler.add(request)
    most = 0
    while len(request.token_ids) < request.max_length:
        for each in scheduler.schedule().sampling:
            scheduler.append(each, 1)
        most = max(most, scheduler.limits.pages - scheduler.cache.pool.available)
    scheduler.finish(request, **finishing)
    return request.cached_tokens, most


def scheduler_of(pages, has_full_layers=True):
    paging = Paging(has_full_layers, window=128, bands=5)
    return Scheduler(SchedulerLimits(2, 64, 0, pages, 1, paging=paging, least_chunk=64))


def test_a_long_request_keeps_only_its_window():
    assert alone(scheduler_of(999), [1] * 1280, new_tokens=640) == (0, 30 + 5 * 3)


def test_a_long_prompt_does_not_flush_the_prefix_cache():
    """Its 40 pages in 5 bands pass through a pool of 120."""
    scheduler = scheduler_of(120)
    alone(scheduler, [1] * 330)
    alone(scheduler, [2] * 2560)
    assert alone(scheduler, [1] * 330 + [3])[0] == 320


def test_the_next_turn_hits_the_prompt_although_a_long_reply_has_left_it_behind():
    scheduler = scheduler_of(70)
    alone(scheduler, [1] * 330, new_tokens=1200)
    assert alone(scheduler, [1] * 325 + [3] * 99)[0] == 320


def test_pages_that_were_given_back_are_withdrawn_after_nan():
    scheduler = scheduler_of(999, has_full_layers=False)
    alone(scheduler, [1] * 640, may_hold_nan=True)
    assert alone(scheduler, [1] * 200)[0] == 0
    assert alone(scheduler, [1] * 200)[0] == 192


def test_a_decode_sits_out_one_step_for_a_span_as_long_as_the_step():
    request = make_request([(0, 4), [1]], 1)
    [image] = request.prompt.images
    request.prompt.images[0] = replace(image, is_span=True)
    scheduler = Scheduler(SchedulerLimits(2, image.end, 999, 99, image_rows=99))
    scheduler.add(talker := make_request([[1]], 900))
    scheduler.add(request)
    for _ in range(3):
        for each in scheduler.schedule().sampling:
            scheduler.append(each, 1)
    assert request.has_output and len(talker.token_ids) == 1 + 2
