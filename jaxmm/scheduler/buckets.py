"""The shapes that get a compiled program: close enough to pad little, few enough to start soon."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from typing import NamedTuple

from jaxmm.media.processor import VISION, CropSizes
from jaxmm.scheduler.wire import Layout, text_layout, vision_layout

# On a GPU, small decodes are bound by reading the weights, so their padding is nearly free.
# XLA would pad 2 to 7 rows to 8 around every product, with two more launches each time.
_GPU_DECODES = (1, 8, 16, 32, 64, 128, 192, 256, 384, 512, 768)
# With the cuts of `Buckets.calls_for`, these pad no prompt of 1,024 tokens or more by over a tenth.
_GPU_MIXED = (96, 192, 320, 448, 640, 832, 1120, 1664, 2240, 4096, 6144, 8192, 12288, 16384)
_CPU_DECODES = (1, 4, 8, 16, 32, 64)
_CPU_MIXED = (32, 80, 112, 160, 256, 512, 1024, 2048)
# Requests in a step with drafts. More would leave the device no idle time in which to check them.
_GPU_VERIFIES = (1, 4, 16, 32)
_CPU_VERIFIES = (1, 4)
_SAMPLES = (1, 8, 64, 128, 256)
_MIN_MIXED = 16
_MOST_SCORED = 256  # from here on, a GPU's output layer is bound by its products
_MOST_POOLED = 64  # so that their result fits half of a hole
_TOKENS_A_SCORED_ROW = 8  # a row of logits takes about the memory of so many tokens' activations
# Each call reads the weights again, which costs a GPU as much as about 300 tokens of padding.
_CUT_FROM_TOKENS = 1024
_MOST_TOKEN_PADDING = Fraction(1, 10)
MOST_TEXT_CALLS = 4  # in one step
_MOST_PATCH_PADDING = Fraction(1, 4)  # of a lone image that is one crop
_PATCH_GRAIN = 16
_ROW_GRAIN = 8  # TMA moves rows in eights
_LEAST_CLIP_PATCHES = 208  # a smaller call would take no less time
_WELL_FILLED = 0.85
# Crops are packed into one vision call up to this many patches. A CPU gains nothing from more.
_GPU_PACKED_PATCHES = 16384
_CPU_PACKED_PATCHES = 1024
# 1, 2, 3, 4, 6, 8, 12 and so on. From 2, each is at most half as large again as the last.
_CROP_COUNTS = (1, *(count * 2**power for power in range(19) for count in (2, 3)))


class TextBucket(NamedTuple):
    tokens: int
    requests: int
    decode_only: bool
    drafts: int = 0  # the most for each decode

    @property
    def name(self) -> str:
        if self.drafts:
            return f"verify_{self.requests}"
        return f"{'decode' if self.decode_only else 'mixed'}_{self.tokens}"


class CropBuckets(NamedTuple):
    """The programs of one encoder."""

    patches: tuple[int, ...]  # ascending
    patches_per_row: Fraction
    has_adapters: bool = False

    def call(self, crops: Sequence[int], most_patches: int) -> tuple[int, int]:
        """A bucket, and how many it takes of crops with these counts of patches.

        It is the largest that is well filled, or else the fullest.
        """
        totals = [0, *accumulate(crops)]
        most = max(most_patches, totals[1])  # the first crop goes, however large it is
        candidates = []
        for size in self.patches:
            count = bisect_right(totals, min(size, most)) - 1
            filled = min(totals[count] / size, _WELL_FILLED)
            candidates.append((filled, size, count))
        _, size, count = max(candidates)
        return size, count

    def layout(self, patches: int) -> Layout:
        return vision_layout(patches, patches // self.patches_per_row, self.has_adapters)


class Buckets(NamedTuple):
    """Each tuple ascends."""

    decodes: tuple[TextBucket, ...]
    mixed: tuple[TextBucket, ...]
    samples: tuple[int, ...]  # requests that sample
    encoders: Mapping[str, CropBuckets]  # by name
    cut_from_tokens: int | None = None  # smaller steps are one call; None means that all are
    verifies: tuple[TextBucket, ...] = ()  # for decodes with drafts
    scored: int = 1  # of a prompt's tokens, in one call
    bands: int = 0  # of windowed layers
    has_spans: bool = False
    pooled: int = 0  # requests in one call, for a model that embeds or reranks
    has_adapters: bool = False

    def with_adapters(self) -> "Buckets":
        encoders = {name: each._replace(has_adapters=True) for name, each in self.encoders.items()}
        return self._replace(encoders=encoders, has_adapters=True)

    def for_pooling(self) -> "Buckets":
        """Such a model never decodes."""
        return self._replace(decodes=(), pooled=min(_MOST_POOLED, self.samples[-1]))

    def calls_for(self, tokens: int, decodes: int) -> list[TextBucket]:
        """The programs that compute a step, in order. All but the last are full.

        A step that would leave its bucket too empty is cut at the edge of the bucket below.
        """
        if decodes == tokens:
            return [_smallest_holding(self.decodes, tokens)]
        calls: list[TextBucket] = []
        while self._should_cut(tokens) and len(calls) < MOST_TEXT_CALLS - 1:
            below = [bucket for bucket in self.mixed if decodes <= bucket.tokens < tokens]
            if not below:
                break
            calls.append(below[-1])
            tokens -= below[-1].tokens
            decodes = 0  # the first call takes them all
        return [*calls, _smallest_holding(self.mixed, tokens)]

    def sample_for(self, rows: int) -> int:
        return next(size for size in self.samples if size >= rows)

    def verify_for(self, decodes: int) -> TextBucket:
        return next(bucket for bucket in self.verifies if bucket.requests >= decodes)

    def _should_cut(self, tokens: int) -> bool:
        if self.cut_from_tokens is None or tokens < self.cut_from_tokens:
            return False
        return _smallest_holding(self.mixed, tokens).tokens > tokens * (1 + _MOST_TOKEN_PADDING)

    def text_layout(self, bucket: TextBucket) -> Layout:
        return text_layout(
            bucket.tokens,
            bucket.requests,
            self.samples[-1],
            self.bands,
            self.has_spans,
            self.has_adapters,
        )

    @property
    def most_patches(self) -> int:
        """In any encoder's call."""
        return max((each.patches[-1] for each in self.encoders.values()), default=0)


def _smallest_holding(buckets: tuple[TextBucket, ...], tokens: int) -> TextBucket:
    return next(bucket for bucket in buckets if bucket.tokens >= tokens)


def _up_to(limit: int, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """The sizes below a limit, and then the limit itself."""
    return (*(size for size in sizes if size < limit), limit)


def choose_buckets(
    *,
    gpu: bool,
    requests: int,
    step_tokens: int,
    crops: Mapping[str, CropSizes],
    experts: bool = False,
    drafts: int = 0,
) -> Buckets:
    """`crops` has the sizes for each encoder.

    With `experts`, no step is cut: padding is routed to none of them, and a second call would read
    nearly all of them again.
    """
    decodes = _up_to(requests, _GPU_DECODES if gpu else _CPU_DECODES)
    mixed = _up_to(max(step_tokens, _MIN_MIXED), _GPU_MIXED if gpu else _CPU_MIXED)
    encoders = {}
    for name, sizes in crops.items():
        choose = _patch_buckets if name == VISION else _clip_buckets
        encoders[name] = CropBuckets(choose(gpu, step_tokens, sizes), sizes.patches_per_row)
    return Buckets(
        tuple(TextBucket(count, count, decode_only=True) for count in decodes),
        tuple(TextBucket(count, min(count, requests), decode_only=False) for count in mixed),
        _up_to(requests, _SAMPLES),
        encoders,
        None if experts else _CUT_FROM_TOKENS,
        _verify_buckets(gpu, requests, step_tokens, drafts) if drafts else (),
        scored=min(_MOST_SCORED, max(1, step_tokens // _TOKENS_A_SCORED_ROW)),
    )


def verify_bucket(requests: int, drafts: int) -> TextBucket:
    return TextBucket(requests * (1 + drafts), requests, decode_only=True, drafts=drafts)


def _verify_buckets(
    gpu: bool, requests: int, step_tokens: int, drafts: int
) -> tuple[TextBucket, ...]:
    usual = _GPU_VERIFIES if gpu else _CPU_VERIFIES
    most = min(requests, step_tokens // (1 + drafts), usual[-1])
    return tuple(verify_bucket(count, drafts) for count in _up_to(most, usual))


def _packed_patches(gpu: bool, step_tokens: int, crops: CropSizes) -> int:
    """No more patches are packed than would fill a step with their embeddings."""
    usual = _GPU_PACKED_PATCHES if gpu else _CPU_PACKED_PATCHES
    return min(crops.most_packed or usual, int(step_tokens * crops.patches_per_row))


def _largest_bucket(packed: int, crops: CropSizes) -> int:
    return max(crops.max_patches, packed // crops.min_patches * crops.min_patches)


def _clip_buckets(gpu: bool, step_tokens: int, crops: CropSizes) -> tuple[int, ...]:
    """A clip has many small crops, which fill most calls. So a few sizes do, by halves."""
    most = _largest_bucket(_packed_patches(gpu, step_tokens, crops), crops)
    grain = math.lcm(_ROW_GRAIN, crops.min_patches)
    halves = [most // parts // grain * grain for parts in (8, 4, 2)]
    return _up_to(most, tuple(size for size in halves if size >= _LEAST_CLIP_PATCHES))


def _patch_buckets(gpu: bool, step_tokens: int, crops: CropSizes) -> tuple[int, ...]:
    packed = _packed_patches(gpu, step_tokens, crops)
    most = _largest_bucket(packed, crops)
    least = packed // 16 if gpu else _CPU_PACKED_PATCHES // 4
    sizes = [crops.min_patches * count for count in _CROP_COUNTS]  # a tower takes whole tiles
    if gpu and crops.min_patches < crops.max_patches:
        # Tiles can be spread over calls that they fill, but an image that is one crop cannot.
        sizes = _close_sizes(least, crops) + [size for size in sizes if size > crops.max_patches]
    return _up_to(most, tuple(size for size in sizes if size >= least))


def _close_sizes(least: int, crops: CropSizes) -> list[int]:
    """Down from the largest crop, the fewest sizes that pad no crop too much."""
    grain = math.lcm(_PATCH_GRAIN, crops.min_patches)
    sizes = [crops.max_patches]
    while sizes[0] > least:
        below = math.ceil(sizes[0] / (1 + _MOST_PATCH_PADDING) / grain) * grain
        if below >= sizes[0]:
            break
        sizes.insert(0, below)
    return sizes
