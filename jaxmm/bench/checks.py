"""Checks each back end's version of each operation against the reference."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from jaxmm.bench.machine import Machine
from jaxmm.pallas.kernel import Site
from jaxmm.tuning.cases import cases_for
from jaxmm.tuning.child import Child, ChildError
from jaxmm.tuning.trial import run_trial

# The shapes of a 7B Qwen-VL, then of experts and the delta rule, with fewer heads.
_SITES = [
    Site("vit_attention", "bfloat16", 80, heads=2),
    Site("prefill_attention", "bfloat16", 128, heads=2, group=7),
    Site("decode_attention", "bfloat16", 128, heads=2, group=7),
    Site("rotary_kv_write", "bfloat16", 128, heads=2, group=7),
    Site("rms_norm", "bfloat16", 3584),
    Site("layer_norm", "bfloat16", 1280),
    Site("gelu", "bfloat16", 5120),
    Site("gated_silu", "bfloat16", 3420),
    Site("grouped_product", "bfloat16", 768, heads=8, group=2, outputs=256),
    Site("delta_prefill", "bfloat16", 128, heads=1, group=2, outputs=128),
    Site("delta_decode", "bfloat16", 128, heads=1, group=2, outputs=128),
]


def check_kernels(child: Child, machine: Machine) -> Iterator[dict[str, Any]]:
    """One row for each kernel, as soon as it is known."""
    for site in _SITES:
        for choice in machine.choices(site, all_tiles=False):
            row: dict[str, Any] = {"op": site.op, "backend": choice.backend}
            trials = (
                partial(run_trial, case, choice, machine.chip)
                for case in cases_for(site, tiny=not machine.gpu)
            )
            try:
                error = max(child.call(trial).error for trial in trials)
                yield {**row, "error": error, "failure": None}
            except ChildError as failure:
                yield {**row, "error": None, "failure": str(failure)}
