"""Which recurrent states are kept, on the model device of test_scheduler.py."""

import random

import pytest

from jaxmm.scheduler.limits import SchedulerLimits
from jaxmm.scheduler.scheduler import Scheduler
from tests.scheduler.test_scheduler import Device, expected_tokens, make_request

LIMITS = SchedulerLimits(4, 512, 1, pages=400, image_rows=1, snapshots=8)


class Server:
    def __init__(self, **limits):
        self.scheduler = Scheduler(LIMITS._replace(**limits))
        self.device = Device(self.scheduler.limits)
        self.tokens = 0

    def answer(self, *requests):
        for request in requests:
            self.scheduler.add(request)
        while not all(request.finished for request in requests):
            step = self.scheduler.schedule()
            self.tokens += step.tokens
            for request, [token], _ in self.device.run(step):
                self.scheduler.append(request, token)
                if len(request.token_ids) == request.max_length:
                    self.scheduler.finish(request)
        for request in requests:
            assert request.token_ids == expected_tokens(request, None)

    def hit(self, ids, new_tokens=1):
        self.answer(request := make_request([ids], new_tokens))
        self.last = request.token_ids
        return request.cached_tokens


def text(length, seed):
    return random.Random(seed).choices(range(90), k=length)


def test_a_turn_goes_on_from_the_reply_or_else_from_the_prompt():
    server = Server()
    assert server.hit(text(200, 0), new_tokens=150) == 0
    whole = server.last
    assert server.hit(whole + text(9, 1)) == 320
    assert server.hit(whole[:300] + text(99, 1)) == 192  # pages reach 256, but no snapshot does


def test_a_longer_reply_with_the_same_text_leaves_the_shorter_its_snapshot():
    server = Server()
    longer, shorter = (make_request([text(70, 0)], tokens) for tokens in (300, 140))
    server.answer(longer, shorter)
    assert server.hit(shorter.token_ids + text(9, 1)) == 192


def test_the_opening_of_a_reply_may_change_in_the_next_turn():
    server = Server()
    server.hit(text(194, 0))
    assert server.hit(text(190, 0) + text(99, 1)) == 128


def test_requests_that_branch_leave_a_snapshot_that_outlasts_their_own():
    server = Server(snapshots=3)
    hits = [server.hit(text(140, 0) + text(200, seed)) for seed in range(1, 9)]
    assert hits == [0, 0] + [128] * 6


def test_a_hit_needs_its_pages_too():
    server = Server(pages=8)
    server.hit(text(300, 0))
    server.hit(text(380, 1))
    assert server.hit(text(300, 0)) == 0


def test_choices_compute_their_prompt_once():
    server = Server()
    choices = [make_request([text(200, 0)], 1) for _ in range(4)]
    for choice in choices:
        choice.prompt = choices[0].prompt
    server.answer(*choices)
    assert server.tokens == 200 + 3 * 8


def test_short_prompts_do_not_stop_while_others_wait():
    scheduler = Scheduler(LIMITS)
    for seed in range(4):
        scheduler.add(make_request([text(100, seed)], 1))
    assert len(scheduler.schedule().admitted) == 4


def test_a_preempted_request_resumes_from_its_last_snapshot():
    server = Server()
    scheduler = server.scheduler
    scheduler.add(request := make_request([text(10, 0)], 200))
    while len(request.token_ids) < 140:
        [(_, [token], _)] = server.device.run(scheduler.schedule())
        scheduler.append(request, token)
    scheduler._preempt(request)
    [chunk] = scheduler.schedule().chunks
    assert (chunk.start, chunk.end) == (128, 140)


def test_a_state_that_may_hold_nan_is_not_offered_again():
    scheduler = Scheduler(LIMITS)
    for _ in range(2):
        scheduler.add(request := make_request([text(200, 0)], 2))
        while not request.decoding:
            scheduler.schedule()
        scheduler.append(request, 0)  # which vouches for its pages
        scheduler.finish(request, may_hold_nan=True)
        assert request.cached_tokens == 0


@pytest.mark.parametrize("keeps_replies", [True, False])
def test_agents_that_fill_the_pool_compute_little_more_than_with_a_dense_model(keeps_replies):
    def tokens_computed(snapshots):
        server = Server(snapshots=snapshots)
        histories = [[] for _ in range(4)]
        for turn in range(4):
            prompts = [old + text(900, f"{turn} {i}") for i, old in enumerate(histories)]
            requests = [make_request([prompt], 32) for prompt in prompts]
            server.answer(*requests)
            histories = [r.token_ids for r in requests] if keeps_replies else prompts
        return server.tokens

    assert tokens_computed(snapshots=8) <= 1.05 * tokens_computed(snapshots=0)
