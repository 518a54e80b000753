"""Which back ends implement each operation, and how one of them is called."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple

from jaxmm import compat
from jaxmm.errors import SettingsError
from jaxmm.ops import attention, delta, experts, low_rank, product, rowwise, sampler, scaled
from jaxmm.ops.kernel import Chip, Kernel, Launch, Site, Tiles

REFERENCES: dict[str, Callable[..., Any]] = {
    "vit_attention": attention.vit_attention,
    "prefill_attention": attention.prefill_attention,
    "decode_attention": attention.decode_attention,
    "rotary_kv_write": rowwise.rotary_kv_write,
    "rms_norm": rowwise.rms_norm,
    "layer_norm": rowwise.layer_norm,
    "gelu": rowwise.gelu,
    "gated_silu": rowwise.gated_silu,
    "gated_gelu": rowwise.gated_gelu,
    "scaled_product": scaled.scaled_product,
    "router_norm": experts.router_norm,
    "route": experts.route,
    "grouped_product": experts.grouped_product,
    "add_low_rank": low_rank.add_low_rank,
    "delta_conv": delta.delta_conv,
    "delta_prefill": delta.delta_prefill,
    "delta_decode": delta.delta_decode,
    "delta_verify": delta.delta_verify,
    "sample": sampler.sample,
    "product": product.product,
}
_CPU_REFERENCES: dict[str, Callable[..., Any]] = REFERENCES | {"product": product.product_on_cpu}
# These references loop, which would cut a step's CUDA graph at every layer and make the host wait
# for each iteration.
LOOPED_IN_XLA = (
    "vit_attention",
    "prefill_attention",
    "decode_attention",
    "scaled_product",
    "grouped_product",
    "delta_prefill",
    "delta_decode",
    "delta_verify",
    "sample",
)
_PACKAGES = {"pallas": "jaxmm.pallas.mosaic", "triton": "jaxmm.pallas.triton"}


class Choice(NamedTuple):
    """How one site is computed."""

    backend: str  # pallas, triton or xla
    tiles: Tiles = Tiles()


XLA = Choice("xla")


def has_kernels(site: Site) -> bool:
    """If not, XLA serves the site under any --kernels, and the trials and the plan leave it out."""
    return site.op != "product"


def is_last_resort(site: Site) -> bool:
    """Whether XLA's version is used only if no kernel works, and is not timed against them.

    A trial reads every form of `Fp8Rows`, where a step reads one, so it would wrong the kernel.
    """
    return site.op in LOOPED_IN_XLA or bool(site.fp8_result)


def kernels_of(backend: str) -> dict[str, Kernel]:
    """A back end's kernels, by operation. This imports the back end."""
    try:
        compat.jax_triton()  # both need it, and would not miss it until they were traced
        return import_module(_PACKAGES[backend]).KERNELS
    except ModuleNotFoundError as error:
        raise SettingsError(
            f"The {backend} kernels need the package {error.name}. Install jaxmm's cuda12, cuda13 "
            "or plan extra, or pass --kernels xla."
        ) from error


def choices(backend: str, site: Site, chip: Chip) -> list[Choice]:
    """The ways in which a back end can serve a site, its default first."""
    if backend == "xla":
        return [XLA]
    kernel = kernels_of(backend).get(site.op)
    if kernel is None:
        return []
    return [Choice(backend, tiles) for tiles in kernel.tilings(site, chip)]


def bind(op: str, choice: Choice, chip: Chip, interpret: bool = False) -> Callable[..., Any]:
    """A function with the signature of the operation's reference. `interpret` is for the CPU."""
    if choice.backend == "xla":
        return _CPU_REFERENCES[op] if interpret else REFERENCES[op]
    kernel = kernels_of(choice.backend)[op]
    return partial(kernel.run, launch=Launch(chip, choice.tiles, interpret))
