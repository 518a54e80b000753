"""Calls take turns for slots, and a failure takes no more from the cache than it must."""

import random

import pytest

from jaxmm.common.units import PAGE
from jaxmm.scheduler.limits import SchedulerLimits
from jaxmm.scheduler.scheduler import Scheduler
from tests.scheduler.test_scheduler import CROP, make_request


def add(scheduler, call, count=1, prompt=4, new_tokens=5):
    requests = [make_request([[1] * prompt], new_tokens, call=call) for _ in range(count)]
    for request in requests:
        scheduler.add(request)
    return requests


def run_step(scheduler):
    """Returns the requests that it admitted."""
    step = scheduler.schedule()
    for request in step.sampling:
        scheduler.append(request, 0)
        if len(request.token_ids) == request.max_length:
            scheduler.finish(request)
    return [each.request for each in step.admitted]


@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("arrival", range(1, 5))
def test_a_short_call_gets_the_next_free_slot_and_a_lone_list_gets_all(slots, arrival):
    scheduler = Scheduler(SchedulerLimits(slots, 64, 1, pages=64, image_rows=1))
    long_list = add(scheduler, "list", 128)
    admitted = run_step(scheduler)
    assert admitted == long_list[:slots]
    for _ in range(arrival - 1):
        admitted += run_step(scheduler)
    [short] = add(scheduler, "short")
    before = len(admitted)
    while scheduler.waiting:
        admitted += run_step(scheduler)
    assert admitted[before] is short
    assert [request for request in admitted if request is not short] == long_list


def test_two_lists_share_the_slots_evenly():
    scheduler = Scheduler(SchedulerLimits(8, 64, 1, pages=64, image_rows=1))
    add(scheduler, "first", 100)
    run_step(scheduler)
    add(scheduler, "second", 100)
    for _ in range(12):
        run_step(scheduler)
    assert sum(request.call == "second" for request in scheduler.running) == 4


def test_a_large_request_is_not_starved_by_a_stream_of_small_calls():
    rng = random.Random(0)
    scheduler = Scheduler(SchedulerLimits(4, 1024, 1, pages=10, image_rows=1, prefix_caching=False))
    add(scheduler, "large", new_tokens=9)
    [large] = add(scheduler, "large", prompt=9 * PAGE + 1)  # it needs every page
    for step in range(40):
        add(scheduler, step, new_tokens=rng.randint(1, 4))
        run_step(scheduler)
    assert large.finished


def test_a_request_that_lacks_pages_keeps_its_turn_while_its_call_runs_another():
    scheduler = Scheduler(SchedulerLimits(4, 1024, 1, pages=10, image_rows=1, prefix_caching=False))
    add(scheduler, "other", new_tokens=3)
    add(scheduler, "large", new_tokens=60)
    [large] = add(scheduler, "large", prompt=8 * PAGE + 1)  # all pages but its sibling's
    admitted = run_step(scheduler)
    for step in range(5):
        add(scheduler, step)
        admitted += run_step(scheduler)
    assert admitted[2] is large


def test_a_lists_preempted_requests_take_turns_with_a_new_call():
    scheduler = Scheduler(SchedulerLimits(16, 1024, 1, 16, image_rows=1, prefix_caching=False))
    add(scheduler, "list", 40, new_tokens=4 * PAGE)
    while scheduler.preemptions < 10:
        run_step(scheduler)
    [short] = add(scheduler, "short")
    admitted = []
    while short not in admitted:
        admitted += run_step(scheduler)
    assert admitted.index(short) <= 1  # one may have held the turn already


def test_a_preempted_request_resumes_before_new_calls():
    scheduler = Scheduler(SchedulerLimits(2, 1024, 1, 2, image_rows=1, prefix_caching=False))
    add(scheduler, "first", new_tokens=PAGE + 9)
    [second] = add(scheduler, "second", new_tokens=PAGE + 9)
    add(scheduler, "third")
    while not scheduler.preemptions:
        run_step(scheduler)
    assert scheduler.waiting.peek() is second


def test_a_failure_withdraws_only_the_pages_that_nobody_has_proved():
    scheduler = Scheduler(SchedulerLimits(1, 1000, 1, pages=20, image_rows=1))
    shared = [1] * (2 * PAGE)

    def run(ending, *, fails):
        scheduler.add(request := make_request([shared, [ending] * (PAGE + 1)], 5))
        scheduler.schedule()
        if not fails:
            scheduler.append(request, 0)
        scheduler.finish(request, may_hold_nan=fails)
        return request.cached_tokens // PAGE

    assert run(2, fails=False) == 0
    assert run(3, fails=True) == 2
    assert run(3, fails=False) == 2  # the shared pages stayed, and its own third did not
    assert run(3, fails=False) == 3


def test_a_hit_that_ends_inside_an_evicted_image_counts_an_encode_and_no_hit():
    scheduler = Scheduler(SchedulerLimits(1, 1000, 1000, pages=20, image_rows=10 * CROP))
    counts = []
    for image in (0, 0, 1, 0):
        scheduler.add(request := make_request([[5 + image], (image, 10)], 1))
        run_step(scheduler)
        counts.append((request.cached_tokens, scheduler.image_hits, scheduler.image_encodes))
    assert counts == [(0, 0, 1), (PAGE, 0, 1), (0, 0, 2), (PAGE, 0, 3)]
