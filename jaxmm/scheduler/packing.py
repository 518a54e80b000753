"""Writes a scheduled step into the fixed-size buffers that the compiled programs take."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from jaxmm.common.units import PAGE, cdiv
from jaxmm.media.processor import Crop
from jaxmm.ops.sampling_rows import COLUMNS, MAX_COUNT, NO_SLOT, SAMPLING, SCORING_SLOT
from jaxmm.scheduler.buckets import Buckets, CropBuckets, TextBucket
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.scheduler import Chunk, PlacedUnit, Score, Step
from jaxmm.scheduler.wire import HISTORY


class TextCall(NamedTuple):
    bucket: TextBucket
    buffer: np.ndarray


class PackedText(NamedTuple):
    calls: list[TextCall]
    sampling: list[Request]  # in the order of the sampler's rows
    is_plain: bool = True  # it has only decodes, with no drafts in it or unjudged before it


class PlacedCrop(NamedTuple):
    crop: Crop
    rows: np.ndarray  # of the image pool
    digest: bytes  # of its image


class VisionCall(NamedTuple):
    crops: int  # how many it took
    pixels: np.ndarray
    buffer: np.ndarray


class TextPacker:
    """Packs every step, in order. Most steps only move the last one's decodes on by a token."""

    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets
        self._last: PackedText | None = None  # if it was plain

    def pack(self, step: Step) -> PackedText:
        only_decodes = step.tokens == len(step.decodes)
        if self._last and only_decodes and step.decodes == self._last.sampling:
            packed = self._advanced(self._last)
        else:
            packed = pack_text(step, self._buckets)
        self._last = packed if packed.is_plain else None
        return packed

    def _advanced(self, last: PackedText) -> PackedText:
        [(bucket, last_buffer)] = last.calls
        buffer = last_buffer.copy()  # the device may still be reading the other
        out = self._buckets.text_layout(bucket).split(buffer)
        count = len(last.sampling)
        out["kv_lengths"][:count] += 1
        _positions(out)[:, :count] += 1
        out["sampling"][:count, COLUMNS["position"]] += 1
        kv_slots = out["kv_slots"][:count]
        kv_slots += 1
        for row in (kv_slots % PAGE == 0).nonzero()[0].tolist():
            kv_slots[row] = last.sampling[row].pages[-1] * PAGE
        return PackedText([TextCall(bucket, buffer)], last.sampling)


class _Decodes(NamedTuple):
    """Each has its last token, which the device holds, and then its drafts."""

    requests: list[Request]
    counts: np.ndarray  # of each one's tokens
    drafts: list[int]  # end to end

    @classmethod
    def of(cls, step: Step) -> "_Decodes":
        drafts = [step.drafts.get(request, ()) for request in step.decodes]
        counts = 1 + np.fromiter(map(len, drafts), int)
        return cls(step.decodes, counts, list(chain.from_iterable(drafts)))

    @property
    def tokens(self) -> int:
        return len(self.requests) + len(self.drafts)

    def unjudged(self) -> np.ndarray:
        """Whether the step before had drafts for each, and the host has not read it."""
        return np.array([request.unread for request in self.requests], int) > self.counts + 1


def pack_text(step: Step, buckets: Buckets) -> PackedText:
    """Each call has the whole step's sampler rows, and fills those whose last token it computes."""
    decodes = _Decodes.of(step)
    sampling = step.decodes + [chunk.request for chunk in step.chunks if chunk.samples]
    ends = np.cumsum(decodes.counts.tolist() + [chunk.end - chunk.start for chunk in step.chunks])
    # Only the newest request can be short of its last token.
    last_rows = np.append(ends[: len(sampling)] - 1, [score.row for score in step.scores]).astype(
        int
    )
    unjudged = decodes.unjudged()

    calls = []
    later_chunks = step.chunks
    for bucket in _buckets_for(step, buckets):
        chunks, later_chunks = _cut_chunks(later_chunks, bucket.tokens - decodes.tokens)
        layout = buckets.text_layout(bucket)
        buffer = np.zeros(layout.size, np.int32)
        out = layout.split(buffer)
        _write_tokens(decodes, chunks, out)
        is_here = (last_rows >= 0) & (last_rows < bucket.tokens)
        _write_sampling(sampling, step.scores, np.where(is_here, last_rows, -1), out)
        out["unjudged"][: len(unjudged)] = unjudged
        calls.append(TextCall(bucket, buffer))
        decodes = _Decodes([], np.empty(0, int), [])  # the first call takes them all
        last_rows = last_rows - bucket.tokens
    return PackedText(calls, sampling, step.tokens == len(step.decodes) and not unjudged.any())


def _buckets_for(step: Step, buckets: Buckets) -> list[TextBucket]:
    if step.drafts:
        return [buckets.verify_for(len(step.decodes))]
    return buckets.calls_for(step.tokens, len(step.decodes))


def _cut_chunks(chunks: list[Chunk], room: int) -> tuple[list[Chunk], list[Chunk]]:
    """The first `room` tokens of these chunks, and the rest."""
    for index, chunk in enumerate(chunks):
        if room == 0:
            return chunks[:index], chunks[index:]
        if chunk.end - chunk.start > room:
            edge = chunk.start + room
            first = [*chunks[:index], chunk._replace(end=edge)]
            return first, [chunk._replace(start=edge), *chunks[index + 1 :]]
        room -= chunk.end - chunk.start
    return chunks, []


def _write_tokens(decodes: _Decodes, chunks: list[Chunk], out: dict[str, np.ndarray]) -> None:
    requests = decodes.requests + [chunk.request for chunk in chunks]
    ends = np.cumsum(decodes.counts.tolist() + [chunk.end - chunk.start for chunk in chunks])
    lengths = [request.computed for request in decodes.requests] + [chunk.end for chunk in chunks]
    out["image_rows"][:] = -1
    out["kv_slots"][:] = -1
    out["query_starts"][1:] = ends[-1]
    out["query_starts"][1 : len(ends) + 1] = ends
    out["kv_lengths"][: len(requests)] = lengths
    out["request_slots"][: len(requests)] = [request.slot for request in requests]
    out["num_decodes"][:] = len(decodes.requests)
    _write_decodes(decodes, out)
    for chunk, end in zip(chunks, ends[len(decodes.requests) :], strict=True):
        _write_prefill(chunk, end, out)


def _positions(out: dict[str, np.ndarray]) -> np.ndarray:
    return out["positions"].view(np.float32)


def _write_sampling(
    requests: list[Request], scores: list[Score], last_rows: np.ndarray, out: dict[str, np.ndarray]
) -> None:
    table = out["sampling"].view(SAMPLING)[:, 0]
    table["slot"] = NO_SLOT
    table["top_p"] = 1
    rows = table[: len(requests)]
    rows[:] = np.frombuffer(b"".join([request.sampling_row for request in requests]), SAMPLING)
    rows["slot"] = [request.slot for request in requests]
    rows["position"] += np.array([request.computed for request in requests], np.int32)
    scoring = table[len(requests) : len(last_rows)]
    scoring[:] = np.frombuffer(b"".join([score.request.scoring_row for score in scores]), SAMPLING)
    scoring["slot"] = SCORING_SLOT
    table["row"][: len(last_rows)] = last_rows


def _write_decodes(decodes: _Decodes, out: dict[str, np.ndarray]) -> None:
    requests = decodes.requests
    rows = np.arange(decodes.tokens)
    owners = np.repeat(np.arange(len(requests)), decodes.counts)
    indices = (out["kv_lengths"] - out["query_starts"][1:])[owners] + rows
    # The host may not have read the last token yet, but the device has it.
    out["token_ids"][rows] = -1 - out["request_slots"][owners]
    out["token_ids"][rows[rows > out["query_starts"][owners]]] = decodes.drafts
    shifts = np.array([request.position_shift for request in requests])
    _positions(out)[:, rows] = indices + shifts[owners]
    out["long_context"][rows] = np.array([request.long_context for request in requests])[owners]
    pages = np.array([request.pages[-1] for request in requests])
    out["kv_slots"][rows] = pages[owners] * PAGE + indices % PAGE


def _write_prefill(chunk: Chunk, end_row: int, out: dict[str, np.ndarray]) -> None:
    request, start, end, images, _ = chunk
    rows = slice(end_row - (end - start), end_row)
    indices = np.arange(start, end)
    out["token_ids"][rows] = request.token_ids[start:end]
    out["long_context"][rows] = request.long_context
    pages = np.array(request.pages[start // PAGE : cdiv(end, PAGE)])
    out["kv_slots"][rows] = pages[indices // PAGE - start // PAGE] * PAGE + indices % PAGE
    # After a preemption the chunk may run on from the prompt into the output.
    positions = _positions(out)[:, rows]
    in_prompt = request.prompt.positions[:, start:end]
    positions[:] = indices + request.position_shift
    positions[:, : in_prompt.shape[1]] = in_prompt
    for image, pool_rows in images:
        inside = slice(*np.searchsorted(image.indices, (start, end)))
        out["image_rows"][rows][image.indices[inside] - start] = pool_rows[image.order[inside]]


def pack_history(request: Request, vocab: int) -> tuple[np.ndarray, np.ndarray]:
    """What the penalties need to know of a request's tokens so far, and its biases."""
    ids = np.array(request.token_ids)
    counts = 2 * np.bincount(ids[request.prompt_length :], minlength=vocab)[:vocab]
    counts[ids[: request.prompt_length].clip(max=vocab - 1)] |= 1
    biases = dict(request.sampling.biases)
    buffer = np.full(HISTORY.size, -1, np.int32)
    out = HISTORY.split(buffer)
    out["slot"][:] = request.slot
    out["biases"][0, : len(biases)] = list(biases)
    out["biases"][1, : len(biases)].view(np.float32)[:] = list(biases.values())
    return counts.clip(max=MAX_COUNT).astype(np.uint16), buffer


def placed_crops(images: list[PlacedUnit], buckets: CropBuckets) -> list[PlacedCrop]:
    """Each crop of these images, with its own share of its image's rows."""
    placed = []
    for image, rows in images:
        start = 0
        for crop in image.crops:
            end = start + len(crop.pixels) // buckets.patches_per_row
            placed.append(PlacedCrop(crop, rows[start:end], image.digest))
            start = end
    return placed


def pack_vision(waiting: list[PlacedCrop], buckets: CropBuckets, most_patches: int) -> VisionCall:
    """Packs the first crops, whichever image they are from, into a large call that pads little."""
    size, count = buckets.call([len(each.crop.pixels) for each in waiting], most_patches)
    crops = [placed.crop for placed in waiting[:count]]
    rows = np.concatenate([placed.rows for placed in waiting[:count]])
    live = sum(len(crop.pixels) for crop in crops)

    pixels = np.zeros((size, crops[0].pixels.shape[1]), crops[0].pixels.dtype)
    np.concatenate([crop.pixels for crop in crops], out=pixels[:live])
    layout = buckets.layout(size)
    buffer = np.zeros(layout.size, np.int32)
    out = layout.split(buffer)
    np.concatenate([crop.places for crop in crops], out=out["places"][:live])
    _write_segments(np.array([len(crop.pixels) for crop in crops]), out["crops"])
    _write_segments(np.concatenate([crop.windows for crop in crops]), out["windows"])
    out["image_rows"][: len(rows)] = rows
    out["image_rows"][len(rows) :] = -1
    return VisionCall(count, pixels, buffer)


def _write_segments(lengths: np.ndarray, out: np.ndarray) -> None:
    """Gives each patch the start and the end of its segment. Padding gets an empty one."""
    ends = np.cumsum(lengths)
    live = ends[-1]
    out[:, :live] = np.repeat([ends - lengths, ends], lengths, axis=1)
    out[:, live:] = live
