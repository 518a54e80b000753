"""The online softmax that the three attentions share.

Triton's tensors have power-of-two sides, so a head is a pair: a body of `BODY` elements and a tail
of `TAIL`, as in 80 = 64 + 16. With no tail the second member is a stand-in that compiles away.

A running softmax is the tuple (row_max, total, body, tail): each row's largest score so far, in
base 2; the sum of its weights; and its weighted sum of values.
"""

import math
from typing import Any

import triton
import triton.language as tl

from jaxmm.ops.kernel import Tiles


@triton.jit
def load_heads(
    starts: tl.tensor, real: tl.tensor, BODY: tl.constexpr, TAIL: tl.constexpr
) -> tl.tuple:
    """One head from each pointer. Rows that are not `real` read as zeros; None means all are."""
    body = _load(starts + tl.arange(0, BODY)[None, :], real)
    tail = _load(starts + BODY + tl.arange(0, TAIL)[None, :], real) if TAIL > 0 else body
    return body, tail


@triton.jit
def _load(pointers: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.load(pointers) if real is None else tl.load(pointers, real, other=0)


@triton.jit
def start(ROWS: tl.constexpr, BODY: tl.constexpr, TAIL: tl.constexpr) -> tl.tuple:
    # The maximum is finite, so that a row with no key yet subtracts to 0 and not to NaN.
    row_max = tl.full([ROWS], -1e30, tl.float32)
    tail = tl.zeros([ROWS, TAIL if TAIL > 0 else 1], tl.float32)
    return row_max, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, BODY], tl.float32), tail


@triton.jit
def fold(
    softmax: tl.tuple,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    visible: tl.tensor,  # None if every row sees every key
    scale: tl.tensor,  # of the scores, in base 2
    TAIL: tl.constexpr,
) -> tl.tuple:
    """Add a tile of keys. Hidden values must be finite, since zero times NaN is NaN."""
    row_max, total, body, tail = softmax
    # "ieee" keeps float32 from being cut to TF32. The 16-bit types ignore it.
    scores = tl.dot(q[0], tl.trans(k[0]), input_precision="ieee")
    if TAIL > 0:
        scores = tl.dot(q[1], tl.trans(k[1]), scores, input_precision="ieee")
    if visible is not None:
        scores = tl.where(visible, scores, -float("inf"))

    # Scaling after the maximum leaves one multiply-add and one exp2 per score.
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    weights = tl.exp2(scores * scale - new_max[:, None])
    decay = tl.exp2(row_max - new_max)
    total = total * decay + tl.sum(weights, 1)

    weights = weights.to(v[0].dtype)
    body = tl.dot(weights, v[0], body * decay[:, None], input_precision="ieee")
    if TAIL > 0:
        tail = tl.dot(weights, v[1], tail * decay[:, None], input_precision="ieee")
    return new_max, total, body, tail


@triton.jit
def allow_empty_rows(softmax: tl.tuple) -> tl.tuple:
    """A row that saw no key then finishes as zeros, not NaN, and has no weight in a merge."""
    row_max, total, body, tail = softmax
    return row_max, tl.where(total == 0, 1.0, total), body, tail


@triton.jit
def store_heads(
    starts: tl.tensor, softmax: tl.tuple, real: tl.tensor, BODY: tl.constexpr, TAIL: tl.constexpr
) -> None:
    """Finish the softmax, and store each real row at its pointer."""
    _, total, body, tail = softmax
    share = (1 / total)[:, None]
    tl.store(starts + tl.arange(0, BODY)[None, :], body * share, real)
    if TAIL > 0:
        tl.store(starts + BODY + tl.arange(0, TAIL)[None, :], tail * share, real)


def constants(head_dim: int, scale: float, tiles: Tiles) -> dict[str, Any]:
    """The constants that every attention kernel takes."""
    body = 1 << (head_dim.bit_length() - 1)
    return {
        "SCALE": scale * math.log2(math.e),
        "BODY": body,
        "TAIL": head_dim - body,
        "ROWS": tiles.rows,
        "KEYS": tiles.columns,
    }
