"""What a back end offers for an operation, and what it is told at launch."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxmm.ops.handover import Fp8Use

# The `jax.named_scope` of a launch that only prepares or finishes an operation's main kernel.
HELPER_SCOPE = "helper"


class Chip(NamedTuple):
    """What a kernel must know of its GPU."""

    capability: int  # 90 is sm_90
    sms: int
    shared_memory_bytes: int  # the most that one block may use

    @property
    def has_async_products(self) -> bool:
        """wgmma or tcgen05, which read their operands from shared memory."""
        return self.capability in (90, 100, 103)


class WeightFormat(NamedTuple):
    """How a quantised matrix lies on the device. `ops/scaled.py` has the layouts."""

    kind: str  # fp8, int4 or nvfp4
    group: int  # consecutive inputs with one scale: a power of two, or 0 for all of them
    shared_by: int = 1  # consecutive outputs with one scale
    fp8_inputs: bool = False  # whether the other operand may be rounded to FP8 too

    @property
    def codes_per_item(self) -> int:
        """Of the array of codes."""
        return 1 if self.kind == "fp8" else 4


class Site(NamedTuple):
    """An operation with all that a model fixes of it. The row count varies with the bucket.

    Whatever a kernel compiles in must be here, or a trial would check other code than is served.
    """

    op: str
    dtype: str
    width: int  # the last axis: the head size in attention and in a norm per head
    heads: int = 1  # KV or key heads in the decoder, or experts, or adapters' slots
    group: int = 1  # query or value heads for each, pairs for each input row, choices, or a rank
    span: int = 0  # the longest segment in ViT attention; 0 if only the bucket bounds it
    form: str = "tanh"  # of GELU
    qk_norm: bool = False  # in the rotary KV write
    norm_values: bool = False  # there too
    kv_members: int = 2  # there too: 1 if keys also give the values, and 0 for queries alone
    outputs: int = 0  # of a matrix, or the delta rule's value size, or its convolution's taps
    residual: bool = True  # whether a norm adds one first
    rotary_half: int = 0  # how many pairs of a head's elements rotate; 0 means all
    weight_dtype: str = ""  # of a weight, or of GELU's bias; empty means `dtype`
    eps: float = 1e-5  # of a norm
    scale: float = 0.0  # of attention's scores; 0 means one over the root of `width`
    weights: WeightFormat | None = None  # of a product's or an expert's matrix; None if it is plain
    few_rows: bool = False  # for each matrix, as in a decode step, so that reading it is the cost
    fp8_kv: bool = False  # whether the pages hold FP8 codes
    window: int = 0  # the most keys that a query sees up to its own, with that one; 0 means all
    looks_ahead: bool = False  # whether a prefill's tokens may see later ones, as an image's do
    result_dtype: str = ""  # of a product; empty means `dtype`
    drafts: int = 0  # in decode attention, where `group` then counts their queries too
    gated: bool = False  # whether a grouped product ends with the gated SiLU of its two halves
    gelu_gate: bool = False  # whether it has the tanh form of GELU in place of that SiLU
    normalised: bool = False  # whether the shares of a token's experts add up to 1
    fp8_result: Fp8Use = ""  # of a norm or a gated activation
    fp8_input: bool = False  # whether a product's input comes already rounded
    as_terms: bool = False  # whether a product leaves the sum of its runs to the next norm
    terms: int = 0  # the most in which a norm's input comes; 0 if it comes summed
    has_shares: bool = False  # whether those are experts' results
    shared_expert: bool = False  # whether a norm adds its result too, or a router gives its share
    is_normed: bool = False  # whether a norm's input is `Normed`
    has_gain: bool = False  # whether that has one, or each expert has one for its shares

    @property
    def scope(self) -> str:
        """The name under which its launches appear in a compiled program, and in a profile."""
        return f"{self.op}_{zlib.crc32(repr(self).encode()):08x}"


class Tiles(NamedTuple):
    """One way to cut up an operation. A kernel's header says which fields it reads."""

    rows: int = 0
    columns: int = 0
    warps: int = 0
    stages: int = 0
    padded_head: int = 0  # the size to which a head is padded for this kernel alone; 0 if it is not
    depth: int = 0  # the inputs that a product takes in each step
    unroll: int = 1  # the steps in one turn of its loop
    parts: int = 1  # in which it takes a tile's outputs: one after another, or a block each

    @property
    def sizes(self) -> dict[str, int]:
        """The fields that are set, for showing."""
        defaults = self._field_defaults
        return {name: size for name, size in self._asdict().items() if size != defaults[name]}


class Launch(NamedTuple):
    """A kernel's static `launch` argument."""

    chip: Chip
    tiles: Tiles
    interpret: bool = False  # run on the CPU, in the back end's interpreter


class Load(NamedTuple):
    """What a step holds, without its padding."""

    decodes: tuple[int, ...] = ()  # each one's KV length
    chunks: tuple[tuple[int, int], ...] = ()  # each one's tokens, and its KV length with them
    crops: tuple[int, ...] = ()  # each one's patches

    @property
    def tokens(self) -> int:
        return len(self.decodes) + sum(tokens for tokens, _ in self.chunks)


def _nothing_extra(site: Site, tiles: Tiles, chip: Chip, rows: float, load: Load) -> float:
    return 0


def _once(tiles: Tiles) -> float:
    return 1


class Kernel(NamedTuple):
    """One back end's version of one operation."""

    # The XLA reference's signature plus `launch`, under one `jax.jit` that all layers share.
    run: Callable[..., Any]
    # The tilings worth timing, the default first. Empty if the kernel cannot serve the site.
    tilings: Callable[[Site, Chip], list[Tiles]]
    # For the cost model: what it moves beyond its operation's `work.least_work`.
    extra_bytes: Callable[[Site, Tiles, Chip, float, Load], float] = _nothing_extra
    # And how many times over it does that work's products.
    flops_factor: Callable[[Tiles], float] = _once
