"""Urgent requests go first, and what they displace ends as it would have."""

import random
from dataclasses import replace

import pytest

from jaxmm.common.units import PAGE
from jaxmm.ops.paging import Paging
from jaxmm.scheduler.limits import SchedulerLimits
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.scheduler import Scheduler
from tests.scheduler.test_adapter_slots import ADAPTERS
from tests.scheduler.test_scheduler import Device, drive, expected_tokens, make_request, random_case
from tests.scheduler.test_turns import run_step
from tests.scheduler.test_windows import WindowDevice, windowed_case

URGENT = -1


def add(scheduler, count=1, prompt=4, new_tokens=200, **options):
    options.setdefault("call", object())
    requests = [make_request([[n] * prompt], new_tokens, **options) for n in range(count)]
    for request in requests:
        scheduler.add(request)
    return requests


def with_priorities(requests, rng):
    return [
        Request(r.prompt, r.max_length, r.sampling, call=r.call, priority=rng.choice([-1, 0, 0, 5]))
        for r in requests
    ]


@pytest.mark.parametrize(
    "block",
    [pytest.param(n, marks=pytest.mark.matrix if n else pytest.mark.slow) for n in range(8)],
)
def test_every_request_finishes_rightly_and_nothing_leaks(block):
    for seed in range(block * 25, block * 25 + 25):
        rng = random.Random(seed)
        has_windows = seed % 3 == 0
        limits, requests = windowed_case(rng) if has_windows else random_case(rng)
        requests = with_priorities(requests, rng)
        options = {"overlap": seed % 4 > 0, "abort_rate": rng.choice([0, 0.02])}
        device = WindowDevice if has_windows else Device
        scheduler, aborted = drive(limits, requests, rng, make_device=device, **options)
        for request in requests:
            expected = expected_tokens(request, limits.short_context)
            length = len(request.token_ids) if request in aborted else len(expected)
            assert request.token_ids == expected[:length], f"seed {seed}"
        assert scheduler.kv_usage == 0 and not scheduler.waiting._running


@pytest.mark.parametrize(
    ("slots", "pages", "prompt", "preempted"),
    [(4, 99, 4, 3), (64, 4, 4, 3), (64, 999, 900, 0)],
    ids=["no slot", "no page", "a long prefill"],
)
def test_urgent_requests_behind_a_backlog_start_in_the_next_step(slots, pages, prompt, preempted):
    scheduler = Scheduler(SchedulerLimits(slots, 64, 1, pages, image_rows=1))
    add(scheduler, 2000 if prompt < PAGE else 50, prompt)
    for _ in range(3):
        run_step(scheduler)
    urgent = add(scheduler, 3, priority=URGENT, prompt=5)
    run_step(scheduler)
    assert all(request.has_output for request in urgent)
    assert scheduler.preemptions == preempted


def test_light_urgent_traffic_only_pauses_a_prefill_that_no_cache_would_keep():
    scheduler = Scheduler(SchedulerLimits(8, 64, 1, 99, image_rows=1, prefix_caching=False))
    [long] = add(scheduler, prompt=600, new_tokens=1)
    for _ in range(11):
        add(scheduler, new_tokens=1, priority=URGENT)
        run_step(scheduler)
    assert long.finished and not scheduler.preemptions


def test_an_urgent_prefill_takes_the_pages_that_its_window_needs():
    paging = Paging(True, window=128, bands=3)
    scheduler = Scheduler(SchedulerLimits(64, 256, 1, 80, 1, paging=paging, least_chunk=64))
    add(scheduler, 40, new_tokens=900)
    run_step(scheduler)
    [urgent] = add(scheduler, prompt=2000, priority=URGENT)
    for _ in range(10):  # of 256 tokens, less the decodes
        run_step(scheduler)
    assert urgent.has_output


def test_nobody_is_preempted_in_vain():
    scheduler = Scheduler(SchedulerLimits(64, 8192, 1, 100, 1, prefix_caching=False))
    add(scheduler, prompt=3600, priority=URGENT)
    add(scheduler, 30)
    run_step(scheduler)
    add(scheduler, prompt=3600, priority=URGENT)
    run_step(scheduler)
    assert not scheduler.preemptions


def test_nobody_is_preempted_for_an_equal_or_while_there_is_room():
    scheduler = Scheduler(SchedulerLimits(3, 64, 1, 99, image_rows=1))
    add(scheduler, 2)
    run_step(scheduler)
    add(scheduler, priority=URGENT)
    run_step(scheduler)
    add(scheduler)
    run_step(scheduler)
    assert (len(scheduler.running), scheduler.preemptions) == (3, 0)


def test_when_pages_run_out_the_least_urgent_gives_way_however_old():
    scheduler = Scheduler(SchedulerLimits(2, 64, 1, 2, image_rows=1, prefix_caching=False))
    [old] = add(scheduler, new_tokens=100)
    run_step(scheduler)
    add(scheduler, new_tokens=100, priority=URGENT)
    while not scheduler.preemptions:
        run_step(scheduler)
    assert list(scheduler.waiting) == [old]


def test_calls_of_one_priority_take_turns_ahead_of_the_rest():
    scheduler = Scheduler(SchedulerLimits(4, 64, 1, 99, image_rows=1))
    add(scheduler, 9, call="backlog")
    add(scheduler, 9, call="first", priority=URGENT)
    add(scheduler, 9, call="second", priority=URGENT)
    assert [request.call for request in run_step(scheduler)] == ["first", "second"] * 2


def test_an_urgent_request_takes_the_slot_of_the_least_used_adapter():
    scheduler = Scheduler(SchedulerLimits(9, 64, 1, 99, 1, adapter_slots=2))
    rare = add(scheduler, 2, adapter=ADAPTERS[0])
    add(scheduler, 4, adapter=ADAPTERS[1])
    run_step(scheduler)
    [urgent] = add(scheduler, priority=URGENT, adapter=ADAPTERS[2])
    assert run_step(scheduler) == [urgent]
    assert set(scheduler.waiting) == set(rare)


def test_a_paused_prefill_gives_up_its_adapters_slot_while_others_prefill():
    scheduler = Scheduler(SchedulerLimits(64, 64, 1, 999, 1, adapter_slots=1))
    add(scheduler, prompt=600, priority=5, adapter=ADAPTERS[0])
    run_step(scheduler)
    add(scheduler, 50, prompt=101, new_tokens=1)
    run_step(scheduler)
    [urgent] = add(scheduler, adapter=ADAPTERS[1])
    for _ in range(2):
        run_step(scheduler)
    assert urgent.has_output


def test_urgent_choices_need_their_prompts_pages_only_once():
    scheduler = Scheduler(SchedulerLimits(128, 8192, 1, 140, 1))
    add(scheduler, 100, prompt=30)
    run_step(scheduler)
    one = make_request([[1] * 1000], 5)  # 16 pages, of the 40 that are free
    choices = [Request(one.prompt, one.max_length, one.sampling, priority=URGENT) for _ in range(8)]
    for choice in choices:
        scheduler.add(choice)
    run_step(scheduler)
    assert all(choice.has_output for choice in choices) and not scheduler.preemptions


def test_a_decode_does_not_sit_out_for_a_span_that_urgent_arrivals_keep_paused():
    request = make_request([(0, 30), [1]], 1, priority=5)
    [image] = request.prompt.images
    request.prompt.images[0] = replace(image, is_span=True)
    scheduler = Scheduler(SchedulerLimits(16, image.end, 9999, 999, 999))
    [talker] = add(scheduler, prompt=1)
    run_step(scheduler)
    scheduler.add(request)
    run_step(scheduler)
    before = len(talker.token_ids)
    for _ in range(20):
        add(scheduler, prompt=5, new_tokens=1)
        run_step(scheduler)
    assert len(talker.token_ids) == before + 20
