"""Times each kernel at real models' shapes, beside its rivals and the card's limits."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from jaxmm.bench import baselines
from jaxmm.bench.baselines import Dense
from jaxmm.bench.machine import Machine
from jaxmm.ops import samples
from jaxmm.pallas.kernel import Site
from jaxmm.tuning.cases import Case, cases_for
from jaxmm.tuning.child import Child, ChildError
from jaxmm.tuning.trial import Timing, run_trial
from jaxmm.units import cdiv

_DTYPE, _ITEM_BYTES = "bfloat16", 2


class Benchmark(NamedTuple):
    title: str
    case: Case
    dense: Dense | None = None
    moved_bytes: int = 0  # the least that it must read and write; 0 if products bound it
    flops: int = 0  # then their work, unless `dense` gives it


def _vit(title: str, head_dim: int, count: int, length: int, span: int = 0) -> Benchmark:
    site = Site("vit_attention", _DTYPE, cdiv(head_dim, 16) * 16, heads=16, span=span)
    case = Case(site, samples.packed, ((length,) * count, count * length))
    return Benchmark(title, case, Dense(count, length, length, 16, 1, head_dim))


def _prefill(title: str, head_dim: int, kv_heads: int, group: int) -> Benchmark:
    site = Site("prefill_attention", _DTYPE, head_dim, kv_heads, group)
    case = Case(site, samples.paged, ((), ((4096, 4096),) * 2, 2, 8192))
    return Benchmark(title, case, Dense(2, 4096, 4096, kv_heads, group, head_dim, causal=True))


def _decode(title: str, kv_heads: int, group: int, batch: int, length: int) -> Benchmark:
    site = Site("decode_attention", _DTYPE, 128, kv_heads, group)
    case = Case(site, samples.paged, ((length,) * batch, (), batch, batch))
    moved = batch * length * 2 * kv_heads * 128 * _ITEM_BYTES
    return Benchmark(title, case, Dense(batch, 1, length, kv_heads, group, 128), moved)


def _rows(op: str, width: int, rows: int, passes: int, *heads: int) -> Benchmark:
    """`passes` counts the rows of `width` that are read or written for each."""
    make = samples.rotary if op == "rotary_kv_write" else samples.rowwise
    case = Case(Site(op, _DTYPE, width, *heads), make, (rows, rows))  # type: ignore[arg-type]
    return Benchmark(f"{rows} rows of {width}", case, None, rows * width * passes * _ITEM_BYTES)


def _experts(tokens: int) -> Benchmark:
    """The gate and up product of Qwen3-VL-30B-A3B."""
    site = Site("grouped_product", _DTYPE, 2048, 128, 8, outputs=1536)
    case, matrix = Case(site, samples.routed, (tokens, tokens)), site.width * site.outputs
    if tokens > 256:
        return Benchmark(f"{tokens} tokens, 8 of 128", case, flops=2 * tokens * site.group * matrix)
    used = site.heads * (1 - (1 - 1 / site.heads) ** (tokens * site.group))
    return Benchmark(f"{tokens} tokens, 8 of 128", case, None, int(used * matrix * _ITEM_BYTES))


def _delta(op: str, decodes: int, tokens: int) -> Benchmark:
    """A layer of Qwen3.5-27B."""
    site, requests = Site(op, _DTYPE, 128, 16, 3, outputs=128), max(1, decodes)
    case = Case(site, samples.recurrent, (decodes, () if decodes else (tokens,), requests, tokens))
    moved = requests * 2 * 48 * 128 * 128 * 4 + tokens * (2 * 16 + 2 * 48) * 128 * _ITEM_BYTES
    return Benchmark(f"48 heads, {requests} x {tokens // requests}", case, None, moved)


# Those with a target come first, in case the run is cut short.
BENCHMARKS = [
    _vit("head 64, 4 x 4096", 64, 4, 4096),
    _vit("head 128, 4 x 4096", 128, 4, 4096),
    _vit("head 72, 4 x 4096", 72, 4, 4096),
    _vit("head 80, 4 x 4096", 80, 4, 4096),
    _prefill("head 64, 2 x 4096", 64, 8, 4),
    _prefill("head 128, 2 x 4096", 128, 4, 7),
    _decode("group 7, 64 x 4096", 4, 7, 64, 4096),
    _rows("gelu", 5120, 16384, 2),
    _rows("rms_norm", 3584, 16384, 4),
    _rows("layer_norm", 1280, 65536, 4),
    _rows("gated_silu", 18944, 4096, 3),
    _rows("rotary_kv_write", 128, 16384, 2 * 4 * 9, 4, 7),
    _experts(4096),
    _experts(16),
    _delta("delta_prefill", 0, 4096),
    _delta("delta_decode", 64, 64),
    _decode("group 4, 1 x 32768", 8, 4, 1, 32768),
    _vit("head 64, 32 tiles of 1025", 64, 32, 1025, span=1025),
    _vit("head 80, 1024 windows of 64", 80, 1024, 64, span=64),
    _prefill("head 96, 2 x 4096", 96, 32, 1),
    _prefill("head 256, 2 x 4096", 256, 4, 4),
    _vit("head 80, 1 x 65536", 80, 1, 65536),
]


def _rehearsal() -> list[Benchmark]:
    """Each operation once, small enough for the interpreters."""
    tiny: dict[str, Benchmark] = {}
    for _, case, dense, moved, _ in BENCHMARKS:
        small = cases_for(case.site._replace(heads=1), tiny=True)[0]
        tiny.setdefault(
            case.site.op, Benchmark("tiny", small, dense and Dense(1, 8, 8, 1, 2, 64), moved)
        )
    return list(tiny.values())


def time_kernels(
    child: Child, machine: Machine, *, only: str = "", all_tiles: bool = False
) -> Iterator[dict[str, Any]]:
    """The card's two limits, then one row for each contender. With no GPU, rows have no rates."""
    limits = {}
    for unit, scale, measure in (
        ("GB/s", 1e9, baselines.copy_bytes_per_second),
        ("TFLOP/s", 1e12, baselines.matrix_flops_per_second),
    ):
        limits[unit] = child.call(measure) / scale
        op = "copy" if unit == "GB/s" else "matrix_product"
        yield {"op": op, "shape": "", "backend": "xla", "rate": limits[unit], "unit": unit}

    hung: list[tuple[str, dict[str, Any]]] = []
    for benchmark in BENCHMARKS if machine.gpu else _rehearsal():
        title, case, dense, moved, flops = benchmark
        if only not in f"{case.site.op} {title}":
            continue
        flops = dense.flops if dense else flops
        work, unit = (moved / 1e9, "GB/s") if moved else (flops / 1e12, "TFLOP/s")
        for names, trial in _contenders(benchmark, machine, all_tiles):
            row = {"op": case.site.op, "shape": title, **names}
            if (case.site.op, names) in hung:
                yield {**row, "failure": "it hung at an earlier shape"}
                continue
            try:
                row["seconds"] = child.call(trial).seconds
            except ChildError as failure:
                row["failure"] = str(failure)
                if failure.hung:
                    hung.append((case.site.op, names))
            if machine.gpu and "seconds" in row:
                rate = work / row["seconds"]
                row |= {"rate": rate, "unit": unit, "share_of_limit": rate / limits[unit]}
            yield row


def _contenders(
    benchmark: Benchmark, machine: Machine, all_tiles: bool
) -> Iterator[tuple[dict[str, Any], Callable[[], Timing]]]:
    for choice in machine.choices(benchmark.case.site, all_tiles=all_tiles):
        names = {"backend": choice.backend, "tiles": [size for size in choice.tiles if size]}
        yield names, partial(run_trial, benchmark.case, choice, machine.chip)
    if benchmark.dense:
        library = "cudnn" if machine.gpu else "jax.nn"
        yield {"backend": library}, partial(baselines.cudnn, benchmark.dense)
        if find_spec("torch"):
            yield {"backend": "sdpa"}, partial(baselines.sdpa, benchmark.dense)
