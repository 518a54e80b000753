"""Brings the weights to the devices on a thread of its own, while the programs compile."""

import threading
from collections.abc import Callable, Iterable

import jax
import numpy as np
from jax.sharding import Mesh

from jaxmm.common.progress import progress
from jaxmm.models.families import Blueprint
from jaxmm.runtime.sharding import place

_POLL_SECONDS = 0.1


class WeightLoader:
    def __init__(
        self, blueprint: Blueprint, open_weights: Callable[[], Iterable[np.ndarray]], mesh: Mesh
    ) -> None:
        self._blueprint = blueprint
        self._open_weights = open_weights
        self._mesh = mesh
        self._arrays: list[jax.Array] = []
        self._loaded_elements = 0
        self._error: BaseException | None = None
        self._discarded = False
        self._placing = threading.Lock()
        # A daemon, because a download cannot be interrupted and must not keep the process alive.
        self._thread = threading.Thread(target=self._load, name="jaxmm-weights", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wait(self) -> list[jax.Array]:
        """Every parameter, on its devices. Raises whatever stopped the loading."""
        total = sum(weight.size for weight in self._blueprint.weights)
        shown = 0
        with progress("Loading weights", total) as advance:
            while self._thread.is_alive():
                self._thread.join(_POLL_SECONDS)
                loaded = self._loaded_elements
                advance(loaded - shown)
                shown = loaded
            if self._error:
                raise self._error
        return self._arrays

    def discard(self) -> None:
        """Stops loading, and frees what has reached the devices."""
        with self._placing:
            self._discarded = True
            while self._arrays:
                self._arrays.pop().delete()

    def _load(self) -> None:
        try:
            for weight, host in zip(self._blueprint.weights, self._open_weights(), strict=True):
                host = host.astype(weight.dtype, copy=False)
                with self._placing:
                    if self._discarded:
                        return
                    self._arrays.append(place(host, weight.split, self._mesh))
                    self._arrays[-1].block_until_ready()  # or host copies would pile up
                self._loaded_elements += weight.size
        except BaseException as error:
            self._error = error
