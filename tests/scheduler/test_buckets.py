"""A lone request is padded little on a GPU. Averages over a load would hide it."""

from fractions import Fraction

import pytest

from jaxmm.media.processor import VISION, CropSizes
from jaxmm.scheduler.buckets import choose_buckets
from jaxmm.scheduler.limits import SchedulerLimits
from jaxmm.scheduler.packing import pack_text
from jaxmm.scheduler.scheduler import Scheduler
from tests.scheduler.test_scheduler import make_request

QWEN_CROPS = CropSizes(min_patches=4, max_patches=65_536, patches_per_row=Fraction(4))


def gpu_buckets(step_tokens=4096, crops=QWEN_CROPS, **options):
    return choose_buckets(
        gpu=True, requests=256, step_tokens=step_tokens, crops={VISION: crops}, **options
    )


@pytest.mark.parametrize("step_tokens", [2048, 4096, 8192, 16_384])
def test_a_lone_prompt_is_padded_by_a_tenth_at_most(step_tokens):
    buckets = gpu_buckets(step_tokens)
    for tokens in range(1024, 2 * step_tokens):
        full_steps, rest = divmod(tokens, step_tokens)
        calls = buckets.calls_for(rest, decodes=0) if rest else []
        padded = full_steps * step_tokens + sum(bucket.tokens for bucket in calls)
        assert tokens <= padded <= 1.1 * tokens


@pytest.mark.parametrize(("tokens", "calls"), [(2060, [2240]), (2300, [2240, 96]), (900, [1120])])
def test_a_scheduled_prompt_takes_those_calls(tokens, calls):
    scheduler = Scheduler(SchedulerLimits(256, 4096, 1, pages=100, image_rows=1))
    scheduler.add(make_request([[1] * tokens], 1))
    packed = pack_text(scheduler.schedule(), gpu_buckets())
    assert [bucket.tokens for bucket, _ in packed] == calls


def test_a_step_is_cut_neither_among_its_decodes_nor_for_experts():
    assert len(gpu_buckets().calls_for(2300, decodes=2241)) == 1
    assert len(gpu_buckets(experts=True).calls_for(2300, decodes=0)) == 1


@pytest.mark.parametrize("largest", [65_536, 5120, 2004])
def test_a_lone_image_is_padded_by_a_quarter_at_most(largest):
    sizes = gpu_buckets(crops=QWEN_CROPS._replace(max_patches=largest)).encoders[VISION].patches
    assert list(sizes) == sorted(set(sizes))
    for patches in range(1024, largest + 1, 4):
        assert min(size for size in sizes if size >= patches) <= 1.25 * patches
