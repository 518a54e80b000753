"""Rotary position embeddings for the decoder, over three position axes."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmm.errors import ModelError

type CosSin = tuple[Array, Array]  # cosines and sines, each float32[rows, pairs]


def base_frequencies(theta: float, elements: int) -> np.ndarray:
    """Radians per position for each pair of elements, with transformers' float32 rounding."""
    return 1 / np.float32(theta) ** (np.arange(0, elements, 2, dtype=np.float32) / elements)


class Rotary(NamedTuple):
    tables: tuple[tuple[float, ...], ...]  # frequencies; a second table is for long contexts
    axes: tuple[int, ...]  # the position axis that rotates each pair
    magnitude: float = 1.0
    short_context: int | None = None  # the most tokens that the first of two tables serves

    @classmethod
    def from_config(
        cls, rope: Mapping[str, Any], head_dim: int, context: int, *, interleaved: bool
    ) -> "Rotary":
        """From transformers' `rope_parameters`."""
        elements = int(head_dim * rope.get("partial_rotary_factor", 1))
        kind = rope.get("rope_type", "default")
        paired = head_dim if kind == "proportional" else elements
        frequencies = base_frequencies(rope["rope_theta"], paired)
        axes = _axes(rope["mrope_section"], len(frequencies), interleaved)
        match kind:
            case "default" | "dynamic":  # the second is the identity within the model's context
                pass
            case "linear":
                frequencies = frequencies / rope["factor"]
            case "proportional":  # the pairs are a whole head's, and the slow ones stand still
                frequencies = frequencies / rope.get("factor", 1)
                frequencies[elements // 2 :] = 0
            case "yarn":
                return cls(
                    (tuple(_yarn(rope, frequencies, context)),), axes, _yarn_gain(rope, context)
                )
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
                short_table = tuple(frequencies / rope["short_factor"])
                long_table = tuple(frequencies / rope["long_factor"])
                return cls((short_table, long_table), axes, magnitude, short)
            case other:
                raise ModelError(f"jaxmm does not implement the rotary scaling {other!r}.")
        return cls((tuple(frequencies),), axes)

    def __call__(self, positions: Array, long_context: Array) -> CosSin:
        """Cosines and sines, `[tokens, pairs]`, from `positions[3, tokens]`."""
        short = np.array(self.tables[0], np.float32)
        long = np.array(self.tables[-1], np.float32)
        pair_positions = positions[np.array(self.axes, np.int32)].T
        angles = pair_positions * jnp.where(long_context[:, None], long, short)
        return jnp.cos(angles) * self.magnitude, jnp.sin(angles) * self.magnitude


def stretched_context(rope: Mapping[str, Any]) -> int:
    """The context that YaRN gives, which its config need not state. 0 without YaRN."""
    if rope.get("rope_type") != "yarn" or not rope.get("factor"):
        return 0
    return int(rope["factor"] * rope["original_max_position_embeddings"])


def _yarn_factor(rope: Mapping[str, Any], context: int) -> float:
    return rope.get("factor") or context / rope["original_max_position_embeddings"]


def _yarn(rope: Mapping[str, Any], frequencies: np.ndarray, context: int) -> np.ndarray:
    """Pairs that turn often in the original context keep their speed, and slow ones are slowed."""
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        wavelengths = rope["original_max_position_embeddings"] / (2 * math.pi * times)
        return pairs * math.log(wavelengths, rope["rope_theta"])

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    return frequencies * (1 - slowed + slowed / _yarn_factor(rope, context))


def _yarn_gain(rope: Mapping[str, Any], context: int) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(1, _yarn_factor(rope, context)))

    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return gain(1)


def _axes(sections: tuple[int, ...], pairs: int, interleaved: bool) -> tuple[int, ...]:
    """Each pair's position axis. `sections` counts the pairs that follow time, height and width."""
    if not sections:
        return (0,) * pairs
    if interleaved:
        # Pairs cycle through the axes. Once an axis has its count, time takes its place.
        axes = []
        for pair in range(pairs):
            cycle, axis = divmod(pair, 3)
            axes.append(axis if cycle < sections[axis] else 0)
        return tuple(axes)
    if sum(sections) != pairs:
        raise ModelError(f"mrope_section {sections} does not add up to a head's {pairs} pairs.")
    return tuple(np.repeat(range(len(sections)), sections).tolist())
