"""Rotary position embeddings for the decoder, over three position axes."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmm.errors import ModelError


def base_frequencies(theta: float, elements: int) -> np.ndarray:
    """Radians per position for each pair of elements, with transformers' float32 rounding."""
    return 1 / np.float32(theta) ** (np.arange(0, elements, 2, dtype=np.float32) / elements)


class Rotary(NamedTuple):
    tables: tuple[tuple[float, ...], ...]  # frequencies; a second table is for long contexts
    axes: tuple[int, ...]  # the position axis that turns each pair
    magnitude: float = 1.0
    short_context: int | None = None  # the most tokens that the first of two tables serves

    @classmethod
    def from_config(
        cls, rope: Mapping[str, Any], head_dim: int, context: int, *, interleaved: bool
    ) -> "Rotary":
        """From transformers' `rope_parameters`."""
        elements = int(head_dim * rope.get("partial_rotary_factor", 1))
        frequencies = base_frequencies(rope["rope_theta"], elements)
        axes = _axes(rope["mrope_section"], len(frequencies), interleaved)
        match rope.get("rope_type", "default"):
            case "default" | "dynamic":  # the second is the identity within the model's context
                pass
            case "llama3":
                # Pairs that turn often within the original context keep their speed, those that
                # turn seldom slow down by the factor, and those between get a blend.
                turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
                kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
                frequencies = frequencies * (kept + (1 - kept) / rope["factor"])
            case "longrope":
                short = rope["original_max_position_embeddings"]
                stretch = max(1, rope.get("factor") or context / short)
                magnitude = rope.get("attention_factor") or (1 + math.log(stretch, short)) ** 0.5
                tables = (frequencies / rope[f"{name}_factor"] for name in ("short", "long"))
                return cls(tuple(map(tuple, tables)), axes, magnitude, short)
            case other:
                raise ModelError(f"jaxmm does not implement the rotary scaling {other!r}.")
        return cls((tuple(frequencies),), axes)

    def __call__(self, positions: Array, long_context: Array) -> tuple[Array, Array]:
        """Cosines and sines, `[tokens, pairs]`, from `positions[3, tokens]`."""
        short, long = (np.array(self.tables[i], np.float32) for i in (0, -1))
        turned = positions[np.array(self.axes, np.int32)].T.astype(jnp.float32)
        angles = turned * jnp.where(long_context[:, None], long, short)
        return jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude


def _axes(sections: tuple[int, ...], pairs: int, interleaved: bool) -> tuple[int, ...]:
    """`sections` counts the pairs that follow time, height and width."""
    if not sections:
        return (0,) * pairs
    if interleaved:
        return tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in range(pairs))
    if sum(sections) != pairs:
        raise ModelError(f"mrope_section {sections} does not add up to a head's {pairs} pairs.")
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))
