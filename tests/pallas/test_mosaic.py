"""The Hopper kernels in the interpreter: races, other tilings, and blocks with many tasks.

tests/ops has the shapes. There a block gets one task at most, so these use chips of a few SMs.
"""

from functools import partial

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import numpy as np
import pytest

from jaxmm import compat
from jaxmm.memory.cards import CARDS
from jaxmm.ops import samples
from jaxmm.ops.kernel import Launch, Site
from jaxmm.pallas.mosaic import KERNELS
from tests.ops import float64
from tests.ops.test_backends import TOLERANCE, exactly

H100 = CARDS["h100"].chip
# The detector takes the registers of two blocks for one buffer, and reports their writes.
REGISTERS = "memory_space_id=3"


@pytest.fixture
def check(monkeypatch, caplog):
    """Runs a kernel against float64, and fails on a race."""
    if jax.__version_info__ < (0, 12):
        pytest.skip("the Mosaic GPU interpreter needs JAX 0.12")
    strict = partial(compat.mosaic_interpreter, detect_races=True, on_race="warn")
    monkeypatch.setattr(compat, "mosaic_interpreter", strict)
    wgmma = plgpu.wgmma

    def visible_wgmma(acc, a, b):
        """The detector ignores wgmma's reads, so make the same reads where it sees them."""
        for operand in (a, b):
            if not isinstance(operand, jax.Array) or isinstance(operand, jax.Ref):
                plgpu.load(operand)
        plgpu.commit_smem()
        wgmma(acc, a, b)

    monkeypatch.setattr(plgpu, "wgmma", visible_wgmma)

    def run(site, sample, tiles, sms):
        launch = Launch(H100._replace(sms=sms), tiles, interpret=True)
        # Past the kernel's own jit, whose cache must not keep a trace made under these patches.
        kernel = partial(KERNELS[site.op].run.__wrapped__, launch=launch, **sample.options)
        result = jax.jit(kernel)(*sample.args)
        exact = map(exactly, sample.args)
        expected = getattr(float64, site.op)(*exact, **sample.options)
        (got,), (wanted,) = sample.defined(result), sample.defined(expected)
        error = np.linalg.norm(got - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)
        assert error.max() < TOLERANCE[site.dtype]
        assert not [x for x in caplog.messages if "RACE DETECTED" in x and REGISTERS not in x]

    return run


def tilings(site):
    return KERNELS[site.op].tilings(site, H100)


def every_tiling(*sites):
    assert all(map(tilings, sites))
    cases = [(site, tiles) for site in sites for tiles in tilings(site)]
    names = [f"{site.width}-{tiles.rows}x{tiles.columns}" for site, tiles in cases]
    return pytest.mark.parametrize(("site", "tiles"), cases, ids=names)


@every_tiling(Site("vit_attention", "float16", 64))
@pytest.mark.slow
def test_vit_wraps_both_rings_without_a_race(check, site, tiles):
    check(site, samples.packed(site, [3, 410, 150], rows=581), tiles, sms=1)


@every_tiling(Site("vit_attention", "float16", 80, span=64))
@pytest.mark.slow
def test_vit_windows_have_no_race(check, site, tiles):
    check(site, samples.packed(site, [64, 24, 64, 4, 64, 48, 16], rows=320), tiles, sms=1)


@pytest.mark.parametrize(
    ("width", "group", "choice"),
    [
        (128, 3, 0),
        (96, 1, 1),
        (128, 2, 1),
        pytest.param(256, 2, 0, marks=pytest.mark.matrix),
        pytest.param(256, 2, 1, marks=pytest.mark.matrix),
    ],
)
@pytest.mark.slow
def test_prefill_wraps_both_rings_without_a_race(check, width, group, choice):
    site = Site("prefill_attention", "float16", width, 1, group)
    chunks = [(1, 129), (60, 384), (3, 3), (66, 270)]
    sample = samples.paged(site, [70, 1, 9], chunks, requests=8, tokens=141)
    check(site, sample, tilings(site)[choice], sms=1)


@every_tiling(Site("decode_attention", "float16", 128, 2, 7))
@pytest.mark.slow
def test_decode_lanes_cut_across_requests_without_a_race(check, site, tiles):
    sample = samples.paged(site, [1, 700, 128, 65, 256, 300], [(2, 9)], requests=8, tokens=8)
    check(site, sample, tiles, sms=4)


@pytest.mark.parametrize(
    "op", ["prefill_attention", pytest.param("decode_attention", marks=pytest.mark.matrix)]
)
@pytest.mark.slow
def test_fp8_pages_wrap_the_ring_of_codes_without_a_race(check, op):
    site = Site(op, "float16", 128, 1, 3, fp8_kv=True)
    sample = samples.paged(site, [1, 400], [(3, 3), (50, 270)], requests=5, tokens=56)
    check(site, sample, tilings(site)[0], sms=1)


def test_a_prefill_of_one_slab_is_padded_and_right(check):
    site = Site("prefill_attention", "float16", 64, 1, 3)
    check(site, samples.paged(site, [9], [(5, 70)], requests=2, tokens=7), tilings(site)[0], sms=1)


def test_the_race_check_sees_a_missing_fence(check, monkeypatch):
    monkeypatch.setattr(plgpu, "commit_smem", lambda: None)
    site = Site("vit_attention", "float16", 64)
    with pytest.raises(AssertionError, match="RACE DETECTED"):
        check(site, samples.packed(site, [30], rows=32), tilings(site)[0], sms=1)


def test_large_scores_that_keep_rising_do_not_overflow(check):
    site = Site("vit_attention", "float16", 64)
    sample = samples.packed(site, [300], rows=304)
    sample.args[0][:, 1] *= np.linspace(1, 60, 304, dtype=np.float16)[:, None, None]
    check(site, sample, tilings(site)[0], sms=3)


@pytest.mark.parametrize("op", KERNELS)
def test_only_hopper_in_16_bits_is_served(op):
    site = Site(op, "bfloat16", 128, 4, 7)
    assert 1 <= len(tilings(site)) <= 4
    assert not tilings(site._replace(dtype="float32"))
    assert not tilings(site._replace(width=72))
    assert not tilings(site._replace(width=512))
    assert not any(KERNELS[op].tilings(site, CARDS[card].chip) for card in ("a100-80gb", "b200"))
