"""Adapters take turns in few slots. The model device hashes each token's adapter into its cell."""

import random
from dataclasses import replace

import pytest

from jaxmm.scheduler.limits import SchedulerLimits
from jaxmm.scheduler.request import Adapter, Request, kept_apart
from jaxmm.scheduler.scheduler import Scheduler
from tests.scheduler.test_scheduler import Device, drive, make_request, random_case
from tests.scheduler.test_turns import run_step

ADAPTERS = [Adapter(str(n), bytes([n]), n % 2 == 0, {}) for n in range(6)]


def adapted(request, adapter):
    prompt, salt = kept_apart(request.prompt, b"", adapter)
    return Request(
        prompt, request.max_length, request.sampling, salt=salt, adapter=adapter, call=request.call
    )


class AdaptedDevice(Device):
    def __init__(self, limits):
        super().__init__(limits)
        self.buckets = self.packer._buckets = self.buckets.with_adapters()
        self.slots = {-1: None}

    def run(self, step):
        for adapter in step.cache.adapter_loads:
            self.slots[step.cache.slot_of(adapter)] = adapter
        for placed in step.encodes:
            assert self.slots[step.cache.slot_of(placed.image.adapter)] is placed.image.adapter
        return super().run(step)

    def value(self, f, slot, index, t, back):
        adapter = self.slots[f["adapters"][t]]
        return hash((super().value(f, slot, index, t, back), adapter and adapter.name))


@pytest.mark.parametrize(
    "block",
    [pytest.param(n, marks=pytest.mark.matrix if n else pytest.mark.slow) for n in range(6)],
)
def test_each_request_answers_as_it_would_alone(block):
    hits = preemptions = 0
    for seed in range(block * 40, block * 40 + 40):
        rng = random.Random(seed)
        limits, plain = random_case(rng)
        limits = limits._replace(adapter_slots=rng.randint(1, 3), drafting=None)
        some = rng.sample([None, *ADAPTERS], limits.adapter_slots + 1)
        requests = [adapted(each, rng.choice(some)) for each in plain]
        restarts = rng.sample(range(150), rng.choice([0, 3]))
        scheduler, _ = drive(limits, requests, rng, restarts=restarts, make_device=AdaptedDevice)
        for original, request in zip(plain, requests, strict=True):
            alone = adapted(original, request.adapter)
            drive(limits, [alone], rng, make_device=AdaptedDevice)
            assert request.token_ids == alone.token_ids, f"seed {seed}"
        assert not scheduler.cache.adapters._users
        hits += sum(bool(request.cached_tokens) for request in requests)
        preemptions += scheduler.preemptions
    assert hits and preemptions


def add(scheduler, adapter, new_tokens=5, call=None):
    scheduler.add(request := adapted(make_request([[1, 2]], new_tokens, call=call), adapter))
    return request


def test_a_stream_for_the_loaded_adapters_does_not_starve_another():
    scheduler = Scheduler(SchedulerLimits(16, 64, 1, 64, 1, adapter_slots=2))
    waiting = None
    for step in range(14):
        add(scheduler, ADAPTERS[0], call=(step, 0))
        add(scheduler, ADAPTERS[1], call=(step, 1))
        if step == 3:
            waiting = add(scheduler, ADAPTERS[2])
        run_step(scheduler)
    assert waiting.finished


def test_a_list_that_goes_round_more_adapters_than_slots_still_fills_the_batch():
    scheduler = Scheduler(SchedulerLimits(16, 64, 1, 64, 1, adapter_slots=3))
    requests = [add(scheduler, ADAPTERS[n % 6]) for n in range(240)]
    steps = 0
    while not all(request.finished for request in requests):
        run_step(scheduler)
        steps += 1
    assert steps <= 1.2 * 240 * 5 / 16


def test_only_an_adapter_that_changes_the_tower_has_embeddings_of_its_own():
    prompt = make_request([[1], (0, 1)], 1).prompt
    of_tower, of_decoder = ADAPTERS[:2]
    retrained = replace(of_tower, digest=b"other")
    kept = [kept_apart(prompt, b"", each) for each in (None, of_decoder, of_tower, retrained)]
    digests = [each.images[0].digest for each, _ in kept]
    assert digests[0] == digests[1] and len(set(digests)) == 3
    assert len({salt for _, salt in kept}) == 4
