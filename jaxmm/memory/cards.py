"""The GPUs that jaxmm can plan and compile for on a machine that has none."""

import logging
import re
from importlib.util import find_spec
from typing import NamedTuple

from jax.experimental import topologies
from jax.sharding import Mesh

from jaxmm import compat
from jaxmm.common.units import MIB, parse_bytes
from jaxmm.errors import PlanError, SettingsError
from jaxmm.ops.calls import AXIS
from jaxmm.ops.kernel import Chip

logger = logging.getLogger("jaxmm")


class Card(NamedTuple):
    name: str  # for --gpu
    title: str  # the driver's
    chip: Chip
    memory_bytes: int  # as the driver reports it, which is less than the nominal size
    bandwidth_gb_s: float
    tflops: float  # nominal and dense, in 16 bits with float32 sums


def _chip(capability: int, sms: int) -> Chip:
    shared_memory_bytes = {80: 166_912, 90: 232_448, 100: 232_448, 103: 232_448}
    return Chip(capability, sms, shared_memory_bytes.get(capability, 101_376))


# docs/internals/performance.md gives the figures' sources.
_KNOWN = (
    Card("a100-40gb", "NVIDIA A100-SXM4-40GB", _chip(80, 108), 42_298_834_944, 1555, 312),
    Card("a100-80gb", "NVIDIA A100-SXM4-80GB", _chip(80, 108), 85_100_068_864, 2039, 312),
    Card("a10g", "NVIDIA A10G", _chip(86, 80), 22_502 * MIB, 600, 70),
    Card("a6000", "NVIDIA RTX A6000", _chip(86, 84), 51_041_271_808, 768, 155),
    Card("rtx3090", "NVIDIA GeForce RTX 3090", _chip(86, 82), 24_259 * MIB, 936, 70),
    Card("l4", "NVIDIA L4", _chip(89, 58), 22_478 * MIB, 300, 121),
    Card("l40s", "NVIDIA L40S", _chip(89, 142), 45_373 * MIB, 864, 362),
    Card("rtx4090", "NVIDIA GeForce RTX 4090", _chip(89, 128), 24_080 * MIB, 1008, 165),
    Card("rtx5090", "NVIDIA GeForce RTX 5090", _chip(120, 170), 32_199 * MIB, 1792, 240),
    Card("rtx-pro-6000", "NVIDIA RTX PRO 6000", _chip(120, 188), 103_079_215_104, 1792, 468),
    Card("h100", "NVIDIA H100 80GB HBM3", _chip(90, 132), 84_942_979_072, 3352, 989),
    Card("h100-pcie", "NVIDIA H100 PCIe", _chip(90, 114), 84_942_979_072, 2039, 757),
    Card("h20", "NVIDIA H20", _chip(90, 78), 97_285 * MIB, 4000, 148),
    Card("h200", "NVIDIA H200", _chip(90, 132), 151_397_597_184, 4800, 989),
    Card("b200", "NVIDIA B200", _chip(100, 148), 191_502_876_672, 7672, 2250),
    Card("b300", "NVIDIA B300 SXM6 AC", _chip(103, 148), 287_416_123_392, 7672, 2250),
)
CARDS = {card.name: card for card in _KNOWN}
OWN_CARD = "h100:memory=94GiB:bandwidth=3900:name=h100-nvl"
# XLA takes a program whose arguments pass four fifths of the device for an error, and then
# recomputes values to save memory, which changes its temporaries. The plan judges what fits.
_BOUNDLESS_BYTES = 2**50


def find_card(text: str) -> Card:
    """A known card, or one like it with other figures, as in `OWN_CARD`."""
    text = text.strip().lower()
    name, *changes = text.split(":")
    if name not in CARDS:
        raise SettingsError(
            f"--gpu {name} is not a known card. Choose from {', '.join(CARDS)}, or describe your "
            f"own, like {OWN_CARD}."
        )
    card = CARDS[name]._replace(name=text)
    for change in changes:
        key, _, value = change.partition("=")
        if key == "memory":
            card = card._replace(memory_bytes=parse_bytes("--gpu's memory", value))
        elif key == "bandwidth" and (number := re.fullmatch(r"([1-9]\d*\.?\d*)(gb/s)?", value)):
            card = card._replace(bandwidth_gb_s=float(number[1]))
        elif key == "name" and re.fullmatch(r"[\w.-]+", value) and value not in CARDS:
            card = card._replace(name=value)
        else:
            raise SettingsError(
                f"--gpu cannot hold {change!r:.40}. A card of your own is like {OWN_CARD}, with "
                "the bandwidth in GB/s and a name that no known card has."
            )
    return card


def card_titled(title: str) -> Card | None:
    return next((card for card in _KNOWN if card.title == title), None)


def largest_of_generation(card: Card) -> Card:
    """The card for which forecasts compile, so that a generation's cards share their programs.

    Split kernels' scratch grows with the SMs, so the others need the same or a little less.
    """
    generation = [each for each in _KNOWN if each.chip.capability == card.chip.capability]
    return max(generation, key=lambda each: each.chip.sms, default=card)


def has_cuda_plugin() -> bool:
    return any(find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def compile_only_mesh(card: Card, count: int = 1) -> Mesh:
    """Devices that XLA can compile for, though nothing can run on them."""
    if not has_cuda_plugin():
        raise SettingsError(
            "Compiling for a GPU needs JAX's CUDA plugin. In jaxmm's folder, run: "
            'pip install ".[plan]"'
        )
    try:
        compat.start_jax()
    except PlanError as error:
        logger.warning(f"{error} A forecast needs no driver, so this process keeps to the CPU.")
        compat.keep_to_the_cpu()
    chip = card.chip
    major, minor = divmod(chip.capability, 10)
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    # The figures that do not come from the card only steer XLA's cost model.
    description = f"""
        platform_name: "CUDA"
        device_description_str: "{card.title}"
        runtime_version {{ major: 12 minor: 9 }}
        dnn_version_info {{ major: 9 minor: 10 }}
        gpu_device_info {{
            driver_version: "12.9.0"
            runtime_version: "12.9.0"
            cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
            core_count: {chip.sms}
            device_memory_size: {_BOUNDLESS_BYTES}
            memory_bandwidth: {int(card.bandwidth_gb_s * 10**9)}
            shared_memory_per_block: {48 * 1024}
            shared_memory_per_block_optin: {chip.shared_memory_bytes}
            shared_memory_per_core: {chip.shared_memory_bytes + 1024}
            threads_per_warp: 32
            threads_per_block_limit: 1024
            threads_per_core_limit: {2048 if chip.capability in (80, 90, 100, 103) else 1536}
            registers_per_block_limit: 65536
            registers_per_core_limit: 65536
            block_dim_limit_x: {2**31 - 1}
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
            fpus_per_core: 128
            clock_rate_ghz: 1.7
            l2_cache_size: {40 * MIB}
        }}
    """
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology=f"1x1x{count}"
    )
    return Mesh(topology.devices, (AXIS,))
