"""Sends one fixed prompt through chosen programs, and reads its log-probabilities.

Copies of the prompt and of its crop fill each bucket, and they use the far end of each pool. The
reply is fixed too, by banning every other token, so a tie cannot send two routes different ways.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxmm.common.units import PAGE, cdiv
from jaxmm.media.processor import VISION, Crop, text_positions
from jaxmm.outputs.token_rules import token_bits
from jaxmm.runtime.heads.head import NewTokens, Pooled, PromptScores
from jaxmm.runtime.runner import Runner
from jaxmm.scheduler.buckets import Buckets, TextBucket
from jaxmm.scheduler.cache.full_attention import slots_in
from jaxmm.scheduler.prompt import MediaUnit, Prompt
from jaxmm.scheduler.request import Request, Sampling
from jaxmm.scheduler.step import CacheWork, Chunk, PlacedUnit, Step

TEXT = (
    "Look at the picture, and say what it shows. It shows a dark shape with many small bumps on "
    "its edge, against colours that change smoothly from the top to the bottom. "
)
_PROMPT_TOKENS = PAGE + 6  # so that attention crosses from one page to the next
_SHORT_PROMPT_TOKENS = 40  # for a context of one page
_REPLY_TOKENS = 3
_FIRST_EMBEDDING = 8  # its place in the prompt
_MOST_EMBEDDINGS = 24
_LIKELIEST = 5
_POOLED_VALUES = 64


class Route(NamedTuple):
    """The programs that one run of the prompt goes through."""

    encoder: str | None
    patches: int  # its bucket
    prefill: TextBucket
    decode: TextBucket  # which may be a mixed one, or one for drafts
    copies: int
    scores: bool = False  # whether the reply's first token is read as a prompt's would be


class Probe:
    def __init__(
        self, runner: Runner, crops: Mapping[str, Crop], text_ids: Sequence[int], max_model_len: int
    ) -> None:
        self._runner = runner
        self._buckets = runner.buckets
        self._crops = crops
        self._length = _PROMPT_TOKENS if max_model_len > PAGE else _SHORT_PROMPT_TOKENS
        ids = np.resize(text_ids, self._length + _REPLY_TOKENS) % runner.vocab
        self._prompt_ids = ids[: self._length].tolist()
        self._reply_ids = ids[self._length :].tolist()
        paging = runner.limits.paging
        self._tables = paging.has_full_layers + paging.bands
        self._pages_each = self._tables * cdiv(self._length, PAGE)

    def groups(self) -> list[list[Route]]:
        """Every bucket is on a route. The routes of a group should agree with its first."""
        buckets = self._buckets
        plain = Route(None, 0, buckets.mixed[0], (buckets.decodes or buckets.mixed)[0], copies=1)
        by_encoder = {
            name: [
                plain._replace(encoder=name, patches=patches)
                for patches in buckets.encoders[name].patches
                if patches >= len(crop.pixels)
            ]
            for name, crop in self._crops.items()
        }
        # The text programs are compared on the prompt with an image, if the model takes any.
        main = by_encoder.get(VISION) or [plain]
        others = [routes for name, routes in by_encoder.items() if name != VISION and routes]
        return [main + list(self._text_routes(main[0])), *others]

    def programs(self, route: Route) -> list[str]:
        names = [f"{route.encoder}_{route.patches}"] if route.encoder else []
        names += [route.prefill.name, route.decode.name]
        if self._buckets.pooled:
            return [*dict.fromkeys(names), f"pool_{self._buckets.pooled}"]
        sampled = [len(batch) for batch in self._prefill_batches(route)]
        if not route.decode.drafts:
            sampled.append(route.copies)
        names += [f"sample_{self._buckets.sample_for(rows)}" for rows in sampled]
        if route.scores:
            names.append(f"score_{self._buckets.scored}")
        return list(dict.fromkeys(names))

    def run(self, route: Route) -> np.ndarray:
        """float32[copies, reply tokens, values]: that of the reply's token, then the highest."""
        runner = self._runner.with_buckets(self._only(route))
        images = [self._image(route.encoder, route.patches)] if route.encoder else []
        requests = [self._request(images) for _ in range(route.copies)]
        ids = self._prompt_ids + self._reply_ids
        first = []
        encodes = images
        for slots in self._prefill_batches(route):
            for start in range(0, self._length, route.prefill.tokens):
                end = min(start + route.prefill.tokens, self._length)
                samples = end == self._length
                scored = ids[start + 1 : end + 1] if route.scores and samples else []
                step = Step(
                    chunks=[
                        Chunk(requests[slot], start, ids[start:end], images, samples, scored)
                        for slot in slots
                    ],
                    slots=slots,
                    lengths=[end] * len(slots),
                    cache=self._cache_work(slots, start, end),
                    encodes=encodes,
                )
                first += self._values(runner, step, self._reply_ids[0])
                encodes = []

        if self._buckets.pooled:
            return np.stack(first)[:, None]
        by_token = [first]
        slots = range(route.copies)
        for start, token in enumerate(self._reply_ids[1:], self._length):
            # The draft is always wrong, as it is banned.
            drafts = [(token + 1) % runner.vocab] if route.decode.drafts else []
            end = start + 1 + len(drafts)
            step = Step(
                decodes=requests,
                drafts=dict.fromkeys(requests, drafts) if drafts else {},
                slots=slots,
                lengths=[end] * len(slots),
                cache=self._cache_work(slots, start, end),
            )
            by_token.append(self._values(runner, step, token))
        return np.stack(by_token, axis=1)

    def _text_routes(self, first: Route) -> Iterator[Route]:
        buckets = self._buckets
        most = self._runner.limits.pages // self._pages_each
        if not buckets.pooled:
            yield first._replace(scores=True)
        for bucket in buckets.mixed:
            copies = min(self._prefilled_at_once(bucket), most)
            yield first._replace(prefill=bucket, decode=bucket, copies=copies)
        for bucket in buckets.decodes[1:] + buckets.verifies:
            copies = min(bucket.requests, most)
            yield first._replace(prefill=buckets.mixed[-1], decode=bucket, copies=copies)

    def _prefilled_at_once(self, bucket: TextBucket) -> int:
        return max(1, min(bucket.tokens // self._length, bucket.requests))

    def _prefill_batches(self, route: Route) -> list[range]:
        size = self._prefilled_at_once(route.prefill)
        return [range(route.copies)[first : first + size] for first in range(0, route.copies, size)]

    def _only(self, route: Route) -> Buckets:
        encoders = {}
        if route.encoder:
            own = self._buckets.encoders[route.encoder]
            encoders[route.encoder] = own._replace(patches=(route.patches,))
        return self._buckets._replace(
            mixed=(route.prefill,),
            decodes=(route.decode,),
            verifies=(route.decode,),
            encoders=encoders,
        )

    def _image(self, encoder: str, patches: int) -> PlacedUnit:
        """The prompt's embeddings are taken from copies all along the bucket."""
        crop = self._crops[encoder]
        pool_rows = self._runner.limits.image_rows
        rows_each = len(crop.pixels) // self._buckets.encoders[encoder].patches_per_row
        copies = min(patches // len(crop.pixels), pool_rows // rows_each)
        embeddings = min(rows_each, _MOST_EMBEDDINGS)
        from_copy = np.linspace(0, copies - 1, embeddings, dtype=int)
        from_row = np.linspace(0, rows_each - 1, embeddings, dtype=int)
        order = from_copy * rows_each + from_row
        indices = _FIRST_EMBEDDING + np.arange(embeddings)
        rows = copies * rows_each
        image = MediaUnit(b"", [crop] * copies, indices, order, rows, encoder=encoder)
        return PlacedUnit(image, np.arange(pool_rows - rows, pool_rows))

    def _request(self, images: list[PlacedUnit]) -> Request:
        positions = text_positions(self._length)
        prompt = Prompt(self._prompt_ids, positions, [placed.image for placed in images])
        sampling = Sampling(top_logprobs=_LIKELIEST)
        return Request(prompt, self._length + _REPLY_TOKENS, sampling, score_tops=_LIKELIEST)

    def _cache_work(self, slots: range, start: int, end: int) -> CacheWork:
        """Each copy's tokens from `start` to `end` go to pages of its own."""
        pages = range(self._runner.limits.pages)[::-1]
        by_table = []
        for table in range(self._tables):
            own = (pages[n * self._pages_each + table :: self._tables] for n in slots)
            by_table.append(np.concatenate([slots_in(each, start, end) for each in own]))
        bands = self._runner.limits.paging.bands
        return CacheWork(by_table[0], window_slots=np.stack(by_table[-bands:]) if bands else None)

    def _values(self, runner: Runner, step: Step, token: int) -> list[np.ndarray]:
        """Runs a step in which every request that samples takes `token`."""
        bans = dict.fromkeys(range(len(step.sampling)), ~token_bits([token], runner.vocab))
        runner.prepare(step)
        launched = runner.compute(step, lambda: bans)
        launched.wait()
        readings = launched.read()
        if runner.buckets.pooled:
            return [row for each in readings if isinstance(each, Pooled) for row in _pooled(each)]
        rows: dict[Request, np.void] = {}
        for reading in readings:
            if isinstance(reading, NewTokens):
                for request, row in zip(reading.requests, reading.sampled, strict=True):
                    rows.setdefault(request, row)
            elif isinstance(
                reading, PromptScores
            ):  # the last score of the one copy is that of `token`
                rows[step.sampling[0]] = reading.sampled[-1]
        return [row["logprobs"][: 1 + _LIKELIEST] for row in rows.values()]


def _pooled(reading: Pooled) -> Iterator[np.ndarray]:
    """The first values of each whole prompt, at a scale like that of log-probabilities."""
    for chunk, row in zip(reading.chunks, reading.values, strict=False):
        if chunk.samples:
            yield row[:_POOLED_VALUES] / max(1, np.sqrt(np.mean(row**2)))
