"""RMSNorm and the router's product in one launch, for the few rows of a small decode.

Grid: rows by tiles of `tiles.columns` experts, and one more block for each row. Every block takes
its row's norm for itself. A tile's block then multiplies it by its experts' rows of the router. The
last block stores the norm, the sum and the shared expert's share.

Barriers: none. Each result has one writer.
"""

from functools import partial

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct

from jaxmm.common.units import cdiv
from jaxmm.ops.handover import Addend, Fp8Use, Input
from jaxmm.ops.kernel import Chip, Launch, Site, Tiles
from jaxmm.ops.layout import Scores
from jaxmm.pallas.triton import fp8_rows, norms
from jaxmm.pallas.triton.call import call, like


@triton.jit
def _router_norm(
    x_ptr: tl.tensor,  # these four are from `norms.inputs`
    count_ptr: tl.tensor,
    branch_weight_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    router_ptr: tl.tensor,
    gate_ptr: tl.tensor,  # None with no shared expert
    live_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    logits_ptr: tl.tensor,
    out_ptr: tl.tensor,  # these three are for `fp8_rows.store`
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    share_ptr: tl.tensor,  # None with no shared expert
    EPS: tl.constexpr,
    MOST_TERMS: tl.constexpr,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    if tl.program_id(0) >= tl.load(live_ptr):
        return
    row = (tl.program_id(0) + tl.arange(0, 1)[:, None]).to(tl.int64)
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    first = tl.program_id(1) * COLUMNS
    experts = first + tl.arange(0, COLUMNS)[:, None]
    # The router's rows are on their way while the norm is taken.
    is_stored = (experts < EXPERTS) & (columns < WIDTH)
    router = tl.load(router_ptr + experts * WIDTH + columns, is_stored, other=0.0)

    summed = norms.load_input(
        (x_ptr, count_ptr, None, None, None, branch_weight_ptr, gain_ptr),
        residual_ptr, row, row >= 0, EPS, MOST_TERMS, WIDTH,
    )  # fmt: skip
    normed = norms.rms_scaled(summed.to(tl.float32), weight_ptr, EPS, WIDTH)
    rounded = normed.to(summed.dtype).to(tl.float32)  # as a product of its own would read it
    if first < EXPERTS:
        logits = tl.sum(rounded * router.to(tl.float32), 1)[:, None]
        tl.store(logits_ptr + row * EXPERTS + experts, logits, experts < EXPERTS)
    else:
        tl.store(sum_ptr + row * WIDTH + columns, summed, columns < WIDTH)
        fp8_rows.store(normed, (out_ptr, codes_ptr, scales_ptr), row, row >= 0, WIDTH)
        if gate_ptr is not None:
            gate = tl.load(gate_ptr + columns, columns < WIDTH, other=0.0).to(tl.float32)
            tl.store(share_ptr + row, tl.sigmoid(tl.sum(rounded * gate, 1))[:, None])


@partial(jax.jit, static_argnames=("eps", "fp8_use", "launch"))
def router_norm(
    x: Addend,
    residual: Array,
    weight: Array,
    router: Array,
    shared_gate: Array | None,
    live: Array,
    *,
    eps: float,
    fp8_use: Fp8Use = "",
    launch: Launch,
) -> tuple[Input, Array, Scores]:
    rows = len(x)
    experts, width = router.shape
    # No experts' results come before a router.
    values, count, *_, branch_weight, gain = norms.inputs(x)
    summed, logits, *stored = call(
        _router_norm,
        launch,
        (rows, cdiv(experts, launch.tiles.columns) + 1),
        [values, count, branch_weight, gain, residual, weight, router, shared_gate, live],
        [
            like(residual),
            ShapeDtypeStruct((rows, experts), jnp.float32),
            *fp8_rows.output_types(x.shape, x.dtype, fp8_use, launch.chip),
            None if shared_gate is None else ShapeDtypeStruct((rows, 1), jnp.float32),
        ],
        EPS=eps,
        MOST_TERMS=norms.most_terms(x),
        EXPERTS=experts,
        WIDTH=width,
        COLUMNS=launch.tiles.columns,
    )
    shared_share = None if shared_gate is None else stored.pop()
    return fp8_rows.result(stored, x.dtype, fp8_use), summed, Scores(logits, shared_share)


def tilings(site: Site, chip: Chip) -> list[Tiles]:
    """Few experts for each block spread one token's router over the card."""
    counts = (2, 4, 8) if site.is_normed else (4, 2, 8)  # beside two norms, four spill on sm_100
    return [fp8_rows.whole_row_tiles(site.width)._replace(columns=count) for count in counts]
