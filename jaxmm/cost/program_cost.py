"""What one compiled program moves, multiplies and launches, and the time that a card would take."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxmm.cost.hlo import HloLaunch, launches_of
from jaxmm.cost.rates import Rates
from jaxmm.errors import PlanError
from jaxmm.ops import backends
from jaxmm.ops.kernel import HELPER_SCOPE, Load, Site
from jaxmm.ops.scaled import has_fp8_inputs
from jaxmm.ops.selection import Selection
from jaxmm.ops.work import Work, least_work, stored_bytes

# What a report calls each operation, and its kind in `Rates.seconds`.
_PARTS = {
    "vit_attention": ("attention", "vit"),
    "prefill_attention": ("attention", "attention"),
    "decode_attention": ("attention", "attention"),
    "scaled_product": ("products", "product"),
    "router_norm": ("products", "product"),
    "grouped_product": ("experts", "experts"),
    "add_low_rank": ("adapters", "low rank"),
    "delta_prefill": ("delta rule", "delta"),
    "delta_decode": ("delta rule", "delta"),
    "sample": ("sampler", "small"),
}
_ROW_WISE = ("row-wise kernels", "small")
_XLA_PARTS = {"product": "products", "collective": "collectives", "fusion": "XLA's fusions"}


class Cost(NamedTuple):
    part: str  # of a step, such as products or attention
    launches: int
    bytes: float
    flops: float
    seconds: float
    # Whatever the kernels: the bytes of weights and caches, and the products of real rows.
    needed: Work = Work(0)


class ProgramCost:
    def __init__(self, hlo_text: str, sites: Sequence[Site], selection: Selection) -> None:
        self._chip = selection.chip
        self._xla_launches: Counter[HloLaunch] = (
            Counter()
        )  # without their scopes, so layers' are alike
        self._calls: Counter[tuple[Site, int]] = Counter()  # by site and rows
        self._second_launches: Counter[Site] = Counter()  # whose time is in their site's first
        by_scope = {site.scope: site for site in sites}
        for launch in launches_of(hlo_text):
            if launch.kind != "kernel":
                self._xla_launches[launch._replace(scopes=())] += 1
                continue
            site = next((by_scope[name] for name in launch.scopes if name in by_scope), None)
            if site is None:
                raise PlanError(f"No site claims the kernel at {'/'.join(launch.scopes)}.")
            if HELPER_SCOPE in launch.scopes:
                self._second_launches[site] += 1
            else:
                self._calls[site, launch.rows] += 1
        self._choices = {site: selection.choice(site) for site, _ in self._calls}
        self._kernels = {
            site: backends.kernels_of(choice.backend)[site.op]
            for site, choice in self._choices.items()
        }

    def costs(self, load: Load, filled: float, rates: Rates, scale: float = 1) -> Iterator[Cost]:
        """Of one call that holds `load`. `filled` is the share of its bucket that is not padding.

        Our kernels skip the padding, and XLA's launches do not. With a `scale`, the program stands
        for a bucket of that times its rows: all but the reading of weights is in proportion.
        """
        for launch, count in self._xla_launches.items():
            moved = launch.weight_bytes + (launch.bytes - launch.weight_bytes) * scale
            flops = launch.flops * scale
            seconds = rates.seconds(launch.kind, Work(moved, flops))
            needed = Work(count * launch.weight_bytes, count * flops * filled)
            part = _XLA_PARTS[launch.kind]
            yield Cost(part, count, count * moved, count * flops, count * seconds, needed)
        for (site, rows), count in self._calls.items():
            yield self._kernel_cost(site, rows * scale * filled, count, load, rates)
        for site, count in self._second_launches.items():
            yield Cost(_PARTS[site.op][0], count, 0, 0, 0)

    def _kernel_cost(self, site: Site, rows: float, count: int, load: Load, rates: Rates) -> Cost:
        part, kind = _PARTS.get(site.op, _ROW_WISE)
        least = least_work(site, rows, load)
        tiles = self._choices[site].tiles
        kernel = self._kernels[site]
        moved = least.bytes + kernel.extra_bytes(site, tiles, self._chip, rows, load)
        flops = least.flops * kernel.flops_factor(tiles)
        if moved == 0:  # there is nothing for it in this step, and its blocks leave at once
            kind = "small"
        is_fp8 = site.weights is not None and has_fp8_inputs(site.weights, site.dtype, self._chip)
        seconds = rates.seconds(kind, Work(moved, flops, is_fp8, site.fp8_input))
        # The floor is at the rate of 16-bit products, so FP8's count as fewer.
        needed_flops = least.flops / rates.fp8_speedup if is_fp8 else least.flops
        needed = Work(count * stored_bytes(site, rows, load), count * needed_flops)
        return Cost(part, count, count * moved, count * flops, count * seconds, needed)


def total(costs: Sequence[Cost], part: str = "total") -> Cost:
    return Cost(
        part,
        sum(cost.launches for cost in costs),
        sum(cost.bytes for cost in costs),
        sum(cost.flops for cost in costs),
        sum(cost.seconds for cost in costs),
        Work(sum(cost.needed.bytes for cost in costs), sum(cost.needed.flops for cost in costs)),
    )
