"""The Triton kernels, compiled to machine code for cards that are absent, at real models' sizes.

`python -m tests.pallas.test_triton_compile` prints the default tiles and what they use.
"""

import re
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jaxmm import compat
from jaxmm.common.compilers import find_ptxas
from jaxmm.common.units import GIB, MIB, PAGE, cdiv
from jaxmm.cost.hlo import launches_of
from jaxmm.memory.cards import CARDS, compile_only_mesh
from jaxmm.ops import backends
from jaxmm.ops.calls import Ops
from jaxmm.ops.delta import ConvWeights
from jaxmm.ops.handover import MOST_RUNS, Normed, Terms
from jaxmm.ops.kernel import Load, Site
from jaxmm.ops.layout import Fp8Pages, PagedBatch, Routes, Segments, StateBatch
from jaxmm.ops.low_rank import Factors
from jaxmm.ops.sampler import History
from jaxmm.ops.sampling_rows import SAMPLING
from jaxmm.ops.scaled import ScaledWeight, part_types
from jaxmm.ops.selection import Selection
from jaxmm.options.speculation import MOST_DRAFTS
from jaxmm.params import MAX_BIASES
from tests.support import needs_gpu_compiler

pytestmark = [needs_gpu_compiler, pytest.mark.slow]

attention_tiles = pytest.importorskip("jaxmm.pallas.triton.attention_tiles")

TARGETS = ["a100-80gb", "a6000", "l4", "h100", "b200", "rtx-pro-6000"]  # b300 is as b200
TOKENS, PATCHES, REQUESTS, MAX_PAGES = 8192, 65_536, 256, 512
FUSIONS = "gated", "fp8_result", "terms", "has_shares", "shared_expert"
FUSIONS += "gelu_gate", "is_normed", "has_gain", "kv_members", "norm_values"
MASKS = "window", "looks_ahead"


class Build(NamedTuple):
    """One kernel, as Triton and ptxas left it."""

    ptx: str
    shared_bytes: int
    registers: int
    spill_bytes: int
    log: str


@cache
def replicated(card):
    return NamedSharding(compile_only_mesh(CARDS[card]), PartitionSpec())


def arguments(
    site, card, pool_bytes=6 * GIB, form="erf", residual=True, half=0, qk_norm=False, rows=0
):
    """A call of the site's operation, as shapes."""
    sharding = replicated(card)

    def array(*shape, dtype=site.dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    ints = partial(array, dtype="int32")
    width, heads, group = site.width, site.heads, site.group
    page_dtype = jnp.dtype("uint8" if site.fp8_kv else site.dtype)
    page_bytes = 2 * heads * PAGE * width * page_dtype.itemsize
    pages = array(pool_bytes // page_bytes, 2, heads, PAGE, width, dtype=page_dtype)
    kv_scales = array(2, dtype="float32") if site.fp8_kv else None
    kv = Fp8Pages(pages, kv_scales) if site.fp8_kv else pages
    batch = PagedBatch(ints(REQUESTS + 1), ints(REQUESTS), ints(REQUESTS, MAX_PAGES), ints(1))
    batch = batch._replace(ahead=ints(TOKENS) if site.looks_ahead else None)
    x = array(TOKENS, width) if heads == 1 else array(TOKENS, heads, width)
    added, vector = x if residual else None, array(width)
    angles = array(TOKENS, half or width // 2, dtype="float32")
    qkv = array(TOKENS, heads, group + site.kv_members, width)
    norm = array(2 if site.kv_members else 1, width) if qk_norm else None
    rotated = qkv, angles, angles, pages if site.kv_members else None, ints(TOKENS), norm, kv_scales
    rotating = {"kv_members": site.kv_members, "norm_values": site.norm_values}
    segments = Segments(ints(PATCHES), ints(PATCHES))
    scale, eps = {"scale": width**-0.5}, {"eps": 1e-6}
    scale |= {"window": site.window} if site.window else {}
    drafts = {"drafts": site.drafts} if site.drafts else {}
    routed = rows or (16 if site.few_rows else TOKENS)
    routes = Routes(ints(routed * group), ints(heads))
    states = StateBatch(ints(REQUESTS + 1), ints(REQUESTS), ints(REQUESTS), ints(1))

    def matrix(*outputs):
        if site.weights is None:
            return array(*outputs, width)
        types = part_types(site.weights, (*outputs, width))
        parts = {name: array(*part.shape, dtype=part.dtype) for name, part in types.items()}
        return ScaledWeight(site.weights, **parts)

    def recurrent(rows):
        wide = partial(array, dtype="float32")
        state = wide(REQUESTS, heads, group, width, site.outputs)
        qkv = array(rows, heads, 2 * width + group * site.outputs)
        return qkv, wide(rows, heads, group, 2), state, states

    history = History(array(REQUESTS, width, dtype="uint16"), ints(REQUESTS, 2, MAX_BIASES))
    banned = array(REQUESTS, cdiv(width, 32), dtype="uint32")
    logits = array(REQUESTS, width, dtype="float32")
    expert_outputs = (2, site.outputs // 2) if site.gated else (site.outputs,)
    experts = array(routed, width), matrix(heads, *expert_outputs), routes
    choosing = {"chosen": group, "normalised": site.normalised}
    fp8_use = {"fp8_use": site.fp8_result}
    normed = x
    if site.has_shares:
        shares = array(TOKENS, site.terms, dtype="float32")
        shared = (x, array(TOKENS, 1, dtype="float32")) if site.shared_expert else ()
        normed = Terms(x.dtype, array(TOKENS, site.terms, width), shares, *shared)
    elif site.terms:
        normed = Terms(x.dtype, array(TOKENS, 4, width, dtype="float32"))
    if site.is_normed:
        normed = Normed(normed, vector, array(1, dtype="float32") if site.has_gain else None)
    gains = array(width, dtype="float32") if site.has_gain else None
    routers = array(site.outputs, width), array(1, width) if site.shared_expert else None
    conv = ConvWeights(array(heads, site.outputs, width), array(heads, 2, group, dtype="float32"))
    recent = array(REQUESTS, max(site.outputs - 1, 0), heads, width)
    projected = array(REQUESTS, heads, width), array(REQUESTS, heads, 2, group)
    factors = Factors(array(heads, group, width), array(heads, site.outputs, group), ints(1))
    adapted = array(routed, site.outputs), factors, array(routed, width), ints(routed)
    return {
        "add_low_rank": (adapted, {"count": heads}),
        "router_norm": ((normed, added, vector, *routers, ints(1)), eps | fp8_use),
        "delta_conv": ((*projected, recent, conv, states), {}),
        "sample": ((logits, ints(REQUESTS, len(SAMPLING)), history, banned), {}),
        "grouped_product": (experts, {"gated": site.gated, "gelu_gate": site.gelu_gate}),
        "route": ((array(routed, width, dtype="float32"), ints(1), gains), choosing),
        "scaled_product": ((array(routed, width), matrix(site.outputs), ints(1)), {}),
        "delta_prefill": (recurrent(TOKENS), {}),
        "delta_decode": (recurrent(REQUESTS), {}),
        "delta_verify": ((*recurrent(4 * REQUESTS), ints(REQUESTS)), {}),
        "vit_attention": ((array(PATCHES, 3, heads, width), segments), scale),
        "prefill_attention": ((array(TOKENS, heads, group, width), kv, batch), scale),
        "decode_attention": ((array(REQUESTS, heads, group, width), kv, batch), scale | drafts),
        "rotary_kv_write": (rotated, eps | rotating),
        "rms_norm": ((normed, added, vector, ints(1)), eps | fp8_use),
        "layer_norm": ((x, added, vector, vector, ints(1)), eps),
        "gelu": ((x, vector, ints(1)), {"form": form}),
        "gated_silu": ((array(TOKENS, 2, width), ints(1)), fp8_use),
        "gated_gelu": ((array(TOKENS, 2, width), ints(1)), fp8_use),
    }[site.op]


def choices(site, card):
    return backends.choices("triton", site, CARDS[card].chip)


def operation(site, card, choice=None, **variant):
    """The operation with its options bound, and its arguments."""
    args, options = arguments(site, card, **variant)
    run = backends.bind(site.op, choice or choices(site, card)[0], CARDS[card].chip)
    return partial(run, **options), args


def assemble(result):
    """Run the wheel's ptxas on what Triton made."""
    target = re.search(r"^\.target (\w+)", result.binary, re.MULTILINE)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(result.binary)
        command = [find_ptxas().path, "-v", f"-arch={target}", "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    log = done.stdout + done.stderr
    assert done.returncode == 0, log
    registers = int(re.search(r"Used (\d+) registers", log)[1])
    spills = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    return Build(result.binary, result.shared_mem_bytes, registers, spills, log)


def build(site, card, choice=None, **variant):
    """The operation's kernels, in the order of their launches."""
    library, results = compat.jax_triton().triton_lib, []
    compile_ttir = library.compile_ttir_inplace

    def record(*args):
        results.append(compile_ttir(*args))
        return results[-1]

    run, args = operation(site, card, choice, **variant)
    run.func.clear_cache()
    with (
        patch.object(library, "compile_ttir_inplace", record),
        patch.object(library.TritonFunction, "_kernel_cache", property(lambda self: {})),
    ):
        jax.jit(run).lower(*args)
    assert results
    return [assemble(result) for result in results]


def case(op, width, heads=1, group=1, span=0, outputs=0, few_rows=False, fp8_kv=False, **variant):
    site = Site(op, "bfloat16", width, heads=heads, group=group, span=span, outputs=outputs)
    words = [op, width, f"{heads}x{group}", *["windows"] * bool(span), *["few"] * few_rows]
    words += ["fp8"] * fp8_kv
    words += [f"{key}={value}" for key, value in variant.items()]
    fields = {name: variant.pop(name) for name in FUSIONS + MASKS if name in variant}
    site = site._replace(few_rows=few_rows, fp8_kv=fp8_kv, **fields)
    return pytest.param(site, variant, id="-".join(map(str, words)))


def with_drafts(drafts, width, heads, group, fp8_kv=False, window=0):
    site = Site("decode_attention", "bfloat16", width, heads, group * (1 + drafts), window=window)
    name = f"decode_attention-{width}-{heads}x{group}-drafts={drafts}" + "-fp8" * fp8_kv
    name += f"-window={window}" * bool(window)
    return pytest.param(site._replace(drafts=drafts, fp8_kv=fp8_kv), {}, id=name)


# Head size, KV heads and group: SmolVLM, Phi-3, Qwen2-VL and Qwen3.5, then the other groups.
DECODERS = [(64, 3, 3), (96, 32, 1), (128, 4, 7), (256, 2, 8)]
OTHER_GROUPS = [(128, 8, 2), (128, 8, 4), (128, 8, 5), (128, 2, 6), (256, 2, 16)]
PAGED = ["prefill_attention", "decode_attention"]
ATTENTIONS = [
    case("vit_attention", 64, 12),
    case("vit_attention", 80, 16),
    case("vit_attention", 80, 16, span=64),
    case("vit_attention", 128, 25),
    *(case(op, *sizes) for op in PAGED for sizes in DECODERS),
    *(case(op, *sizes, fp8_kv=True) for op in PAGED for sizes in DECODERS),
    with_drafts(5, 128, 8, 4),
    with_drafts(5, 128, 4, 7, fp8_kv=True),
    with_drafts(2, 256, 4, 6),
    # Gemma 4 31B.
    case("prefill_attention", 256, 16, 2, window=1024, looks_ahead=True),
    case("decode_attention", 256, 16, 2, window=1024),
    *(case(op, 512, 4, 8) for op in PAGED),
]
# The other shapes of Gemma 4, then Gemma 3 and Phi-3: head size, KV heads, group, window, images.
OTHER_MASKS = [
    case(op, *sizes, fp8_kv=fp8_kv, window=window, looks_ahead=images and op == PAGED[0])
    for *sizes, window, images in [
        (256, 8, 2, 1024, True),
        (256, 2, 4, 512, False),
        (256, 1, 8, 512, False),
        (512, 2, 4, 0, False),
        (512, 2, 8, 0, False),
        (512, 1, 16, 0, False),
        (256, 4, 2, 0, True),
        (128, 16, 2, 1024, True),
        (128, 16, 2, 0, True),
        (96, 32, 1, 2047, False),
    ]
    for op in PAGED
    for fp8_kv in (False, True)
] + [
    with_drafts(drafts, *sizes, fp8_kv=fp8_kv, window=window)
    for drafts, *sizes, window in [(3, 256, 16, 2, 1024), (3, 256, 1, 8, 512), (7, 512, 1, 16, 0)]
    for fp8_kv in (False, True)
]
ROWWISE = [
    case("gelu", 4304, form="tanh"),
    case("gelu", 5120, form="quick"),
    case("gelu", 12_800, form="erf"),
    case("gated_silu", 3420),
    case("gated_silu", 18_944),
    case("gated_silu", 12_288, fp8_result="only"),
    case("gated_silu", 29_568, fp8_result="only"),
    case("rms_norm", 4096, terms=MOST_RUNS, fp8_result="only"),
    case("rms_norm", 2048, terms=8, has_shares=True, shared_expert=True, fp8_result="also"),
    case("rms_norm", 576),
    case("rms_norm", 3584),
    case("rms_norm", 8192),
    case("rms_norm", 128, 32, residual=False),
    case("layer_norm", 1152),
    case("layer_norm", 4608, residual=False),
    case("rotary_kv_write", 64, 3, 3),
    case("rotary_kv_write", 96, 32, 1),
    case("rotary_kv_write", 128, 8, 4, qk_norm=True),
    case("rotary_kv_write", 256, 2, 8, half=32, qk_norm=True),
    case("rotary_kv_write", 128, 8, 4, qk_norm=True, fp8_kv=True),
]
LARGE_MODELS = [
    case("grouped_product", 2048, 128, 8, outputs=1536, gated=True),
    case("grouped_product", 256, 256, 1, outputs=2048),
    case("grouped_product", 2048, 128, 8, outputs=1536, gated=True, few_rows=True),
    case("router_norm", 2048, outputs=128),
    case("router_norm", 4096, outputs=512, terms=MOST_RUNS, shared_expert=True, fp8_result="also"),
    case("route", 128, 1, 8, rows=8),
    case("route", 512, 1, 10),
    case("add_low_rank", 4096, 4, 48, outputs=6144, rows=32),
    case("add_low_rank", 12_288, 8, 64, outputs=4096),
    case("sample", 151_936),
    case("delta_conv", 640, 16, 3, outputs=4),
    case("delta_prefill", 128, 16, 3, outputs=128),
    case("delta_decode", 128, 16, 3, outputs=128),
    case("delta_verify", 128, 16, 3, outputs=128),
]
GEMMA = [
    case("rotary_kv_write", 256, 16, 2, qk_norm=True, norm_values=True),
    case("rotary_kv_write", 512, 4, 8, qk_norm=True, norm_values=True, kv_members=1),
    case("rotary_kv_write", 512, 2, 4, qk_norm=True, norm_values=True, fp8_kv=True),
    case("rotary_kv_write", 512, 2, 4, qk_norm=True, kv_members=0),
    case("gated_gelu", 21_504),
    case("gated_gelu", 21_504, fp8_result="only"),
    case("rms_norm", 5376, is_normed=True, has_gain=True),
    case("rms_norm", 5376, is_normed=True, terms=MOST_RUNS, fp8_result="only"),
    case("rms_norm", 2816, is_normed=True, terms=8, has_shares=True),
    case("router_norm", 2816, outputs=128, is_normed=True),
    case("route", 128, 1, 8, has_gain=True),
    case("grouped_product", 2816, 128, 8, outputs=1408, gated=True, gelu_gate=True),
]


@pytest.mark.matrix
@pytest.mark.parametrize("card", ["a100-80gb", "l4", "h100", "b200"])
@pytest.mark.parametrize(("site", "variant"), GEMMA)
def test_gemmas_forms_fit_with_no_spills(site, variant, card):
    check_default(site, card, **variant)


def check_fits(site, card, choice, **variant):
    chip, builds = CARDS[card].chip, build(site, card, choice, **variant)
    assert all(kernel.shared_bytes <= chip.shared_memory_bytes for kernel in builds)
    if site.op.endswith("attention"):
        bound = attention_tiles.shared_bytes(site.width, site.dtype, choice.tiles, chip)
        assert builds[0].shared_bytes <= bound
    inverts = site.op == "delta_prefill" and site.dtype != "float32"  # its first kernel may
    assert not any(re.search(r"mma\S*tf32", kernel.ptx) for kernel in builds[inverts:])
    return builds


def check_default(site, card, **variant):
    builds = check_fits(site, card, choices(site, card)[0], **variant)
    assert not any(kernel.spill_bytes for kernel in builds)
    ptx, capability = builds[0].ptx, CARDS[card].chip.capability
    if site.op == "delta_prefill":
        assert all("mma" in kernel.ptx for kernel in builds)
    elif site.op == "route":
        assert len(builds) == (1 if variant.get("rows") else 2)
    elif site.op == "add_low_rank":
        assert len(builds) == 2 and all("mma" in kernel.ptx for kernel in builds)
        assert "cp.async.cg" in ptx
        assert "st.global.b16" not in builds[1].ptx
    elif site.op == "sample":
        assert "ld.global.v4.b32" in ptx
        assert "ld.global.nc" not in ptx  # it reads what it has written
    elif site.op.endswith(("attention", "product")):
        tiles = choices(site, card)[0].tiles
        # Only a pipelined loop issues these copies. They are of 16 bytes if a thread has as many.
        is_thin = site.fp8_kv and tiles.columns * site.width < 16 * 32 * tiles.warps
        assert re.search(r"cp\.async\.ca.*\], 0x8" if is_thin else r"cp\.async\.cg", ptx)
        products = {90: "wgmma.mma_async", 100: "tcgen05.mma"}.get(capability, "mma.sync")
        is_short = site.few_rows or (site.op.endswith("attention") and tiles.rows <= 32)
        assert ("mma.sync" if is_short else products) in ptx
        assert "serialized" not in builds[0].log
    else:
        lanes = 2 if site.width % 8 else 4  # rows of 3,420 are aligned to 8 bytes only
        assert f"ld.global.v{lanes}.b32" in ptx
        assert f"st.global.v{lanes}.b32" in ptx
        assert "st.global.b16" not in ptx or site.op.startswith("delta")  # a result is one row


@pytest.mark.parametrize(("site", "variant"), ATTENTIONS + ROWWISE + LARGE_MODELS)
def test_default_tiles_on_an_h100(site, variant):
    check_default(site, "h100", **variant)


@pytest.mark.parametrize(
    ("card", "site"),
    [
        ("a100-80gb", Site("prefill_attention", "bfloat16", 128, 4, 7)),
        ("a6000", Site("prefill_attention", "float16", 256, 2, 8)),
        ("l4", Site("decode_attention", "bfloat16", 128, 4, 7)),
        ("b200", Site("vit_attention", "bfloat16", 80, 16)),
        ("rtx-pro-6000", Site("vit_attention", "float16", 64, 12)),
    ],
)
def test_default_tiles_on_other_cards(card, site):
    check_default(site, card)


@pytest.mark.parametrize("card", ["l4", "h100"])
def test_the_most_drafts_fit_beside_the_widest_heads(card):
    site = Site("decode_attention", "bfloat16", 256, 2, 16 * (1 + MOST_DRAFTS), drafts=MOST_DRAFTS)
    check_fits(site, card, choices(site, card)[0])


def test_two_blocks_of_the_delta_rules_scan_share_an_sm():
    """Its blocks wait on each product, so a second one fills the gaps."""
    site = Site("delta_prefill", "bfloat16", 128, 16, 3, outputs=128)
    _, scan, _ = build(site, "h100")
    assert 2 * scan.shared_bytes <= CARDS["h100"].chip.shared_memory_bytes


def test_float32_attention_fits_the_smallest_card_without_tf32():
    site = Site("vit_attention", "float32", 64, 12)
    check_fits(site, "l4", choices(site, "l4")[0])


def compiled(run, args, **options):
    return jax.jit(run, **options).lower(*args).compile()


def test_the_kv_write_updates_a_donated_pool_in_place():
    run, args = operation(Site("rotary_kv_write", "bfloat16", 128, 4, 7), "h100")
    memory = compiled(run, args, donate_argnums=3).memory_analysis()
    assert memory.alias_size_in_bytes == 6 * GIB
    assert memory.temp_size_in_bytes < MIB


def test_layers_that_write_then_attend_never_copy_the_pool():
    """The engine's pattern, under `shard_map` as in tensor parallelism."""
    site = Site("rotary_kv_write", "bfloat16", 128, 4, 7)
    write, (qkv, cos, sin, pages, slots, *_) = operation(site, "h100")
    (prefill, (_, _, batch)), (decode, _) = (
        operation(site._replace(op=op), "h100") for op in PAGED
    )

    def step(pools, qkv, cos, sin, slots, batch):
        written = []
        for pool in pools:
            q, pool = write(qkv, cos, sin, pool, slots, None)
            out = decode(q, pool, batch, prefill(q, pool, batch))
            qkv = qkv.at[:, :, :-2].set(out)
            written.append(pool)
        return written, qkv

    whole = PartitionSpec()
    step = jax.shard_map(
        step, mesh=pages.sharding.mesh, in_specs=whole, out_specs=whole, check_vma=False
    )
    program = compiled(step, ([pages] * 3, qkv, cos, sin, slots, batch), donate_argnums=0)
    assert program.memory_analysis().alias_size_in_bytes == 3 * 6 * GIB
    assert program.memory_analysis().temp_size_in_bytes < 256 * MIB
    # Each of the four work lists is sorted once, however many layers read it.
    assert len(re.findall(r" sort\(", program.as_text())) == 4


@pytest.mark.parametrize("backend", ["triton", pytest.param("pallas", marks=pytest.mark.matrix)])
def test_windowed_layers_with_tables_of_their_own_share_their_work_lists(backend):
    site = Site("prefill_attention", "bfloat16", 256, 16, 2, window=1024, looks_ahead=True)
    (q, pages, batch), options = arguments(site, "h100")
    selection = Selection(backend, CARDS["h100"].chip, gpu=True)

    def step(q, pages, batch, tables):
        for table in tables:
            own = batch._replace(page_table=table)
            q = Ops(selection, live=None).paged_attention(q, pages, own, **options)
        return q

    def launches(layers):
        with jax.set_mesh(pages.sharding.mesh):
            program = compiled(step, (q, pages, batch, [batch.page_table] * layers))
        return len(launches_of(program.as_text()))

    # A layer adds its prefill and its decode, and a merge for each.
    assert launches(3) - launches(1) == 2 * 4


@pytest.mark.parametrize("op", PAGED)
def test_attention_temporaries_are_small_whatever_the_pool(op):
    site = Site(op, "bfloat16", 128, 4, 7)
    programs = (compiled(*operation(site, "h100", pool_bytes=size)) for size in (GIB, 16 * GIB))
    small, large = (program.memory_analysis().temp_size_in_bytes for program in programs)
    assert small == large < (10 if op == "prefill_attention" else 2) * MIB  # a part for each SM


def test_the_delta_rules_prefill_declares_its_temporaries_to_the_cost_model():
    """They are written and read, as are the errors, which lie in the result's place."""
    site = Site("delta_prefill", "bfloat16", 128, 16, 3, outputs=128)
    run, args = operation(site, "h100")
    temporaries = compiled(run, args, donate_argnums=2).memory_analysis().temp_size_in_bytes
    errors, queries_and_keys = TOKENS * 48 * 128 * 2, TOKENS * 16 * 256 * 2
    tiles, load = choices(site, "h100")[0].tiles, Load(chunks=((TOKENS, TOKENS),))
    kernel = backends.kernels_of("triton")[site.op]
    declared = kernel.extra_bytes(site, tiles, CARDS["h100"].chip, TOKENS, load)
    assert declared == pytest.approx(2 * (temporaries + errors) + queries_and_keys, rel=0.005)


def test_a_norm_with_no_residual_does_not_copy_its_input():
    run, args = operation(Site("rms_norm", "bfloat16", 3584), "h100", residual=False)
    memory = compiled(lambda *args: jnp.add(*run(*args)), args).memory_analysis()
    assert memory.temp_size_in_bytes < MIB


@pytest.mark.matrix
@pytest.mark.parametrize("card", TARGETS)
@pytest.mark.parametrize(
    ("site", "variant"),
    ATTENTIONS
    + ROWWISE
    + LARGE_MODELS
    + OTHER_MASKS
    + [case(op, *sizes) for op in PAGED for sizes in OTHER_GROUPS],
)
def test_default_tiles_on_every_card(card, site, variant):
    check_default(site, card, **variant)


@pytest.mark.matrix
@pytest.mark.parametrize("card", ["a100-80gb", "h100", "b200"])  # one for each kind of product
@pytest.mark.parametrize(("site", "variant"), ATTENTIONS)
def test_default_tiles_in_float16(card, site, variant):
    check_default(site._replace(dtype="float16"), card, **variant)


# The tilings of sm_86 and sm_89 are those of sm_120.
@pytest.mark.matrix
@pytest.mark.parametrize("card", ["a100-80gb", "h100", "b200", "rtx-pro-6000"])
@pytest.mark.parametrize(("site", "variant"), ATTENTIONS + ROWWISE[::3] + LARGE_MODELS)
def test_every_other_candidate_fits(card, site, variant):
    for choice in choices(site, card)[1:]:
        check_fits(site, card, choice, **variant)


# float32 uses no tensor cores, so cards differ only in their shared memory.
@pytest.mark.matrix
@pytest.mark.parametrize("card", ["l4", "h100"])
@pytest.mark.parametrize(("site", "variant"), ATTENTIONS + ROWWISE[::3] + LARGE_MODELS)
def test_every_float32_candidate_fits(card, site, variant):
    site = site._replace(dtype="float32")
    for choice in choices(site, card):
        check_fits(site, card, choice, **variant)


def print_table(cards=("a100-80gb", "l4", "h100", "b200")):
    print("| Kernel |", *(f"sm_{CARDS[card].chip.capability} |" for card in cards))
    print("|---" * (len(cards) + 1) + "|")
    for row in ATTENTIONS + [ROWWISE[i] for i in (0, 4, 6, 7, 8, 10, 13, 17)] + LARGE_MODELS:
        (site, variant), cells = row.values, []
        for card in cards:
            tiles, kernel = (
                choices(site, card)[0].tiles,
                build(site, card, **variant)[site.op == "delta_prefill"],
            )
            shape = "/".join(map(str, tiles.sizes.values()))
            cells.append(f"{shape}, {kernel.registers}, {cdiv(kernel.shared_bytes, 1024)} |")
        title = re.sub(r"-1x1\b", "", row.id).replace("-", " ")
        print(f"| {title} |", *cells)


if __name__ == "__main__":
    print_table()
