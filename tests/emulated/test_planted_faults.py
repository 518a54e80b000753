"""Faults planted in our kernels, by changing their PTX, their source or their page tables."""

import re

import jax
import pytest

from jaxmm.memory.cards import CARDS
from jaxmm.ops import backends, samples
from jaxmm.ops.kernel import Site
from jaxmm.pallas.mosaic import vit
from tests.emulator import (
    Deadlock,
    OutOfBounds,
    Race,
    UnknownInstruction,
    UnwrittenRead,
    emulate,
)
from tests.support import needs_gpu_compiler

pytestmark = [needs_gpu_compiler, pytest.mark.matrix]

CHIP = CARDS["h100"].chip._replace(sms=2)
VIT = Site("vit_attention", "bfloat16", 64)
DECODE = Site("decode_attention", "bfloat16", 64, 1, 3)


def sample_of(site):
    """Each has enough keys to wrap a ring, and the decode has enough to be cut into parts."""
    if site.op == "vit_attention":
        return samples.packed(site, [680], rows=680)
    return samples.paged(site, [1500], [], requests=1, tokens=1)


def run(backend, site, sample, edit=lambda ptx: ptx):
    with emulate(edit) as emulation:
        kernel = backends.bind(site.op, backends.choices(backend, site, CHIP)[0], CHIP)
        jax.block_until_ready(kernel(*sample.args, **sample.options))
    return emulation


def plant(name, site, kernel, pattern, replacement, fault, words):
    """Replaces a pattern all through one kernel's PTX. The report must hold the words."""

    def edit(ptx):
        if not re.search(rf"\.entry _?{kernel}(_mosaic_gpu_kernel)?\(", ptx):
            return ptx
        return re.sub(pattern, replacement, ptx)

    return pytest.param(site, edit, fault, words, id=name)


def in_vit(name, pattern, replacement, fault, words):
    return plant(name, VIT, "vit_attention", pattern, replacement, fault, words)


def without(instruction):
    """A pattern for the whole of each such statement, with its guard."""
    return rf"(@\S+\s+)?{instruction}[^;]*;"


IN_BOTH = [
    in_vit("instruction", r"ex2\.approx", "sin.approx", UnknownInstruction, "sin.approx"),
    in_vit("modifier", r"cvt\.rn\.bf16x2", "cvt.rn.relu.bf16x2", UnknownInstruction, ".relu"),
    in_vit("register", r"%ctaid\.x", "%smid", UnknownInstruction, "%smid"),
    in_vit(
        "no wait for a product",
        r"(wgmma\.wait_group\S+) 0",
        r"\1 1",
        Race,
        "wgmma .*may still be",
    ),
]
IN_TRITON = [
    in_vit(
        "a store past the result",
        r"(st\.global\S+ \[ %rd\d+) \+ 0 ",
        r"\1 + 16 ",
        OutOfBounds,
        "outside result 0",
    ),
    in_vit(
        "a copy past shared memory",
        r"(cp\.async\.cg\S+ \[ %r\d+) \+ 0 ",
        r"\1 + 65536 ",
        OutOfBounds,
        "outside shared memory",
    ),
    in_vit("no barriers", without(r"bar\.sync"), "", Race, "may still be"),
    in_vit(
        "no wait for a copy",
        r"(cp\.async\.wait_group)\s+\d+",
        r"\1 9",
        Race,
        "cp.async of warp . may still be writing",
    ),
    in_vit("no copies", without(r"cp\.async\.cg"), "", UnwrittenRead, "nothing wrote shared"),
    plant(
        "parts that are never stored",
        DECODE,
        "decode_attention",
        without(r"st\.global"),
        "",
        UnwrittenRead,
        "merge_parts.*nothing wrote the bytes",
    ),
    in_vit("a barrier for too many", r"bar\.sync\s+0;", "bar.sync 0, 512;", Deadlock, "bar.sync"),
]
IN_MOSAIC = [
    plant(
        "a store past the result",
        DECODE,
        "decode_attention",
        r"(st\.b32\s+\[%rd\d+)\+32\]",
        r"\1+4096]",
        OutOfBounds,
        "outside result",
    ),
    in_vit(
        "no wait for a load",
        r"mbarrier\.try_wait\S+ P1[^;]*;",
        "setp.eq.b32 P1, 0, 0;",
        Race,
        "mbarrier|TMA load",
    ),
    in_vit("no proxy fence", without(r"fence\.proxy"), "", Race, "no fence.proxy.async"),
    in_vit(
        "a slot released under its store",
        without(r"cp\.async\.bulk\.wait_group\.read"),
        "",
        Race,
        "TMA store of warp . may still be reading",
    ),
    plant(
        "an exit under a store",
        DECODE,
        "merge_parts",
        without(r"cp\.async\.bulk\.wait_group"),
        "",
        Race,
        "exits while a TMA store",
    ),
    plant(
        "results that are never staged",
        DECODE,
        "merge_parts",
        without("stmatrix"),
        "",
        UnwrittenRead,
        "nothing wrote shared",
    ),
    plant(
        "totals that are never stored",
        DECODE,
        "decode_attention",
        without(r"\bst\.b32"),
        "",
        UnwrittenRead,
        "merge_parts.*nothing wrote the bytes",
    ),
    in_vit("no releases", without(r"mbarrier\.arrive\.release"), "", Deadlock, "try_wait"),
    in_vit("too many registers", r"(setmaxnreg\.inc\S+)\s+232", r"\1 240", Deadlock, "setmaxnreg"),
]


@pytest.mark.parametrize("backend", ["triton", "pallas"])
def test_the_kernels_have_no_fault_until_one_is_planted(backend):
    for site in (VIT, DECODE):
        assert run(backend, site, sample_of(site)).launches


@pytest.mark.parametrize("backend", ["triton", "pallas"])
def test_a_page_past_the_real_pool_is_out_of_bounds(backend):
    """Mosaic's tensor map has 2**24 pages, so TMA itself would not stop there."""
    sample = sample_of(DECODE)
    _, pages, batch = sample.args
    batch.page_table[0, 3] = len(pages)
    with pytest.raises(OutOfBounds, match=r"outside operand \d+ \(bfloat16"):
        run(backend, DECODE, sample)


def test_a_mosaic_kernel_whose_last_tile_does_not_slide_back_leaves_its_array(monkeypatch):
    monkeypatch.setattr(vit._PackedKeys, "last_start", lambda keys: keys.last_tile[0] + 128)
    site = VIT._replace(scale=0.1234)  # so that this kernel is traced afresh, and for no other test
    with pytest.raises(OutOfBounds, match=r"outside operand .*cp\.async\.bulk\.tensor"):
        run("pallas", site, sample_of(site))


@pytest.mark.parametrize(("site", "edit", "fault", "words"), IN_BOTH + IN_TRITON)
def test_a_fault_in_a_triton_kernel_is_caught(site, edit, fault, words):
    with pytest.raises(fault, match=words):
        run("triton", site, sample_of(site), edit)


@pytest.mark.parametrize(("site", "edit", "fault", "words"), IN_BOTH + IN_MOSAIC)
def test_a_fault_in_a_mosaic_kernel_is_caught(site, edit, fault, words):
    with pytest.raises(fault, match=words):
        run("pallas", site, sample_of(site), edit)
