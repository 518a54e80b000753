"""Each card's constants in the cost model, and the time that they give a launch.

They are fitted to NVIDIA's measurements of vLLM's kernels, from ai-dynamo/aiconfigurator at
095f58a51c (Apache-2.0), by scripts/measurements/fit_rates.py. So a modelled time assumes that our
kernels are as fast as those, except in the two places where we run something else.
"""

import math
from typing import NamedTuple

from jaxmm.memory.cards import CARDS, Card, card_titled
from jaxmm.ops.work import Work


class Rates(NamedTuple):
    memory_gb_s: float
    # TFLOP/s in 16 bits.
    product_tflops: float
    attention_tflops: float
    vit_tflops: float
    experts_tflops: float
    delta_tflops: float
    # What a launch takes, in microseconds, however little it does.
    small_us: float
    product_us: float
    attention_us: float  # with its merge
    vit_us: float
    delta_us: float
    # An all-reduce.
    collective_us: float
    collective_gb_s: float
    fp8_speedup: float  # of large products on FP8 tensor cores, over 16 bits

    def seconds(self, kind: str, work: Work) -> float:
        """The time of one launch. Any `kind` that is not named here is a small kernel."""
        if kind == "collective":
            return self.collective_us / 1e6 + work.bytes / self.collective_gb_s / 1e9
        latency_us, tflops = {
            "product": (self.product_us, self.product_tflops),
            "attention": (self.attention_us, self.attention_tflops),
            "vit": (self.vit_us, self.vit_tflops),
            "experts": (self.attention_us, self.experts_tflops),
            "low rank": (2 * self.product_us, self.experts_tflops),  # two launches
            "delta": (self.delta_us, self.delta_tflops),
        }.get(kind, (self.small_us, self.product_tflops))
        if work.is_fp8:
            tflops *= self.fp8_speedup
        if work.is_fp8 and not work.is_rounded:
            latency_us += self.small_us  # to round its input
        reading = work.bytes / self.memory_gb_s / 1e9
        multiplying = work.flops / tflops / 1e12
        # The two overlap, though not wholly where they are about equal.
        return latency_us / 1e6 + math.cbrt(reading**3 + multiplying**3)

    def floor_seconds(self, work: Work) -> float:
        """With no launch to pay for, and the card's best rates throughout."""
        return max(work.bytes / self.memory_gb_s / 1e9, work.flops / self.product_tflops / 1e12)


FITTED = {
    "a100-80gb": Rates(1500, 243, 154, 154, 116, 36.8, 2.37, 5.35, 19.7, 19.7, 3.21, 5.52, 106, 1),
    "b200": Rates(6970, 1650, 948, 780, 1190, 136, 3.79, 4.01, 10.6, 11.3, 4.13, 7.47, 275, 1.17),
    "h100": Rates(2680, 798, 478, 451, 586, 121, 2.37, 3.35, 15.9, 12.3, 3.21, 4.68, 190, 1.32),
    "h200": Rates(3540, 794, 477, 450, 671, 118, 2.85, 3.39, 16.4, 12.1, 3.4, 4.73, 201, 1.47),
    "l40s": Rates(718, 232, 147, 181, 153, 30.4, 1.32, 1, 9.24, 5.12, 1, 13.3, 17.5, 1.41),
    "rtx-pro-6000": Rates(
        1620, 372, 222, 293, 190, 54.8, 1.56, 3.44, 11.7, 6.18, 1.33, 13.3, 17.5, 1.8
    ),
}
# The other cards have no published timings. Each takes those of a card like it, scaled by the two
# cards' nominal bandwidths and tensor rates.
_LIKE = {
    "a100-40gb": "a100-80gb",
    "a10g": "l40s",
    "a6000": "l40s",
    "b300": "b200",
    "h100-pcie": "h100",
    "h20": "h200",
    "l4": "l40s",
    "rtx3090": "l40s",
    "rtx4090": "l40s",
    "rtx5090": "rtx-pro-6000",
}
# Neither of these has been timed. The published all-reduce is vLLM's own, and ours is NCCL's.
_NCCL_EXTRA_US = 7
# On these cards vLLM's attention is written for the card, and ours is plain Triton with no TMA.
_BLACKWELL_CAPABILITIES = 100, 103
_BLACKWELL_ATTENTION_SHARE = 0.5


def timed_card(card: Card) -> Card:
    """The card with published timings that this one's rates come from. It may be the same."""
    known = card_titled(card.title) or card  # which a user's own card is a copy of
    return CARDS[_LIKE.get(known.name, known.name)]


def rates_of(card: Card) -> Rates:
    timed = timed_card(card)
    rates = FITTED[timed.name]
    if "PCIe" in card.title:  # the card like it has NVLink
        over_pcie = FITTED["rtx-pro-6000"]
        rates = rates._replace(
            collective_us=over_pcie.collective_us, collective_gb_s=over_pcie.collective_gb_s
        )
    tensor_ratio = card.tflops / timed.tflops
    attention_ratio = tensor_ratio
    if card.chip.capability in _BLACKWELL_CAPABILITIES:
        attention_ratio *= _BLACKWELL_ATTENTION_SHARE
    return rates._replace(
        collective_us=rates.collective_us + _NCCL_EXTRA_US,
        memory_gb_s=rates.memory_gb_s * card.bandwidth_gb_s / timed.bandwidth_gb_s,
        product_tflops=rates.product_tflops * tensor_ratio,
        attention_tflops=rates.attention_tflops * attention_ratio,
        vit_tflops=rates.vit_tflops * attention_ratio,
        experts_tflops=rates.experts_tflops * tensor_ratio,
        delta_tflops=rates.delta_tflops * tensor_ratio,
    )
