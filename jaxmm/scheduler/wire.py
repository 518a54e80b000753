"""The int32 buffers that carry a step to the device and its tokens back.

Each is one array, so it costs one transfer. The same layout splits a NumPy array into views for
the host and a traced array into slices for the program, so the two sides cannot disagree.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from jaxmm.ops.sampling_rows import SAMPLING

FROM_DRAFT_LAYER = 2**30  # among a step's token ids: a draft that the device is to make


class Layout:
    """Named arrays laid end to end."""

    def __init__(self, **shapes: tuple[int, ...]) -> None:
        self._fields: dict[str, tuple[slice, tuple[int, ...]]] = {}
        self.size = 0
        for name, shape in shapes.items():
            self._fields[name] = slice(self.size, self.size + math.prod(shape)), shape
            self.size += math.prod(shape)

    def split(self, buffer: Any) -> dict[str, Any]:
        return {name: buffer[span].reshape(shape) for name, (span, shape) in self._fields.items()}


@cache
def text_layout(
    tokens: int, requests: int, max_requests: int, bands: int, has_spans: bool, has_adapters: bool
) -> Layout:
    optional: dict[str, tuple[int, ...]] = {}
    if bands:
        optional["window_slots"] = (bands, tokens)  # as kv_slots
    if has_spans:
        optional["ahead"] = (tokens,)  # how many later tokens are in its span
    if has_adapters:
        optional["adapters"] = (tokens,)  # its adapter's slot, or -1
    return Layout(
        token_ids=(tokens,),  # -1 - slot stands for that slot's last sampled token
        image_rows=(tokens,),  # -1 for text
        positions=(3, tokens),  # the bits of float32, since a video's time may have a fraction
        long_context=(tokens,),  # 1 selects the second rotary table
        kv_slots=(tokens,),  # page * PAGE + offset; -1 for padding
        query_starts=(requests + 1,),
        kv_lengths=(requests,),
        request_slots=(requests,),
        num_decodes=(1,),
        first_row=(1,),  # the place of the call's first token among the step's
        # By sampler row: 1 if its place counts drafts whose verdict only the device has yet.
        unjudged=(max_requests,),
        sampling=(max_requests, SAMPLING.itemsize // 4),
        **optional,
    )


def empty_text(layout: Layout) -> np.ndarray:
    """An upload that is all padding."""
    buffer = np.zeros(layout.size, np.int32)
    out = layout.split(buffer)
    for name in out.keys() & {"kv_slots", "window_slots", "image_rows", "adapters"}:
        out[name][:] = -1
    return buffer


def vision_layout(patches: int, rows: int, has_adapters: bool) -> Layout:
    optional = {"adapters": (1,)} if has_adapters else {}  # one slot for the whole call, or -1
    return Layout(
        places=(patches, 4),
        crops=(2, patches),  # where each patch's crop starts and ends
        windows=(2, patches),  # and its window
        image_rows=(rows,),  # where each embedding goes; -1 for padding
        **optional,
    )
