"""Checks each back end's version of each operation against the reference."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from jaxmm.bench.machine import Machine
from jaxmm.isolation.children import ChildError
from jaxmm.ops.backends import Choice
from jaxmm.ops.handover import MOST_RUNS
from jaxmm.ops.kernel import Chip, Site
from jaxmm.ops.samples import USUAL_FORMATS
from jaxmm.tuning.cases import Case, cases_for
from jaxmm.tuning.child import TrialProcess
from jaxmm.tuning.trial import TrialTiming, prepare, run_trial

_PRODUCT = Site("scaled_product", "bfloat16", 1024, outputs=256)
_EXPERTS = Site("grouped_product", "bfloat16", 768, heads=8, group=2, outputs=256)
# Real models' shapes, with fewer heads. Those that rely most on the hardware come first.
SITES = [
    Site("vit_attention", "bfloat16", 80, heads=2),
    Site("prefill_attention", "bfloat16", 128, heads=2, group=7),
    Site("decode_attention", "bfloat16", 128, heads=2, group=7),
    # FP8 KV, and quantised weights: each layout for a few rows, and some for many and for experts.
    Site("rotary_kv_write", "bfloat16", 128, heads=2, group=4, fp8_kv=True),
    Site("prefill_attention", "bfloat16", 128, heads=2, group=4, fp8_kv=True),
    Site("decode_attention", "bfloat16", 128, heads=2, group=4, fp8_kv=True),
    *(_PRODUCT._replace(weights=weights, few_rows=True) for weights in USUAL_FORMATS.values()),
    _PRODUCT._replace(weights=USUAL_FORMATS["fp8 blocks"]),
    _PRODUCT._replace(weights=USUAL_FORMATS["int4"]),
    _EXPERTS._replace(weights=USUAL_FORMATS["fp8 blocks"]),
    _EXPERTS._replace(weights=USUAL_FORMATS["int4"], few_rows=True),
    Site("rms_norm", "bfloat16", 4096, terms=MOST_RUNS, fp8_result="only"),
    Site("gated_silu", "bfloat16", 12288, fp8_result="only"),
    # The rest of a 7B Qwen-VL, then experts and the delta rule.
    Site("rotary_kv_write", "bfloat16", 128, heads=2, group=7),
    Site("rms_norm", "bfloat16", 3584),
    Site("layer_norm", "bfloat16", 1280),
    Site("gelu", "bfloat16", 5120),
    Site("gated_silu", "bfloat16", 3420),
    Site("router_norm", "bfloat16", 2048, outputs=32, shared_expert=True),
    Site("route", "float32", 128, group=8, normalised=True),
    _EXPERTS._replace(gated=True),
    Site("rms_norm", "bfloat16", 2048, terms=8, has_shares=True, shared_expert=True),
    Site("delta_conv", "bfloat16", 512, heads=2, group=2, outputs=4),
    Site("delta_prefill", "bfloat16", 128, heads=1, group=2, outputs=128),
    Site("delta_decode", "bfloat16", 128, heads=1, group=2, outputs=128),
    Site("add_low_rank", "bfloat16", 4096, heads=4, group=48, outputs=1024),
    Site("sample", "float32", 4999),
    # Qwen3.5's variants: a quarter of each head rotates, and its norms' weights are float32.
    Site(
        "rotary_kv_write",
        "bfloat16",
        256,
        heads=2,
        group=4,
        qk_norm=True,
        rotary_half=32,
        weight_dtype="float32",
    ),
    Site("rms_norm", "bfloat16", 2048, residual=False, weight_dtype="float32"),
    # Gemma 4's variants.
    Site("rotary_kv_write", "bfloat16", 512, 2, 8, qk_norm=True, norm_values=True, kv_members=1),
    Site("rms_norm", "bfloat16", 5376, is_normed=True, has_gain=True),
    Site("gated_gelu", "bfloat16", 2112),
    # Gemma 4's attention: its windowed layers, where images attend both ways, and its full ones.
    Site("prefill_attention", "bfloat16", 256, heads=2, group=2, window=1024, looks_ahead=True),
    Site("decode_attention", "bfloat16", 256, heads=2, group=2, window=1024),
    Site("prefill_attention", "bfloat16", 512, heads=1, group=4),
    Site("decode_attention", "bfloat16", 512, heads=1, group=4),
    # Decodes with three drafts.
    Site("decode_attention", "bfloat16", 128, heads=2, group=16, drafts=3),
    Site("delta_verify", "bfloat16", 128, heads=1, group=2, outputs=128),
]


def check_kernels(child: TrialProcess, machine: Machine) -> Iterator[dict[str, Any]]:
    """One row for each kernel, as soon as it is known."""
    for site in SITES:
        yield from check_site(child, machine, site)


def check_site(child: TrialProcess, machine: Machine, site: Site) -> list[dict[str, Any]]:
    """One row for each back end. They take each case in turn, and so share its reference."""
    choices = machine.choices(site, all_tiles=False)
    errors = dict.fromkeys(choices, 0.0)
    failures: dict[Choice, str] = {}
    for case in cases_for(site, tiny=not machine.gpu):
        for choice in choices:
            if choice in failures:
                continue
            try:
                error = try_kernel(child, case, choice, machine.chip).error
                errors[choice] = max(errors[choice], error)
            except ChildError as failure:
                failures[choice] = str(failure)
    return [
        {
            "op": site.op,
            "width": site.width,
            "backend": choice.backend,
            "variant": variant(site),
            "error": None if choice in failures else errors[choice],
            "failure": failures.get(choice),
        }
        for choice in choices
    ]


def variant(site: Site) -> str:
    if site.weights:
        return next(name for name, weights in USUAL_FORMATS.items() if weights == site.weights)
    if site.drafts:
        return "drafts"
    if site.window:
        return "window"
    if site.op.endswith("attention") and site.width == 512:
        return "head 512"
    if site.fp8_result:
        return "fp8 result"
    if site.terms:
        return "terms"
    return "fp8 KV" if site.fp8_kv else ""


def try_kernel(child: TrialProcess, case: Case, choice: Choice, chip: Chip) -> TrialTiming:
    try:
        child.set_up(partial(prepare, case))  # outside the kernel's own time limit
    except ChildError as failure:
        raise ChildError(f"it could not be checked, as the reference failed: {failure}") from None
    return child.call(partial(run_trial, case, choice, chip))
