"""8-bit floats (float8_e4m3fn), which the device holds as uint8 codes."""

import jax.numpy as jnp
from jax import Array, lax

LARGEST = 448.0
LEAST_LARGEST = 1e-30  # what a row of zeros counts as its largest element, so that it stays zeros


def narrow(x: Array) -> Array:
    """The nearest code. The type has no infinity, so a plain cast would make a large value NaN."""
    rounded = jnp.clip(x, -LARGEST, LARGEST).astype(jnp.float8_e4m3fn)
    return lax.bitcast_convert_type(rounded, jnp.uint8)


def widen(codes: Array) -> Array:
    """The codes' values in float32."""
    return lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)
