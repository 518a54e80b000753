"""Parameters that know which checkpoint tensors they are made from.

A model is only ever built abstractly, so it is also the checkpoint's schema: the loader needs no
table of names beside it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxmm.models.schemes.precision import Precision
from jaxmm.models.splits import Split
from jaxmm.ops.kernel import WeightFormat


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]


class MatrixType(NamedTuple):
    """Of a quantised matrix, which is several parameters."""

    shape: tuple[int, ...]  # [*out, in]
    format: WeightFormat
    ordered: bool  # its columns are sorted by group, so its inputs must be gathered to match
    stacked: bool  # the first axis counts experts, each with its own order


class Source(NamedTuple):
    tensors: tuple[Tensor, ...]
    arrange: Callable[..., np.ndarray]  # the tensors -> the parameter's elements, in its order
    matrix: MatrixType | None = None  # of which the parameter is a part; all parts share the source
    arrange_rows: Callable[..., np.ndarray] | None = None  # the same for any count of columns


class Weight(nnx.Param):
    source: Source
    split: Split | None
    part: str  # of a quantised matrix: codes, scales, gains or order


@dataclass(frozen=True)
class Scope:
    """A prefix of tensor names, with the type and the split of the parameters made under it.

    `scope / "layers" / 3` extends the prefix.
    """

    dtype: Any
    prefix: str = ""
    divided: Split | None = None
    precision: Precision = Precision()  # noqa: RUF009 (it is immutable)
    may_quantise: bool = False  # if not, a quantised tensor is widened as it loads

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def split(self, split: Split | None) -> "Scope":
        """For weights that tensor parallelism divides."""
        return replace(self, divided=split)

    def quantisable(self) -> "Scope":
        return replace(self, may_quantise=True)

    def float32(self) -> "Scope":
        """For small weights that need more than 16 bits."""
        return replace(self, dtype=jnp.float32)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return Tensor(self.prefix + name, shape)

    def weight(self, name: str, *shape: int) -> Weight:
        """A parameter that is one tensor, as it is stored."""
        return self.arranged(shape, np.asarray, self.tensor(name, *shape))

    def arranged(
        self, shape: tuple[int, ...], arrange: Callable[..., np.ndarray], *tensors: Tensor
    ) -> Weight:
        """A parameter that `arrange` makes from tensors as they load, by fusing or padding them."""
        source = Source(tensors, arrange)
        return Weight(jnp.zeros(shape, self.dtype), source=source, split=self.divided, part="")
