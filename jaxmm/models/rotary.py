"""Rotary position embeddings for the decoder, over three position axes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmm.errors import ModelError


class Rotary(NamedTuple):
    frequencies: tuple[float, ...]  # radians per position, one for each pair of elements
    axes: tuple[int, ...]  # the position axis that turns each pair

    @classmethod
    def from_config(cls, rope: Mapping[str, Any], head_dim: int) -> "Rotary":
        """From transformers' `rope_parameters`. Its float32 rounding is kept."""
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / head_dim
        frequencies = 1 / np.float32(rope["rope_theta"]) ** exponents
        match rope.get("rope_type", "default"):
            case "default":
                pass
            case "llama3":
                # Pairs that turn often within the original context keep their speed, those that
                # turn seldom slow down by the factor, and those between get a blend.
                turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
                kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
                frequencies = frequencies * (kept + (1 - kept) / rope["factor"])
            case other:
                raise ModelError(f"jaxmm does not implement the rotary scaling {other!r}.")
        return cls(tuple(frequencies.tolist()), (0,) * len(frequencies))

    def __call__(self, positions: Array) -> tuple[Array, Array]:
        """Cosines and sines, `[tokens, pairs]`, from `positions[3, tokens]`."""
        turned = positions[np.array(self.axes, np.int32)].T.astype(jnp.float32)
        angles = turned * np.array(self.frequencies, np.float32)
        return jnp.cos(angles), jnp.sin(angles)
