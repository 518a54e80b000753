"""The sizes and features within which the scheduler works."""

from typing import NamedTuple

from jaxmm.ops.paging import Paging
from jaxmm.scheduler.drafter import Drafting


class SchedulerLimits(NamedTuple):
    requests: int  # at most `step_tokens`
    step_tokens: int
    step_patches: int  # a step's first image is encoded even if it is larger
    pages: int  # enough for the longest request
    image_rows: int  # enough for the largest image
    prefix_caching: bool = True
    short_context: int | None = None  # past this length a request changes its rotary table
    snapshots: int = 0  # of recurrent state; a model that has such state needs them for any hit
    drafting: Drafting | None = None
    adapter_slots: int = 0
    paging: Paging = Paging()
    least_chunk: int = 1  # for which a request's window must have room; it holds any span
