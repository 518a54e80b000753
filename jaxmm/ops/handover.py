"""Results that one kernel leaves in the form that suits the next, which spares a launch between.

Each has the `shape`, the `dtype` and the length of the `[rows, width]` array that it stands for.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from jaxmm.ops import fp8

# Whether a result is wanted in FP8: not at all, beside its plain values, or in place of them.
type Fp8Use = Literal["", "also", "only"]

MOST_RUNS = 8  # of the terms that have no shares


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Terms:
    """A sum that is left to the next norm: of a product's runs, or of a token's experts."""

    dtype: Any = field(metadata={"static": True})  # of the sum
    values: Any  # [rows, terms, width], in that type or in float32
    shares: Any = None  # float32[rows, terms], by which they are multiplied
    shared: Any = None  # [rows, width]: one more term, from the expert that all tokens share
    shared_share: Any = None  # float32[rows, 1]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.values.shape[2]

    def __len__(self) -> int:
        return len(self.values)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Fp8Rows:
    """The input of a product that may multiply in FP8. XLA never computes the form that is unused.

    If FP8 was the only use, `values` may be no more exact than the codes.
    """

    values: Any  # [rows, width]
    codes: Any  # uint8[rows, width]
    scales: Any  # float32[rows]: a row's largest element has the code of `fp8.LARGEST`

    @classmethod
    def of(cls, values: Array) -> "Fp8Rows":
        wide = values.astype(jnp.float32)
        scales = jnp.maximum(jnp.abs(wide).max(axis=1), fp8.LEAST_LARGEST) / fp8.LARGEST
        return cls(values, fp8.narrow(wide / scales[:, None]), scales)

    @classmethod
    def of_codes(cls, codes: Array, scales: Array, dtype: Any) -> "Fp8Rows":
        return cls((fp8.widen(codes) * scales[:, None]).astype(dtype), codes, scales)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.values)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Normed:
    """A branch's result, whose own RMS norm is left to the norm that adds it to a residual.

    The two norms have the same epsilon, and weights of the same type.
    """

    branch: Any  # an `Output`
    weight: Any  # [width]
    gain: Any = None  # float32[1], by which the sum with the residual is multiplied

    @property
    def shape(self) -> tuple[int, ...]:
        return self.branch.shape

    @property
    def dtype(self) -> Any:
        return self.branch.dtype

    def __len__(self) -> int:
        return len(self.branch)


type Input = Array | Fp8Rows  # of a product
type Output = Array | Terms  # of a product or a layer
type Addend = Output | Normed  # what an RMS norm adds to its residual


def plain(x: Array | Fp8Rows | Terms) -> Array:
    if isinstance(x, Fp8Rows):
        return x.values
    if not isinstance(x, Terms):
        return x
    values = x.values.astype(jnp.float32)
    if x.shares is not None:
        values *= x.shares[:, :, None]
    total = values.sum(axis=1)
    if x.shared is not None:
        total += x.shared_share * x.shared
    return total.astype(x.dtype)
