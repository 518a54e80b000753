"""A function that is compiled ahead of time, and the arrays that it takes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jax import ShapeDtypeStruct as Shape

from jaxmm.runtime.addresses import piece_shapes, taking_pieces


class Program(NamedTuple):
    """`function(*reads, *updates, *inputs)` returns `(*updates, result)`.

    `reads` and `updates` name resident arrays, and those in `updates` are donated. `inputs` are
    uploads.
    """

    name: str
    stage: str  # shared by the buckets of one kind of program; vision stands for every encoder
    function: Callable[..., Any]
    reads: tuple[str, ...]
    updates: tuple[str, ...]
    inputs: tuple[Shape, ...]
    calls_a_step: int = 1  # the most whose uploads and results a step has on the device at once

    def arguments(self, resident: Mapping[str, Any]) -> tuple[Any, ...]:
        return (*(resident[name] for name in self.reads + self.updates), *self.inputs)

    def in_pieces(self) -> "Program":
        """The form that is compiled, in which each upload is a list of pieces."""
        function = taking_pieces(self.function, len(self.inputs))
        pieces: Any = tuple(map(piece_shapes, self.inputs))
        return self._replace(function=function, inputs=pieces)
