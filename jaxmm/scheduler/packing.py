"""Writes a step's tokens into the fixed-size buffers that the decoder's programs take."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from jaxmm.ops.sampling_rows import COLUMNS, NO_SLOT, SAMPLING
from jaxmm.scheduler.buckets import Buckets, TextBucket
from jaxmm.scheduler.step import Chunk, Step
from jaxmm.scheduler.wire import empty_text


class TextCall(NamedTuple):
    bucket: TextBucket
    buffer: np.ndarray


class TextPacker:
    """Most steps only move the last one's decodes on, so it keeps that step's buffer."""

    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets
        # The slots and the call of the latest step of plain decodes. Its requests would keep their
        # pixels alive for as long as the engine is idle.
        self._last: tuple[Sequence[int], TextCall] | None = None

    def pack(self, step: Step) -> list[TextCall]:
        if step.chunks or step.drafts or step.unjudged:
            self._last = None
            return pack_text(step, self._buckets)
        # A slot changes its request, and a request its rotary table, only in a step with a chunk.
        if self._last and step.slots == self._last[0]:
            call = self._moved_on(self._last[1], step)
        else:
            [call] = pack_text(step, self._buckets)
        self._last = step.slots, call
        return [call]

    def _moved_on(self, last: TextCall, step: Step) -> TextCall:
        buffer = last.buffer.copy()  # the device may still be reading the other
        out = self._buckets.text_layout(last.bucket).split(buffer)
        count = len(step.decodes)
        gained = np.array(step.lengths, np.int32) - out["kv_lengths"][:count]
        out["kv_lengths"][:count] += gained
        out["positions"].view(np.float32)[:, :count] += gained
        out["sampling"][:count, COLUMNS["position"]] += gained
        out["kv_slots"][:count] = step.cache.kv_slots
        if step.cache.window_slots is not None:
            out["window_slots"][:, :count] = step.cache.window_slots
        return TextCall(last.bucket, buffer)


def pack_text(step: Step, buckets: Buckets) -> list[TextCall]:
    """The step's tokens are laid end to end, and each call takes the next run of them."""
    counts = [1 + len(step.drafts.get(request, ())) for request in step.decodes]
    counts += [len(chunk.token_ids) for chunk in step.chunks]
    ends = np.cumsum(counts)
    by_token = _by_token(step, np.array(counts))
    if step.cache.window_slots is not None:
        by_token["window_slots"] = step.cache.window_slots
    if buckets.has_spans:
        by_token["ahead"] = _ahead(step)
    if buckets.has_adapters:
        slots = [step.cache.slot_of(request.adapter) for request in step.requests]
        by_token["adapters"] = np.repeat(slots, counts)
    sampling = _sampling_rows(step, ends, buckets.samples[-1])

    calls = []
    first = 0
    for bucket in _buckets_for(step, buckets, by_token.get("ahead")):
        last = min(first + bucket.tokens, step.tokens)
        layout = buckets.text_layout(bucket)
        buffer = empty_text(layout)
        out = layout.split(buffer)
        for name, values in by_token.items():
            out[name][..., : last - first] = values[..., first:last]

        # The requests that have a token in this call, of which the last may go on in the next.
        members = slice(bisect_right(ends, first), bisect_left(ends, last) + 1)
        cut_ends = np.minimum(ends[members], last)
        count = len(cut_ends)
        out["query_starts"][1:] = last - first
        out["query_starts"][1 : count + 1] = cut_ends - first
        out["kv_lengths"][:count] = step.lengths[members] - (ends[members] - cut_ends)
        out["request_slots"][:count] = step.slots[members]
        out["num_decodes"][:] = len(step.decodes) if first == 0 else 0  # all are in the first
        out["first_row"][:] = first
        out["sampling"][:] = sampling
        if step.unjudged:
            out["unjudged"][: len(step.decodes)] = [each in step.unjudged for each in step.decodes]
        calls.append(TextCall(bucket, buffer))
        first = last
    return calls


def _buckets_for(step: Step, buckets: Buckets, ahead: np.ndarray | None) -> list[TextBucket]:
    if step.drafts:
        return [buckets.verify_for(len(step.decodes))]
    calls = buckets.calls_for(step.tokens, len(step.decodes))
    cuts = accumulate(bucket.tokens for bucket in calls[:-1])
    if ahead is not None and any(ahead[cut - 1] for cut in cuts):
        return buckets._replace(cut_from_tokens=None).calls_for(step.tokens, len(step.decodes))
    return calls


def _ahead(step: Step) -> np.ndarray:
    """For each token, how many later ones are in its span. A chunk holds each span whole."""
    ahead = np.zeros(step.tokens, np.int32)
    first = len(step.decodes)  # a step with chunks has no drafts
    for chunk in step.chunks:
        for image, _ in chunk.images:
            if image.is_span:
                rows = slice(first + image.start - chunk.start, first + image.end - chunk.start)
                ahead[rows] = np.arange(image.end - image.start)[::-1]
        first += len(chunk.token_ids)
    return ahead


def _by_token(step: Step, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Those of the upload's arrays whose last axis is the tokens."""
    requests = step.requests
    ends = np.cumsum(counts)
    starts = ends - counts
    indices = np.repeat(step.lengths - ends, counts) + np.arange(step.tokens)
    shifts = np.repeat([request.position_shift for request in requests], counts)
    positions = np.tile((indices + shifts).astype(np.float32), (3, 1))
    # The host may not have read a decode's last token yet, but its slot on the device has it.
    token_ids = np.repeat(-1 - np.array(step.slots), counts)
    image_rows = np.full(step.tokens, -1)
    long_context = np.zeros(step.tokens, int)
    if step.cache.long_context:
        long_context = np.repeat([each in step.cache.long_context for each in requests], counts)

    if step.drafts:
        for request, start, end in zip(step.decodes, starts, ends, strict=True):
            token_ids[start + 1 : end] = step.drafts.get(request, ())
    for chunk, start in zip(step.chunks, starts[len(step.decodes) :], strict=True):
        rows = slice(start, start + len(chunk.token_ids))
        token_ids[rows] = chunk.token_ids
        _write_prompt(chunk, positions[:, rows], image_rows[rows])
    return {
        "token_ids": token_ids,
        "image_rows": image_rows,
        "positions": positions.view(np.int32),
        "long_context": long_context,
        "kv_slots": step.cache.kv_slots,
    }


def _write_prompt(chunk: Chunk, positions: np.ndarray, image_rows: np.ndarray) -> None:
    """After a preemption a chunk may run on from the prompt into the output."""
    in_prompt = chunk.request.prompt.positions[:, chunk.start : chunk.end]
    positions[:, : in_prompt.shape[1]] = in_prompt
    for image, pool_rows in chunk.images:
        inside = slice(*np.searchsorted(image.indices, (chunk.start, chunk.end)))
        image_rows[image.indices[inside] - chunk.start] = pool_rows[image.order[inside]]


def _sampling_rows(step: Step, ends: np.ndarray, size: int) -> np.ndarray:
    """The sampler's table. It goes up with the decoder's upload, which spares a transfer."""
    requests = step.sampling
    count = len(requests)
    table = blank_rows(size)
    rows = table[:count]
    rows[:] = np.frombuffer(b"".join([request.sampling_row for request in requests]), SAMPLING)
    rows["row"] = ends[:count] - 1
    rows["slot"] = step.slots[:count]
    rows["position"] += np.array(step.lengths[:count], np.int32)
    return table.view(np.int32).reshape(size, -1)


def blank_rows(count: int) -> np.ndarray:
    """Rows of `SAMPLING` that are all padding."""
    table = np.zeros(count, SAMPLING)
    table["slot"] = NO_SLOT
    table["top_p"] = 1
    return table
