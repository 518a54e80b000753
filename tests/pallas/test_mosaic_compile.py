"""The Hopper kernels, compiled to machine code for an H100 at real models' shapes.

With `-s`, each case prints its tiles, registers and shared memory.
"""

import itertools
import re
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmm.common.units import GIB, MIB, PAGE
from jaxmm.memory.cards import CARDS, compile_only_mesh
from jaxmm.ops.kernel import Launch, Site
from jaxmm.ops.layout import Fp8Pages, PagedBatch, Segments
from jaxmm.pallas.mosaic import KERNELS
from tests.support import needs_gpu_compiler

pytestmark = [needs_gpu_compiler, pytest.mark.slow]

H100 = CARDS["h100"]
ALIGNMENT_BYTES = 1024  # the most that can lie before Mosaic's part of shared memory
# Mosaic dumps nothing for a kernel that this process has compiled before, so no two are alike.
FRESH_SCALES = itertools.count(0.2, 0.001)

TOWERS = {  # head size, heads, group, span
    "internvl-300m": (64, 16, 1, 0),
    "qwen2-vl": (80, 16, 1, 0),
    "qwen2.5-vl-windows": (80, 16, 1, 64),
    "internvl-6b": (128, 25, 1, 0),
}
DECODERS = {  # head size, KV heads, group
    "smolvlm-256m": (64, 3, 3),
    "phi-3-vision": (96, 32, 1),
    "qwen3-vl-2b": (128, 8, 2),
    "qwen3-vl-8b": (128, 8, 4),
    "qwen2.5-vl-32b": (128, 8, 5),
    "qwen2-vl-2b": (128, 2, 6),
    "qwen2.5-vl-7b": (128, 4, 7),
    "qwen2.5-vl-72b": (128, 8, 8),
    "qwen3.5-9b": (256, 4, 4),
    "qwen3.5-122b": (256, 2, 16),
}
SITES = {
    f"{kind}-{model}": Site(f"{kind}_attention", "bfloat16", *sizes)
    for kind, models in (("vit", TOWERS), ("prefill", DECODERS), ("decode", DECODERS))
    for model, sizes in models.items()
}
MASKED = {  # head size, KV heads, group; window; whether images attend both ways
    "phi-3-window": ((96, 32, 1), 2047, False),
    "gemma-3-27b": ((128, 16, 2), 1024, True),
    "gemma-4-e2b": ((256, 1, 8), 512, False),
    "gemma-4-31b": ((256, 16, 2), 1024, True),
}
for model, (sizes, window, images) in MASKED.items():
    decode = Site("decode_attention", "bfloat16", *sizes, window=window)
    SITES[f"decode-{model}"] = decode
    SITES[f"prefill-{model}"] = decode._replace(op="prefill_attention", looks_ahead=images)
SITES |= {
    f"{name}-fp8": site._replace(fp8_kv=True)
    for name, site in SITES.items()
    if site.op != "vit_attention"
}
ROWS = {"vit_attention": 65536, "prefill_attention": 8192, "decode_attention": 256}
REPRESENTATIVE = {
    "vit-qwen2-vl",
    "prefill-qwen2.5-vl-7b",
    "prefill-qwen3.5-122b",
    "decode-qwen2.5-vl-7b",
    "decode-phi-3-vision",
    "prefill-qwen3-vl-8b-fp8",
}


class Binary(NamedTuple):
    ptx: str
    report: str  # from ptxas
    shared_bytes: int

    @property
    def registers(self):
        return int(re.search(r"Used (\d+) registers", self.report)[1])

    @property
    def spilled_bytes(self):
        return int(re.search(r"(\d+) bytes spill stores", self.report)[1])


def read_binary(ptx_path):
    kernel = ptx_path.stem.rpartition("_")[0]  # the two files are numbered apart
    resources = next(ptx_path.parent.glob(f"{kernel}_*.resources.txt")).read_text()
    scratch = int(re.search(r"smem_scratch_bytes=(\d+)", resources)[1])
    barriers = re.findall(r"num_barriers=(\d+)[^)]*\): (\d+)", resources)
    shared = scratch + sum(8 * int(size) * int(count) for size, count in barriers)
    return Binary(ptx_path.read_text(), ptx_path.with_suffix(".ptxas").read_text(), shared)


def arguments(site, rows, mesh, pool_bytes=6 * GIB):
    """By default the pool passes 2**31 elements. Heads are sharded over the mesh."""

    def array(*shape, dtype=site.dtype, heads_axis=None):
        spec = P() if heads_axis is None else P(*[None] * heads_axis, "tp")
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    ints = partial(array, dtype=jnp.int32)
    if site.op == "vit_attention":
        qkv = array(rows, 3, site.heads, site.width, heads_axis=2)
        return qkv, Segments(ints(rows), ints(rows))
    requests, pages = min(rows, 256), pool_bytes // (4 * site.heads * PAGE * site.width)
    pool = partial(array, pages, 2, site.heads, PAGE, site.width, heads_axis=2)
    ahead = ints(rows) if site.looks_ahead else None
    return (
        array(rows, site.heads, site.group, site.width, heads_axis=1),
        Fp8Pages(pool(dtype=jnp.uint8), array(2, dtype=jnp.float32)) if site.fp8_kv else pool(),
        PagedBatch(ints(requests + 1), ints(requests), ints(requests, 512), ints(1), ahead),
    )


def bound(site, choice=0, scale=0.1):
    kernel = KERNELS[site.op]
    launch = Launch(H100.chip, kernel.tilings(site, H100.chip)[choice])
    window = {"window": site.window} if site.window else {}
    return partial(kernel.run, scale=scale, launch=launch, **window)


def compile_on(mesh, function, args):
    with jax.set_mesh(mesh):
        return jax.jit(function).lower(*args).compile()


def allowance(site, rows, tiles):
    """Bytes for the copies of a padded head, or for a part of each prefill tile and request."""
    if site.op != "prefill_attention":
        return 4 * rows * site.heads * tiles.padded_head * 2
    # A token's query heads lie in up to three tiles, and each SM may get one more part.
    parts = rows * site.group // tiles.rows + 3 * min(rows, 256) + H100.chip.sms // site.heads
    return parts * site.heads * tiles.rows * (2 * site.width + 4)


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Compiles a kernel, and checks what every tiling must satisfy. Returns its binaries."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    def run(site, rows, choice=0):
        mesh = compile_only_mesh(H100)
        compiled = compile_on(
            mesh, bound(site, choice, next(FRESH_SCALES)), arguments(site, rows, mesh)
        )
        # Only work lists and partial results: no copy of the pool or of many queries.
        room = 20 * MIB + allowance(site, rows, bound(site, choice).keywords["launch"].tiles)
        assert compiled.memory_analysis().temp_size_in_bytes < room

        binaries = [read_binary(path) for path in tmp_path.glob("*.ptx")]
        binaries.sort(key=lambda binary: "wgmma" not in binary.ptx)  # the merge comes last
        for binary in binaries:
            assert binary.shared_bytes + ALIGNMENT_BYTES <= H100.chip.shared_memory_bytes
            assert not re.search("serialized|setmaxnreg|injected", binary.report)
        ptx = binaries[0].ptx
        assert "wgmma.mma_async" in ptx
        assert "cp.async.bulk.tensor" in ptx
        # A branch must part the softmax from the wait for the product that it overlaps.
        assert "wgmma.wait_group.sync.aligned 1;" in ptx
        for straight in re.split(r"\bbra\b", ptx):
            assert not ("ex2.approx" in straight and "wait_group.sync.aligned 0;" in straight)
        # A consumer that asks for more registers than the producer gave up would wait for ever.
        if moved := dict(re.findall(r"setmaxnreg\.(inc|dec)\S* (\d+)", ptx)):
            groups = int(re.search(r"\.maxntid (\d+)", ptx)[1]) // 128
            helpers = 2 if site.fp8_kv else 1
            asked = helpers * int(moved["dec"]) + (groups - helpers) * int(moved["inc"])
            assert asked <= groups * binaries[0].registers
        return binaries

    return run


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x in REPRESENTATIVE else pytest.mark.matrix) for x in SITES],
)
def test_default_tiles_do_not_spill(check, name):
    site = SITES[name]
    binaries = check(site, ROWS[site.op])
    figures = [(binary.registers, binary.shared_bytes) for binary in binaries]
    print(f"\n{name}: {bound(site).keywords['launch'].tiles}, registers and bytes {figures}")
    assert not any(binary.spilled_bytes for binary in binaries)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("name", "choice"),
    [
        (name, choice)
        for name, site in SITES.items()
        if site.width != 128 or site.group in (1, 7)
        for choice in range(1, len(KERNELS[site.op].tilings(site, H100.chip)))
    ],
)
def test_other_tilings_compile(check, name, choice):
    check(SITES[name], ROWS[SITES[name].op], choice)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "name", ["vit-qwen2.5-vl-windows", "prefill-phi-3-vision", "decode-qwen2-vl-2b"]
)
def test_float16_does_not_spill(check, name):
    assert not any(x.spilled_bytes for x in check(SITES[name]._replace(dtype="float16"), 16))


@pytest.mark.parametrize(
    "name",
    [
        "vit-qwen2-vl",
        "prefill-qwen2.5-vl-7b",
        "decode-qwen2.5-vl-7b",
        pytest.param("prefill-qwen2.5-vl-7b-fp8", marks=pytest.mark.matrix),
        pytest.param("decode-qwen2.5-vl-7b-fp8", marks=pytest.mark.matrix),
    ],
)
def test_all_buckets_and_pools_share_their_binaries(name):
    site, mesh = SITES[name], compile_only_mesh(H100)

    def hashes(rows, pool_bytes):
        with jax.set_mesh(mesh):
            text = jax.jit(bound(site)).lower(*arguments(site, rows, mesh, pool_bytes)).as_text()
        return re.findall(r'kernel_hash = "(.+?)", module', text)

    first = hashes(8, GIB)
    assert len(first) == (1 if site.op == "vit_attention" else 2)
    assert hashes(200, 40 * GIB) == hashes(4096, GIB // 4) == first


@pytest.mark.parametrize(
    "name",
    ["decode-qwen2.5-vl-7b", pytest.param("prefill-qwen2.5-vl-7b", marks=pytest.mark.matrix)],
)
def test_temporaries_do_not_grow_with_the_pool(name):
    site, mesh = SITES[name], compile_only_mesh(H100)
    small, large = (
        compile_on(mesh, bound(site), arguments(site, 64, mesh, size)).memory_analysis()
        for size in (GIB // 4, 40 * GIB)
    )
    assert small.temp_size_in_bytes == large.temp_size_in_bytes


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("vit-qwen2-vl", marks=pytest.mark.matrix),
        pytest.param("prefill-qwen2.5-vl-7b", marks=pytest.mark.matrix),
        "decode-qwen2.5-vl-7b",
    ],
)
def test_heads_can_be_sharded(name):
    site, mesh = SITES[name], compile_only_mesh(H100, 4)
    args = arguments(site, 256, mesh)
    specs = jax.tree.map(lambda x: x.sharding.spec, args)
    sharded = jax.shard_map(bound(site), in_specs=specs, out_specs=P(None, "tp"), check_vma=False)
    assert not re.search("all-gather|all-reduce", compile_on(mesh, sharded, args).as_text())


@pytest.mark.matrix
@pytest.mark.parametrize("name", ["prefill-qwen2.5-vl-7b", "decode-qwen2.5-vl-7b"])
def test_layers_share_one_work_list(name):
    site, mesh = SITES[name], compile_only_mesh(H100)

    def launches(layers):
        def model(q, pages, batch):
            for _ in range(layers):
                q = bound(site)(q, pages, batch)
            return q

        text = compile_on(mesh, model, arguments(site, 256, mesh)).as_text()
        return text.count(" fusion("), text.count('custom_call_target="triton')

    assert launches(3) == launches(1) == (0, 3 if site.op == "prefill_attention" else 1)
