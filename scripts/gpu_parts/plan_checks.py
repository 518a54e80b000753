"""Whether an engine has kept to its memory plan.

The pool is all but full by design, so its peak can hardly pass the plan. When the plan is wrong, an
allocation fails instead, and the engine recovers: at start-up it lowers the KV cache, and later it
rebuilds its pools or packs fewer patches. A user may never notice. Here each is a failure.
"""

import jax

from gpu_parts.run import Finding
from jaxmm.memory.target import ALLOCATOR_BYTES

LOWERED = "The KV cache was lowered"  # how the plan's note of that begins


def started(plan, seconds):
    figures = {"what": "start-up", "seconds": seconds, "plan": plan.to_dict()}
    return Finding(f"  started in {seconds:.0f} s, {len(plan.programs)} programs", figures)


def after_start(plan):
    lowered = next((note for note in plan.notes if note.startswith(LOWERED)), None)
    line = f"  KV cache: {plan.kv_cache_tokens:,} tokens"
    yield Finding(line, {"what": "KV cache", "tokens": plan.kv_cache_tokens}, lowered)
    live = sum(array.nbytes for array in jax.live_arrays())
    yield at_most("bytes of live arrays", live, plan.resident_bytes)


def after_load(plan, before, after, allocator):
    """`before` and `after` are the engine's stats. `allocator` is the GPU's, or None on a CPU."""
    yield at_most("rebuilds", after.rebuilds, 0)
    cut = before.vision_batch_patches - after.vision_batch_patches
    yield at_most("patches cut from the vision batch", cut, 0)
    yield at_most("compilations after start-up", after.compilations_after_ready, 0)
    if allocator:
        # The plan's reserve has this much for the allocator's rounding.
        planned = plan.peak_bytes + ALLOCATOR_BYTES
        yield at_most("peak bytes in XLA's pool", allocator["peak_bytes_in_use"], planned)


def at_most(what, measured, planned):
    failure = f"{measured - planned:,} over the plan" if measured > planned else None
    line = f"  {what}: {measured:,}, and the plan allows {planned:,}"
    return Finding(line, {"what": what, "measured": measured, "planned": planned}, failure)
