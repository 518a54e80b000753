"""Traces and lowers each kind of layer once, however often a model repeats it."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Protocol

import jax
from jax import Array

from jaxmm.ops.calls import Ops


class Layer(Protocol):
    @property
    def kind(self) -> Hashable:
        """Layers of one kind differ only in their weights' values."""

    @property
    def __call__(self) -> Callable[..., Any]:
        """Takes the `Ops`, then arrays."""


class Repeater:
    """Calls layers within one forward pass. XLA inlines the calls, so they cost nothing to run."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._functions: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, layer: Layer, *arguments: Any) -> Any:
        weights, structure = jax.tree.flatten(layer)

        def call_layer(
            weights: list[Array], live: Array, adapters: Array | None, *arguments: Any
        ) -> Any:
            ops = replace(self._ops, live=live, adapters=adapters)
            return jax.tree.unflatten(structure, weights)(ops, *arguments)

        if layer.kind not in self._functions:
            self._functions[layer.kind] = jax.jit(call_layer)
        return self._functions[layer.kind](weights, self._ops.live, self._ops.adapters, *arguments)
