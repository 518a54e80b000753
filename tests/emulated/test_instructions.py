"""Small kernels in PTX, for what our kernels reach too seldom to prove."""

import math
import struct

import numpy as np
import pytest

from tests.emulator import Deadlock, OutOfBounds, Race, UnknownInstruction, UnwrittenRead, warpgroup
from tests.emulator.block import Launch, run
from tests.emulator.global_memory import Buffer, GlobalMemory
from tests.ops import float64
from tests.ops.test_quantised import nearest_fp8

KERNEL = """
.target sm_90a
.extern .shared .align 16 .b8 shared[];
.visible .entry test(.param .u64 test_param_0, .param .u64 test_param_1)
{
    .reg .pred p, q;
    .reg .b16 h;
    .reg .b32 thread, warp, own, x, y, z, result;
    .reg .b64 offset, input, output;
    mov.u32 thread, %tid.x;
    shr.u32 warp, thread, 5;
    mul.wide.u32 offset, thread, 4;
    ld.param.b64 input, [test_param_0];
    ld.param.b64 output, [test_param_1];
    add.s64 input, input, offset;
    add.s64 output, output, offset;
    mov.u32 own, shared;
    mad.lo.u32 own, thread, 4, own;
    ld.global.b32 x, [input];
    BODY
    st.global.b32 [output], result;
    ret;
}
"""
THREADS = np.arange(256, dtype=np.int32)


def execute(body, inputs=THREADS, dtype=np.int32, blocks=1):
    """Each thread has its input in `x` and a word of shared memory at `own`, and sets `result`."""
    buffers = [Buffer("input", inputs, writable=False), Buffer.blank("output", len(inputs), dtype)]
    addresses = GlobalMemory.address_of(0), GlobalMemory.address_of(1)
    run(Launch(KERNEL.replace("BODY", body), (blocks, 1, 1), len(inputs), 2048, addresses), buffers)
    return buffers[1].array


def repeated(values, dtype):
    return np.resize(np.array(values, dtype), 32)


def test_lanes_that_loop_for_different_times_meet_again_at_a_shuffle():
    """Odd lanes take a detour that lies after the shuffle, so the even ones get there first."""
    result = execute("""
        mov.b32 y, 0;
    again:
        add.s32 y, y, x;
        sub.s32 x, x, 1;
        setp.gt.s32 p, x, 0;
        @p bra again;
        and.b32 z, thread, 1;
        setp.eq.b32 p, z, 1;
        @p bra detour;
    meet:
        shfl.sync.bfly.b32 result, y, 1, 31, -1;
        bra done;
    detour:
        neg.s32 y, y;
        bra meet;
    done:
    """)
    sums = [sum(range(n + 1)) * (-1) ** n for n in range(256)]
    assert result.tolist() == [sums[n ^ 1] for n in range(256)]


# Warp 0 stores its inputs and arrives. Warp 1, of the same warpgroup, waits and reads them.
HAND_OVER = """
    setp.eq.b32 p, thread, 0;
    @p mbarrier.init.shared.b64 [shared+1024], 32;
    bar.sync 0;
    mov.b32 result, -1;
    setp.ne.b32 p, warp, 1;
    @p bra others;
wait:
    mbarrier.try_wait.parity.shared.b64 q, [shared+1024], 0;
    @!q bra wait;
    ld.shared.b32 result, [own+-128];
others:
    setp.eq.b32 p, warp, 0;
    @p st.shared.b32 [own], x;
    @p mbarrier.arrive.shared.b64 _, [shared+1024];
"""
STORE = "@p st.shared.b32 [own], x;"
ARRIVE = "@p mbarrier.arrive.shared.b64 _, [shared+1024];"
NEIGHBOUR = "xor.b64 input, output, 128; ld.global.b32 result, [input];"  # in the next warp
ALL_WAIT = f"""
    setp.eq.b32 p, thread, 0;
    @p mbarrier.init.shared.b64 [shared+1024], 1;
    bar.sync 0;
    {ARRIVE}
    mbarrier.try_wait.parity.shared.b64 q, [shared+1024], 0;
"""


def test_one_warp_waits_on_an_mbarrier_for_another():
    assert execute(HAND_OVER).tolist() == [-1] * 32 + list(range(32)) + [-1] * 192


@pytest.mark.parametrize(
    ("body", "fault", "words"),
    [
        (HAND_OVER.replace(STORE, "") + STORE, Race, "warp 0 may still be writing"),
        (HAND_OVER.replace(STORE, ""), UnwrittenRead, "shared memory at 0"),
        (HAND_OVER.replace(ARRIVE, ""), Deadlock, r"warps \[1\] at line \d+, `mbarrier.try_wait"),
        (HAND_OVER + ARRIVE + ARRIVE, Race, "could pass on an earlier phase"),
        (ALL_WAIT + ARRIVE, Race, "may end another phase before warp 1"),
        (HAND_OVER + "st.shared.b32 [own+1024], x;", Race, "holds an mbarrier"),
        ("st.shared.b32 [shared], x;", Race, "different values"),
        (f"st.global.b32 [output], x; {NEIGHBOUR}", Race, "output .* warp . may still be writing"),
        ("st.shared.b32 [own+2], x;", OutOfBounds, "misaligned"),
        ("st.shared.b32 [own+-4], x;", OutOfBounds, "at -4 lie outside shared memory"),
        ("ld.global.b32 x, [input+4];", OutOfBounds, "at 1,024 lie outside input"),
        ("st.global.b32 [input], x;", OutOfBounds, "only an input"),
        ("ld.global.b32 x, [output];", UnwrittenRead, "of output"),
        ("bra skip; atom.global.add.u32 x, [output], 1; skip:", UnknownInstruction, "atom.global"),
        ("add.sat.s32 x, x, x;", UnknownInstruction, ".sat"),
        (".local .b8 stack[8];", UnknownInstruction, ".local"),
    ],
    ids=lambda value: value if isinstance(value, str) and ";" not in value else "",
)
def test_a_fault_is_reported(body, fault, words):
    with pytest.raises(fault, match=words):
        execute(body)


def test_a_barrier_orders_a_blocks_accesses_to_global_memory():
    result = execute(f"st.global.b32 [output], x; bar.sync 0; {NEIGHBOUR} bar.sync 0;")
    assert result.tolist() == [n ^ 32 for n in range(256)]


def test_blocks_race_unless_they_store_the_same_values():
    assert execute("mov.b32 result, x;", blocks=2).tolist() == list(range(256))
    with pytest.raises(Race, match="another block may still be writing"):
        execute("mov.u32 result, %ctaid.x;", blocks=2)


def test_a_loop_that_never_ends_is_a_deadlock(monkeypatch):
    monkeypatch.setattr(warpgroup, "_MOST_TURNS", 100)
    with pytest.raises(Deadlock, match="loop"):
        execute("again: bra again;")


def test_a_barrier_does_not_wait_for_warps_that_have_exited():
    result = execute("""
        st.shared.b32 [own], x;
        setp.ge.u32 p, warp, 2;
        @p st.global.b32 [output], x;
        @p ret;
        bar.sync 0;
        xor.b32 own, own, 128;
        ld.shared.b32 result, [own];
    """)
    assert result.tolist() == [*range(32, 64), *range(32), *range(64, 256)]


def test_every_fp8_code_widens_to_its_value():
    body = "cvt.u16.u32 h, x; cvt.rn.f16x2.e4m3x2 y, h; cvt.u16.u32 h, y; cvt.f32.f16 result, h;"
    np.testing.assert_array_equal(execute(body, dtype=np.float32), float64.fp8(THREADS))


def test_floats_narrow_to_the_nearest_fp8_code_and_saturate():
    values = np.float32(np.geomspace(1e-4, 1e4, 256) * (-1) ** THREADS)
    body = "cvt.rn.satfinite.e4m3x2.f32 h, x, 0f00000000; cvt.u32.u16 result, h;"
    codes = execute(body, values)
    assert not (codes & 255).any()
    np.testing.assert_array_equal(float64.fp8(codes >> 8), nearest_fp8(np.float64(values)))


def bits(value):
    return struct.unpack("I", struct.pack("f", value))[0]


@pytest.mark.parametrize(
    ("body", "inputs", "expected"),
    [
        # Ties go to the even bfloat16, whose last place at 1 is 2**-7.
        (
            "cvt.rn.bf16x2.f32 result, x, 0f00000000;",
            [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20],
            [1, 1 + 2**-6, 1 + 2**-7],
        ),
        # A product that was rounded before the sum would lose the 2**-24.
        ("fma.rn.f32 result, x, x, 0fBF800000;", [1 + 2**-12], [2**-11 + 2**-24]),
        (f"add.rm.f32 result, x, 0f{bits(-(2**-30)):08X};", [1, -1], [1 - 2**-24, -1 - 2**-23]),
        (f"add.rz.f32 result, x, 0f{bits(-(2**-30)):08X};", [1, -1], [1 - 2**-24, -1]),
        ("cvt.rna.tf32.f32 result, x;", [1 + 2**-11, -1 - 2**-12], [1 + 2**-10, -1]),
        ("ex2.approx.ftz.f32 result, x;", [-126, -127, -math.inf], [2**-126, 0, 0]),
        ("ex2.approx.f32 result, x;", [-127], [2**-127]),
        ("max.f32 result, x, 0f3F800000;", [math.nan, 2], [1, 2]),
        ("max.NaN.f32 result, x, 0f3F800000;", [math.nan, 0], [math.nan, 1]),
        ("setp.ne.f32 p, x, x; selp.f32 result, 0f3F800000, 0f00000000, p;", [math.nan], [0]),
        ("setp.neu.f32 p, x, x; selp.f32 result, 0f3F800000, 0f00000000, p;", [math.nan], [1]),
        (
            "cvt.rzi.s32.f32 y, x; cvt.rn.f32.s32 result, y;",
            [-2.7, 1e20, -1e20, math.nan],
            [-2, 2**31, -(2**31), 0],
        ),
    ],
)
def test_floating_point(body, inputs, expected):
    result = execute(body, repeated(inputs, np.float32), np.float32)
    np.testing.assert_array_equal(result, repeated(expected, np.float32))


@pytest.mark.parametrize(
    ("body", "inputs", "expected"),
    [
        ("div.s32 result, x, 2;", [7, -7], [3, -3]),
        ("rem.s32 result, x, 2;", [7, -7], [1, -1]),
        ("mul.hi.s32 result, x, 65536;", [2**20, -1], [16, -1]),
        ("mul.hi.u32 result, x, 65536;", [-1], [65535]),
        ("shr.s32 result, -8, x;", [1, 32, 300], [-4, -1, -1]),
        ("shl.b32 result, 1, x;", [31, 32, 300], [-(2**31), 0, 0]),
        ("shf.l.wrap.b32 result, 0xF0000000, 1, x;", [4, 36, 0], [31, 31, 1]),
        ("bfe.s32 result, x, 4, 4;", [0x70, 0x80], [7, -8]),
        ("bfe.u32 result, x, 28, 8;", [-1], [15]),
        ("bfi.b32 result, x, 0xFFFF, 4, 8;", [0x512], [0xF12F]),
        ("clz.b32 result, x;", [0, 1, -1, 2**16 - 1], [32, 31, 0, 16]),
        ("prmt.b32 result, 0x33228100, 0x77665544, x;", [0x7041, 0x2A91], [0x77004481, 0x2200FF81]),
        ("lop3.b32 result, x, 0xCC, 0xAA, 0xEA;", [0xF0], [0xEA]),
        ("cvt.s8.s32 h, x; cvt.s32.s16 result, h;", [0x17F, 0x180], [127, -128]),
    ],
)
def test_integers(body, inputs, expected):
    result = execute(body, repeated(inputs, np.int32))
    np.testing.assert_array_equal(result, repeated(expected, np.int32))
