"""Seeded property tests of the scheduler, its allocators and the packer, with no JAX.

A model device runs the packed buffers. Each KV cell holds a hash of everything before it, so a
wrong page, a stale image row or a false cache hit changes the tokens that come out. So does a
wrong recurrent state, which a hybrid device keeps as a copy of its request's last cell.
"""

import random
import re
import subprocess
import sys
import weakref
from functools import cache

import numpy as np
import pytest

from jaxmm.common.units import PAGE
from jaxmm.media.processor import VISION, Crop, CropSizes
from jaxmm.ops.sampling_rows import SAMPLING
from jaxmm.options.speculation import Speculation
from jaxmm.scheduler.buckets import choose_buckets
from jaxmm.scheduler.drafter import Drafting, Verdict
from jaxmm.scheduler.limits import SchedulerLimits
from jaxmm.scheduler.packing import TextPacker, pack_text
from jaxmm.scheduler.prompt import MediaUnit, Prompt
from jaxmm.scheduler.request import Request, Sampling
from jaxmm.scheduler.scheduler import Scheduler
from jaxmm.scheduler.vision_packing import pack_vision, placed_crops
from tests.support import ROOT

IMAGE_TOKEN, CROP = 99, 8  # a crop's patches, each of which is one embedding


def make_request(parts, new_tokens, **options):
    """A part is a list of ids, or an image as (identity, crops). A marker follows each crop."""
    ids, images = [], []
    for part in parts:
        if isinstance(part, list):
            ids += part
            continue
        identity, count = part
        indices, crops = [], []
        for crop in range(count):
            indices += range(len(ids), len(ids) + CROP)
            ids += [IMAGE_TOKEN] * CROP + [98]
            pixels = np.array([(identity, crop, patch) for patch in range(CROP)], np.uint8)
            crops.append(Crop(pixels, np.zeros((CROP, 4), np.int32), np.array([CROP])))
        order = np.arange(len(indices))[::-1]
        images.append(MediaUnit(repr(part).encode(), crops, np.array(indices), order, len(order)))
    positions = np.tile(np.arange(len(ids)) + 5, (3, 1))
    return Request(Prompt(ids, positions, images), len(ids) + new_tokens, Sampling(), **options)


def vision_calls(step, all_buckets):
    buckets = all_buckets.encoders[VISION]
    crops = placed_crops(step.encodes, buckets)
    while crops:
        yield (call := pack_vision(crops, buckets, buckets.patches[-1]))
        del crops[: call.crops]


def embedding(pixel):
    return hash(tuple(pixel.tolist()))


def expected_tokens(request, short_context):
    """The request run alone, with no pages, chunks or caches."""
    ids = list(request.prompt.token_ids)
    values = list(ids)
    for image in request.prompt.images:
        pixels = np.concatenate([crop.pixels for crop in image.crops])
        for index, pixel in zip(image.indices, pixels[::-1], strict=True):
            values[index] = embedding(pixel)
    cells = []
    while len(ids) < request.max_length:
        long = int(len(ids) > (short_context or len(ids)))
        if len(ids) - 1 == short_context:
            cells.clear()
        for index in range(len(cells), len(ids)):
            cells.append(hash((cells[-1] if cells else 0, values[index], index + 5, long)))
        ids.append(hash(tuple(cells)) % 90)
        values.append(ids[-1])
    return ids


class Device:
    def __init__(self, limits):
        self.buckets = choose_buckets(
            gpu=True,
            requests=limits.requests,
            step_tokens=limits.step_tokens,
            crops={VISION: CropSizes(CROP, CROP, 1)},
            drafts=limits.drafting.speculation.drafts if limits.drafting else 0,
        )._replace(cut_from_tokens=1)
        self.packer = TextPacker(self.buckets)
        self.kv = [None] * (limits.pages * PAGE)
        self.images = [None] * limits.image_rows
        self.table = [{} for _ in range(limits.requests)]
        self.last = [None] * limits.requests
        self.rejected = [0] * limits.requests
        self.states = [None] * (limits.requests + limits.snapshots) if limits.snapshots else None

    def run(self, step):
        """Each request that samples, with its new tokens and the count of its drafts."""
        for source, target in step.cache.state_copies:
            self.states[target] = self.states[source]
        for slot, pages in step.cache.table_rows:
            self.table[slot] = dict(enumerate(pages))
        for _, pixels, buffer in vision_calls(step, self.buckets):
            rows = self.buckets.encoders[VISION].layout(len(pixels)).split(buffer)["image_rows"]
            for row, pixel in zip(rows[rows >= 0], pixels[rows >= 0], strict=True):
                self.images[row] = embedding(pixel)
        sampling = step.sampling
        outputs = {}  # by their place among the step's tokens
        for bucket, buffer in self.packer.pack(step):
            fields = self.buckets.text_layout(bucket).split(buffer)
            fields["positions"] = fields["positions"].view(np.float32)
            table = fields["sampling"].view(SAMPLING)[: len(sampling), 0]
            outputs |= self.forward({name: x.tolist() for name, x in fields.items()})
        hidden = [outputs[row] for row in table["row"]]
        produced = [
            request.prompt_length + at
            for request, at in zip(sampling, table["position"], strict=True)
        ]
        assert produced == step.lengths[: len(sampling)]
        for i, slot in enumerate(table["slot"]):
            self.last[slot] = hidden[i][-1]
        return [(r, hidden[i], len(step.drafts.get(r, ()))) for i, r in enumerate(sampling)]

    def forward(self, f):
        outputs = {}
        for r, slot in enumerate(f["request_slots"]):
            start, end = f["query_starts"][r : r + 2]
            if start == end:
                continue
            is_decode = r < f["num_decodes"][0]
            back = self.rejected[slot] if is_decode and f["unjudged"][r] else 0
            first = f["kv_lengths"][r] - back - (end - start)
            if self.states and first:
                assert self.states[slot] == self.cell(slot, first - 1), "a wrong recurrent state"
            for index, t in enumerate(range(start, end), first):
                self.write(f, slot, index, t, back)
            length = first + 1 if is_decode else first + end - start
            tokens = [self.next_token(slot, length)]
            for draft in f["token_ids"][start + 1 : end] if is_decode else ():
                if draft != tokens[-1]:
                    break
                length += 1
                tokens.append(self.next_token(slot, length))
            self.rejected[slot] = first + end - start - length
            if self.states:
                self.states[slot] = self.cell(slot, length - 1)
            outputs[f["first_row"][0] + end - 1] = tokens
        return outputs

    def write(self, f, slot, index, t, back):
        place = f["kv_slots"][t] - back
        self.table[slot][index // PAGE] = place // PAGE
        self.kv[place] = self.value(f, slot, index, t, back)

    def value(self, f, slot, index, t, back):
        token, row = f["token_ids"][t], f["image_rows"][t]
        value = self.images[row] if row >= 0 else token if token >= 0 else self.last[-1 - token]
        before = self.cell(slot, index - 1) if index else 0
        return hash((before, value, f["positions"][2][t] - back, f["long_context"][t]))

    def next_token(self, slot, length):
        return hash(tuple(self.cell(slot, i) for i in range(length))) % 90

    def cell(self, slot, index):
        return self.kv[self.table[slot][index // PAGE] * PAGE + index % PAGE]


def check_budgets(scheduler, step):
    limits = scheduler.limits
    chunked = sum(chunk.end - chunk.start for chunk in step.chunks)
    drafted = sum(map(len, step.drafts.values()))
    assert len(step.decodes) + drafted + chunked == step.tokens <= limits.step_tokens
    assert len({r.slot for r in scheduler.running}) == len(scheduler.running) <= limits.requests
    patches = sum(placed.image.patches for placed in step.encodes)
    assert patches <= limits.step_patches or len(step.encodes) == 1
    cache = scheduler.cache
    held = set()
    if cache.attention:
        assert cache.attention._tables.keys() == set(scheduler.running)
        held |= {page for table in cache.attention._tables.values() for page in table.pages}
    if cache.window:
        windows = cache.window._windows
        assert windows.keys() == set(scheduler.running)
        held |= {page for each in windows.values() for bands in each.pages for page in bands}
    assert len(held) + cache.pool.available == limits.pages


def guesser(limits, rng):
    """Its drafts are right, until some are wrong."""
    truth = cache(lambda request: expected_tokens(request, limits.short_context))
    error_rate = rng.choice([0, 0.2, 1])

    def guess(request, count):
        right = truth(request)[request.computed :][: rng.choice([count, count, 1, 0])]
        return [token + (rng.random() < error_rate) for token in right]

    return guess


def drive(limits, requests, rng, overlap=True, abort_rate=0.0, restarts=(), make_device=Device):
    """Runs all requests to their end, and returns the scheduler and those that were aborted."""
    scheduler, device = Scheduler(limits), make_device(limits)
    if scheduler.drafter:
        scheduler.drafter.guess = guesser(limits, rng)
    arriving, aborted, unread = list(requests), set(), []
    for turn in range(50_000):
        while arriving and rng.random() < 0.5:
            scheduler.add(arriving.pop(0))
        alive = [*scheduler.running, *scheduler.waiting]
        if alive and rng.random() < abort_rate:
            aborted.add(victim := rng.choice(alive))
            scheduler.finish(victim, may_hold_nan=rng.random() < 0.5)
        step = scheduler.schedule()
        check_budgets(scheduler, step)
        assert step.tokens or unread or not (scheduler.running or scheduler.waiting), "stalled"
        sampled = device.run(step) if step.tokens else []
        if turn in restarts:  # both steps in flight are lost, and all but the packer with them
            packer, device, unread = device.packer, make_device(limits), []
            device.packer = packer
            scheduler.restart()
            continue
        ready, unread = (unread, sampled) if overlap else (sampled, [])
        for request, tokens, drafted in ready:
            if drafted:
                scheduler.take_back(Verdict(request, drafted, len(tokens) - 1))
            for token in [] if request.finished else tokens:
                scheduler.append(request, token)
            if len(request.token_ids) >= request.max_length and not request.finished:
                scheduler.finish(request)
        if all(request.finished for request in requests):
            return scheduler, aborted
    pytest.fail("some request never finished")


def random_case(rng):
    most_crops, step_tokens = rng.randint(1, 12), rng.choice([3, 16, 64, 65, 200])
    openings = [[rng.randrange(90) for _ in range(rng.choice([1, 63, 64, 130]))] for _ in range(2)]
    requests = []
    for _ in range(rng.randint(4, 14)):
        parts = [rng.choice(openings)]
        for _ in range(rng.randint(0, 3)):
            parts += [(rng.randrange(3), rng.choice([1, most_crops])), [7] * rng.choice([0, 2, 40])]
        requests.append(make_request(parts, rng.choice([1, 2, 30, 140]), call=rng.randrange(4)))
    longest = max(request.max_length for request in requests)
    limits = SchedulerLimits(
        requests=rng.randint(1, min(6, step_tokens)),
        step_tokens=step_tokens,
        step_patches=CROP * rng.choice([1, 6, 30]),
        pages=-(-longest // PAGE) + rng.choice([0, 0, 2, 20]),
        image_rows=CROP * most_crops + rng.choice([0, 0, 11, 200]),
        prefix_caching=rng.random() < 0.7,
        short_context=rng.choice([None, 128, 150]),
    )
    drafts = rng.choice([0, 1, 2, 7])
    most_requests = min(limits.requests, step_tokens // (1 + drafts))
    if drafts and most_requests:
        limits = limits._replace(drafting=Drafting(Speculation("ngram", drafts), most_requests, 0))
    return limits._replace(snapshots=rng.choice([0, 0, 1, 2, 5, 30])), requests


@pytest.mark.parametrize(
    "block", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 8))]
)
def test_every_request_finishes_rightly_within_budget_and_nothing_leaks(block):
    preemptions = hits = snapshot_hits = aborts = accepted = rejected = 0
    for seed in range(block * 25, block * 25 + 25):
        rng = random.Random(seed)
        limits, requests = random_case(rng)
        scheduler, aborted = drive(limits, requests, rng, seed % 4 > 0, rng.choice([0, 0.02]))
        for request in requests:
            expected = expected_tokens(request, limits.short_context)
            length = len(request.token_ids) if request in aborted else len(expected)
            assert request.token_ids == expected[:length], f"seed {seed}"

        assert not scheduler.running and not scheduler.waiting
        assert sorted(scheduler._free_slots) == list(range(limits.requests))
        assert sorted(scheduler.cache.pool.take(limits.pages)) == list(range(limits.pages))
        assert sorted(scheduler.images.add(b"", limits.image_rows)) == [*range(limits.image_rows)]
        assert not (scheduler.cache._hashes or scheduler.cache._long_context)
        assert not (scheduler.cache.recurrent._stops or scheduler.cache.attention.take_new_rows())
        snapshots = scheduler.cache.recurrent.pool
        entries = [*snapshots._blank, *snapshots._entry_of.values()]
        assert sorted(entries) == list(range(limits.requests, limits.requests + limits.snapshots))
        assert not (snapshots._latest or snapshots._last_turn or snapshots.take_copies())
        if limits.snapshots:
            snapshot_hits += sum(bool(request.cached_tokens) for request in requests)
        if scheduler.drafter:
            assert not scheduler.drafter._records
            accepted += sum(scheduler.drafter.accepted_by_position)
            rejected += scheduler.drafter.drafted - sum(scheduler.drafter.accepted_by_position)
        preemptions += scheduler.preemptions
        hits += sum(bool(request.cached_tokens) for request in requests)
        aborts += len(aborted)
    # The cases do reach the hard paths.
    assert preemptions and hits and snapshot_hits and aborts and accepted and rejected


def test_every_request_finishes_rightly_through_restarts():
    for seed in range(40):
        rng = random.Random(seed)
        limits, requests = random_case(rng)
        scheduler, _ = drive(limits, requests, rng, restarts=rng.sample(range(150), 8))
        for request in requests:
            assert request.token_ids == expected_tokens(request, limits.short_context), seed
        assert scheduler.kv_usage == 0


def test_decodes_keep_running_through_a_long_prefill():
    scheduler = Scheduler(SchedulerLimits(4, 64, 64, 40, 64))
    scheduler.add(talker := make_request([[1, 2]], 100))
    scheduler.add(make_request([[3] * 1000], 1))
    for _ in range(10):
        step = scheduler.schedule()
        assert (step.decodes or [step.chunks[0].request]) == [talker] and step.tokens == 64
        scheduler.append(talker, 0)


def test_a_chunk_ends_before_an_image_that_has_no_room():
    scheduler = Scheduler(SchedulerLimits(1, 200, 200, 10, image_rows=2 * CROP))
    scheduler.add(request := make_request([[1], (0, 2), [2], (1, 2)], 1))
    assert scheduler.schedule().chunks[0].end == request.prompt.images[1].start
    assert scheduler.schedule().chunks[0].samples


def test_the_prefix_cache_evicts_the_oldest_tail_first():
    scheduler = Scheduler(SchedulerLimits(1, 500, 1, pages=7, image_rows=1))

    def hit(token):
        scheduler.add(request := make_request([[token] * (3 * PAGE + 1)], 1))
        scheduler.schedule()
        scheduler.finish(request)
        return request.cached_tokens // PAGE

    assert [hit(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 3, 0, 3, 0]


def test_pages_that_may_hold_nan_are_not_offered_again():
    scheduler = Scheduler(SchedulerLimits(1, 500, 1, pages=7, image_rows=1))
    for _ in range(2):
        scheduler.add(request := make_request([[1] * 200], 1))
        scheduler.schedule()
        scheduler.finish(request, may_hold_nan=True)
        assert (request.cached_tokens, scheduler.cache.pool.available) == (0, 7)


def test_pages_are_shared_only_under_the_same_salt():
    scheduler = Scheduler(SchedulerLimits(1, 500, 1, pages=20, image_rows=1))

    def hit(salt):
        scheduler.add(request := make_request([[1] * 200], 1, salt=salt))
        scheduler.schedule()
        scheduler.finish(request)
        return request.cached_tokens

    assert [hit(salt) for salt in (b"", b"a", b"b", b"a", b"")] == [0, 0, 0, 192, 192]


def test_a_step_is_packed_alike_after_its_requests_have_moved_on():
    scheduler = Scheduler(SchedulerLimits(2, 64, 64, 10, 64))
    buckets = Device(scheduler.limits).buckets
    for parts in ([[1] * 5], [[2] * 40, (0, 2), [3] * 60]):
        scheduler.add(make_request(parts, 99))
    steps = []
    for _ in range(4):
        step = scheduler.schedule()
        steps.append((step, pack_text(step, buckets)))
        for request in step.sampling:
            scheduler.append(request, 7)
    scheduler.restart()
    for step, calls in steps:
        for call, again in zip(calls, pack_text(step, buckets), strict=True):
            np.testing.assert_array_equal(call.buffer, again.buffer)


def test_the_packer_keeps_no_finished_request_and_so_none_of_its_pixels():
    scheduler = Scheduler(SchedulerLimits(1, 64, 64, 10, 64))
    packer = Device(scheduler.limits).packer
    scheduler.add(request := make_request([[1], (0, 2)], 9))
    for _ in range(3):
        packer.pack(scheduler.schedule())
    scheduler.finish(request)
    request = weakref.ref(request)
    assert request() is None


def test_a_prompt_is_scored_in_whole_chunks_while_every_other_slot_decodes():
    scheduler = Scheduler(SchedulerLimits(4, 256, 1, pages=20, image_rows=1))
    for _ in range(3):
        scheduler.add(make_request([[1]], 99))
    scheduler.schedule()
    ids = list(range(500))
    scheduler.add(make_request([ids], 1, score_tops=0))
    chunks = [chunk for _ in range(2) for chunk in scheduler.schedule().chunks]
    assert [token for chunk in chunks for token in chunk.scored_ids] == ids[1:]


def test_only_the_scheduler_writes_to_a_request():
    writes = re.compile(r"request\.\w+(\.(append|extend)\(| [-+]?= )")
    sources = [*ROOT.glob("jaxmm/**/*.py"), *ROOT.glob("serving/**/*.py")]
    assert [path.name for path in sources if writes.search(path.read_text())] == ["scheduler.py"]


def test_tiles_are_packed_with_little_padding():
    buckets = choose_buckets(
        gpu=True,
        requests=1,
        step_tokens=128,
        crops={VISION: CropSizes(8, 8, 1)},
    )
    for crops in range(1, 40):
        scheduler = Scheduler(SchedulerLimits(1, 128, 1, 10, 400))
        scheduler.add(make_request([(0, crops)], 1))
        calls = list(vision_calls(scheduler.schedule(), buckets))
        assert crops * CROP >= 0.85 * sum(len(call.pixels) for call in calls)
        assert 1 <= len(calls) <= 5


def test_these_modules_import_no_jax():
    code = "import sys, jaxmm.scheduler.packing, jaxmm.outputs.job; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
