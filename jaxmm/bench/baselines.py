"""What our kernels are timed against: the card's own limits, cuDNN, and PyTorch's attention."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxmm.runtime.compiler_options import compiler_options
from jaxmm.tuning.trial import on_gpu, seconds_for


class Dense(NamedTuple):
    """The same attention over contiguous, equal-length sequences, as those libraries take it."""

    batch: int
    queries: int
    keys: int
    kv_heads: int
    group: int
    head_dim: int
    causal: bool = False

    @property
    def flops(self) -> int:
        pairs = self.batch * self.kv_heads * self.group * self.queries * self.keys
        if self.causal:
            pairs //= 2
        return 4 * pairs * self.head_dim  # two products, each with a multiply and an add

    @property
    def shapes(self) -> list[tuple[int, int, int, int]]:
        """The shapes of q, k and v: batch, length, heads, head size."""
        kv = self.batch, self.keys, self.kv_heads, self.head_dim
        return [(self.batch, self.queries, self.kv_heads * self.group, self.head_dim), kv, kv]


def _normal(*shape: int) -> jax.Array:
    # Zeros would draw less power, and so run at a higher clock than real data does.
    return jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)


def copy_bytes_per_second() -> float:
    """The device's memory bandwidth, counting bytes read and bytes written."""
    x = _normal(2**29 if on_gpu() else 2**16)
    negate = jax.jit(jnp.negative)
    negate(x).block_until_ready()
    return 2 * x.nbytes / seconds_for(lambda: negate(x))


def matrix_flops_per_second() -> float:
    size = 8192 if on_gpu() else 128
    x = _normal(size, size)
    # With the engine's options this is cuBLAS's product, and no time goes on tuning XLA's own.
    options = compiler_options() if on_gpu() else None
    product = jax.jit(lambda a, b: a @ b.T, compiler_options=options)
    product(x, x).block_until_ready()
    return 2 * size**3 / seconds_for(lambda: product(x, x))


def cudnn_seconds(dense: Dense) -> float:
    @jax.jit
    def attend(inputs: list[list[jax.Array]]) -> list[jax.Array]:
        return [
            jax.nn.dot_product_attention(q, k, v, is_causal=dense.causal, implementation=library)
            for q, k, v in inputs
        ]

    # With no GPU, JAX's own attention stands in, so that the rest of this code still runs.
    library: Literal["cudnn", "xla"] = "cudnn" if on_gpu() else "xla"
    inputs = [[_normal(*shape) for shape in dense.shapes]] * 4  # several a launch, as ours get
    jax.block_until_ready(attend(inputs))
    return seconds_for(lambda: attend(inputs)) / len(inputs)


def sdpa_seconds(dense: Dense) -> float:
    import torch

    device = "cuda" if on_gpu() else "cpu"
    q, k, v = (
        torch.randn(shape, dtype=torch.bfloat16, device=device).transpose(1, 2)
        for shape in dense.shapes
    )
    calls = 4

    def launch() -> object:
        for _ in range(calls):
            torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=dense.causal, enable_gqa=dense.group > 1
            )
        return torch.cuda.current_stream().record_event() if on_gpu() else None

    seconds = seconds_for(launch, wait=lambda event: event and event.synchronize())
    torch.cuda.empty_cache()
    return seconds / calls
