"""Times each kernel at real models' shapes, beside its rivals and the card's limits."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

from jaxmm.bench import baselines
from jaxmm.bench.baselines import Dense
from jaxmm.bench.checks import try_kernel
from jaxmm.bench.machine import Machine
from jaxmm.bench.published import vllm_seconds
from jaxmm.common.units import cdiv
from jaxmm.isolation.children import ChildError, ChildSilentError
from jaxmm.ops import backends, samples
from jaxmm.ops.backends import Choice
from jaxmm.ops.kernel import Chip, Load, Site
from jaxmm.ops.samples import USUAL_FORMATS
from jaxmm.ops.scaled import FEW_ROWS
from jaxmm.ops.work import least_work, stored_bytes
from jaxmm.tuning.cases import Case, cases_for
from jaxmm.tuning.child import TrialProcess

_DTYPE = "bfloat16"
_ROUTER = Site("router_norm", _DTYPE, 2048, outputs=128)
_ROUTE = Site("route", "float32", 128, group=8, normalised=True)
_CONVOLUTION = Site("delta_conv", _DTYPE, 640, 16, 3, outputs=4)
_VERIFY = Site("delta_verify", _DTYPE, 128, 16, 3, outputs=128)
_DRAFTED = Case(_VERIFY, samples.drafted, ((3,) * 16, 16, 48))


class Benchmark(NamedTuple):
    """One operation at one shape, with the work from which its rate is computed."""

    title: str
    case: Case
    dense: Dense | None = None
    moved_bytes: int = 0  # the least that it must read and write; 0 if products bound it
    flops: int = 0  # the work of those products, unless `dense` gives it
    following: tuple[Case, ...] = ()  # further calls that count in its time, at default tiles


def _vit(title: str, head_dim: int, count: int, length: int, span: int = 0) -> Benchmark:
    site = Site("vit_attention", _DTYPE, cdiv(head_dim, 16) * 16, heads=16, span=span)
    case = Case(site, samples.packed, ((length,) * count, count * length))
    return Benchmark(title, case, Dense(count, length, length, 16, 1, head_dim))


def _prefill(
    title: str, head_dim: int, kv_heads: int, group: int, fp8_kv: bool = False
) -> Benchmark:
    site = Site("prefill_attention", _DTYPE, head_dim, kv_heads, group, fp8_kv=fp8_kv)
    case = Case(site, samples.paged, ((), ((4096, 4096),) * 2, 2, 8192))
    return Benchmark(title, case, Dense(2, 4096, 4096, kv_heads, group, head_dim, causal=True))


def _decode(
    title: str, kv_heads: int, group: int, batch: int, length: int, fp8_kv: bool = False
) -> Benchmark:
    site = Site("decode_attention", _DTYPE, 128, kv_heads, group, fp8_kv=fp8_kv)
    case = Case(site, samples.paged, ((length,) * batch, (), batch, batch))
    moved = int(stored_bytes(site, batch, Load((length,) * batch)))
    return Benchmark(title, case, Dense(batch, 1, length, kv_heads, group, 128), moved)


def _moving(title: str, case: Case, rows: int, load: Load) -> Benchmark:
    """Of an operation that memory bandwidth bounds."""
    return Benchmark(title, case, moved_bytes=int(least_work(case.site, rows, load).bytes))


def _rows(op: str, width: int, rows: int, heads: int = 1, group: int = 1) -> Benchmark:
    make = samples.rotary if op == "rotary_kv_write" else samples.rowwise
    case = Case(Site(op, _DTYPE, width, heads, group), make, (rows, rows))
    return _moving(f"{rows} rows of {width}", case, rows, Load())


def _product(weights: str, rows: int) -> Benchmark:
    """Half of the gate and up product of Qwen3-VL-8B."""
    site = Site("scaled_product", _DTYPE, 4096, outputs=12288, weights=USUAL_FORMATS[weights])
    site = site._replace(few_rows=rows <= FEW_ROWS)
    title = f"{weights}, {rows} x 4096 to 12288"
    case = Case(site, samples.scaled, (rows, rows))
    if site.few_rows:
        return Benchmark(title, case, moved_bytes=int(stored_bytes(site, rows, Load())))
    return Benchmark(title, case, flops=2 * rows * site.width * site.outputs)


def _experts(tokens: int, weights: str = "") -> Benchmark:
    """The gate and up product of Qwen3-VL-30B-A3B, with its SiLU."""
    site = Site("grouped_product", _DTYPE, 2048, 128, 8, outputs=1536, few_rows=tokens <= 256)
    site = site._replace(weights=USUAL_FORMATS[weights] if weights else None, gated=True)
    title = f"{tokens} tokens, 8 of 128"
    case = Case(site, samples.routed, (tokens, tokens))
    pairs = tokens * site.group
    if site.few_rows:
        return Benchmark(title, case, moved_bytes=int(stored_bytes(site, pairs, Load())))
    return Benchmark(title, case, flops=2 * pairs * site.width * site.outputs)


def _expert_layer(tokens: int, weights: str = "") -> Benchmark:
    """The three kernels of that model's experts, since vLLM's time is of a whole layer.

    The weighted sum of a token's experts is the next norm's work, and is left out.
    """
    gate_up = _experts(tokens, weights)
    pairs = tokens * gate_up.case.site.group
    down = gate_up.case.site._replace(width=768, group=1, outputs=2048, gated=False)
    title = f"both products and SiLU, {tokens} tokens"
    return Benchmark(
        f"{weights}, {title}" if weights else title,
        gate_up.case,
        moved_bytes=gate_up.moved_bytes * 3 // 2,  # the down matrix is half of the other's size
        flops=gate_up.flops * 3 // 2,
        following=(
            Case(_ROUTE, samples.routing, (tokens, tokens)),
            Case(down, samples.routed, (pairs, pairs)),
        ),
    )


def _delta(op: str, decodes: int, tokens: int) -> Benchmark:
    """A layer of Qwen3.5-27B."""
    site = Site(op, _DTYPE, 128, 16, 3, outputs=128)
    requests = max(1, decodes)
    case = Case(site, samples.recurrent, (decodes, () if decodes else (tokens,), requests, tokens))
    load = Load(decodes=(1,) * decodes) if decodes else Load(chunks=((tokens, tokens),))
    return _moving(f"48 heads, {requests} x {tokens // requests}", case, tokens, load)


def _adapters(rows: int) -> Benchmark:
    """Four of rank 16, on the gate and up product of Qwen3-VL-8B."""
    site = Site("add_low_rank", _DTYPE, 4096, 4, 32, outputs=24576)
    return _moving(f"4 adapters, {rows} rows", Case(site, samples.adapted, (rows,)), rows, Load())


def _sampler(rows: int) -> Benchmark:
    """Qwen3-VL's vocabulary, with its default options."""
    case = Case(Site("sample", "float32", 151_936), samples.sampling, (rows, rows, False))
    return _moving(f"top_k and top_p, {rows} rows", case, rows, Load())


# In case the run is cut short, those with a published time or a target come first.
BENCHMARKS = [
    _decode("group 4, 64 x 4096", 8, 4, 64, 4096),
    _prefill("head 128, 2 x 4096", 128, 8, 4),
    _vit("head 72, 4 x 4096", 72, 4, 4096),
    _vit("head 80, 4 x 4096", 80, 4, 4096),
    _vit("head 64, 4 x 4096", 64, 4, 4096),
    _decode("group 4, 1 x 32768", 8, 4, 1, 32768),
    _product("fp8", 1),
    _product("fp8", 64),
    _product("fp8", 4096),
    _product("fp8 blocks", 4096),
    _product("int4", 1),
    _decode("fp8 KV, group 4, 64 x 4096", 8, 4, 64, 4096, fp8_kv=True),
    _sampler(256),
    _sampler(1),
    _rows("rms_norm", 3584, 16384),
    _rows("gelu", 5120, 16384),
    _expert_layer(4096),
    _expert_layer(64),
    _expert_layer(4096, "fp8 blocks"),
    _expert_layer(64, "fp8 blocks"),
    _prefill("fp8 KV, head 128, 2 x 4096", 128, 8, 4, fp8_kv=True),
    _delta("delta_prefill", 0, 4096),
    _delta("delta_decode", 64, 64),
    _prefill("head 64, 2 x 4096", 64, 8, 4),
    _prefill("head 256, 2 x 4096", 256, 4, 4),
    _vit("head 64, 16 x 1024", 64, 16, 1024, span=1024),
    _vit("head 128, 4 x 4096", 128, 4, 4096),
    _rows("layer_norm", 1280, 65536),
    _rows("gated_silu", 18944, 4096),
    _rows("gated_gelu", 21504, 4096),
    _rows("rotary_kv_write", 128, 16384, heads=4, group=7),
    _decode("group 7, 64 x 4096", 4, 7, 64, 4096),
    _product("fp8 blocks", 1),
    _product("int4", 64),
    _product("int4", 4096),
    _product("nvfp4", 1),
    _product("nvfp4", 4096),
    _expert_layer(64, "int4"),
    _adapters(32),
    _adapters(4096),
    _experts(4096),
    _experts(16),
    # These four are mostly their launch, at the sizes at which a decode step calls them.
    _moving("1 token, 128 experts", Case(_ROUTER, samples.router_norm, (1, 1)), 1, Load()),
    _moving("1 token, 8 of 128", Case(_ROUTE, samples.routing, (1, 1)), 1, Load()),
    _moving("16 heads, 64 x 1", Case(_CONVOLUTION, samples.convolved, (64, 64)), 64, Load()),
    _moving("48 heads, 16 x 3", _DRAFTED, 48, Load(decodes=(1,) * 16)),
    _vit("head 64, 32 tiles of 1025", 64, 32, 1025, span=1025),
    _vit("head 80, 1024 windows of 64", 80, 1024, 64, span=64),
    _prefill("head 96, 2 x 4096", 96, 32, 1),
    _vit("head 80, 1 x 65536", 80, 1, 65536),
]


def _rehearsal() -> list[Benchmark]:
    """Each operation once, small enough for the interpreters."""

    def shrunk(case: Case) -> Case:
        site = case.site._replace(heads=1)
        if site.op == "scaled_product":
            site = site._replace(width=256, outputs=128)
        return cases_for(site, tiny=True)[0]

    tiny: dict[str, Benchmark] = {}
    for benchmark in BENCHMARKS:
        small = benchmark._replace(
            title="tiny",
            case=shrunk(benchmark.case),
            dense=benchmark.dense and Dense(1, 8, 8, 1, 2, 64),
            following=tuple(map(shrunk, benchmark.following)),
        )
        tiny.setdefault(benchmark.case.site.op, small)
    return list(tiny.values())


def time_kernels(
    child: TrialProcess, machine: Machine, *, only: str = "", all_tiles: bool = False
) -> Iterator[dict[str, Any]]:
    """The card's two limits, then one row for each contender. Only a real card's have rates."""
    limits = {}
    for op, unit, scale, measure in (
        ("copy", "GB/s", 1e9, baselines.copy_bytes_per_second),
        ("matrix_product", "TFLOP/s", 1e12, baselines.matrix_flops_per_second),
    ):
        limits[unit] = child.call(measure) / scale
        rate = {} if machine.stand_in else {"rate": limits[unit], "unit": unit}
        yield {"op": op, "shape": "", "backend": "xla", **rate}

    hung: list[tuple[str, dict[str, Any]]] = []
    for benchmark in BENCHMARKS if machine.gpu else _rehearsal():
        op = benchmark.case.site.op
        if only not in f"{op} {benchmark.title}":
            continue
        published = vllm_seconds(op, benchmark.title, machine.card)
        for names, timing in _contenders(child, benchmark, machine, all_tiles):
            row = {"op": op, "shape": benchmark.title, **names}
            if published:
                row["vllm_seconds"] = published
            if (op, names) in hung:
                yield {**row, "failure": "it hung at an earlier shape"}
                continue
            try:
                row["seconds"] = timing()
            except ChildError as failure:
                row["failure"] = str(failure)
                if isinstance(failure, ChildSilentError):
                    hung.append((op, names))
            if machine.gpu and not machine.stand_in and "seconds" in row:
                row |= _rates(benchmark, row["seconds"], limits)
                if published:
                    row["time_over_vllm"] = row["seconds"] / published
            yield row


def _rates(benchmark: Benchmark, seconds: float, limits: dict[str, float]) -> dict[str, Any]:
    if benchmark.moved_bytes:
        unit = "GB/s"
        rate = benchmark.moved_bytes / 1e9 / seconds
    else:
        unit = "TFLOP/s"
        flops = benchmark.dense.flops if benchmark.dense else benchmark.flops
        rate = flops / 1e12 / seconds
    return {"rate": rate, "unit": unit, "share_of_limit": rate / limits[unit]}


def _contenders(
    child: TrialProcess, benchmark: Benchmark, machine: Machine, all_tiles: bool
) -> Iterator[tuple[dict[str, Any], Callable[[], float]]]:
    """Each contender's names, and the call that times it in the child."""
    for choice in machine.choices(benchmark.case.site, all_tiles=all_tiles):
        names = {"backend": choice.backend, "tiles": list(choice.tiles.sizes.values())}
        yield names, partial(_time_ours, child, benchmark, choice, machine.chip)
    if dense := benchmark.dense:
        library = "cudnn" if machine.gpu else "jax.nn"
        yield {"backend": library}, partial(child.call, partial(baselines.cudnn_seconds, dense))
        if find_spec("torch"):
            yield {"backend": "sdpa"}, partial(child.call, partial(baselines.sdpa_seconds, dense))


def _time_ours(child: TrialProcess, benchmark: Benchmark, choice: Choice, chip: Chip) -> float:
    seconds = try_kernel(child, benchmark.case, choice, chip).seconds
    for case in benchmark.following:
        default = backends.choices(choice.backend, case.site, chip)[0]
        seconds += try_kernel(child, case, default, chip).seconds
    return seconds
