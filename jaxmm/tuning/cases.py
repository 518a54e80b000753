"""The inputs on which a site's candidates are checked and timed."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxmm.common.units import MIB, PAGE
from jaxmm.ops import samples
from jaxmm.ops.experts import ROUTER_NORM_ROWS
from jaxmm.ops.handover import MOST_RUNS
from jaxmm.ops.kernel import Site
from jaxmm.ops.low_rank import FEW_ADAPTED_ROWS
from jaxmm.ops.samples import Sample
from jaxmm.ops.scaled import FEW_ROWS
from jaxmm.runtime.sites import SiteCall

PAST_THE_CACHE = 256 * MIB  # of a product's weights: twice the largest L2, which Blackwell has
_TIMED_BYTES = 128 * MIB  # what sizes the cases of decode attention and the row-wise kernels


class Case(NamedTuple):
    """A recipe for a sample, small enough to send to a child and to use as a key."""

    site: Site
    make: Callable[..., Sample]
    sizes: tuple[Any, ...]  # the arguments of `make` after the site
    timed: bool = True  # if not, it reaches another variant, and only the chosen kernel runs it

    def sample(self) -> Sample:
        return self.make(self.site, *self.sizes)


def cases_for(site: Site, *, tiny: bool) -> list[Case]:
    """Ragged, padded loads like a server's, the timed ones first. Tiny ones suit the interpreters.

    Together they launch every variant of a kernel that a bucket can, as test_coverage.py checks.
    """
    row_bytes = site.heads * site.width * jnp.dtype(site.dtype).itemsize
    match site.op:
        case "vit_attention":
            rows = 128 if tiny else 16384
            longest = min(site.span or (90 if tiny else 4096), rows // 2)
            lengths = (longest - 3,) + (longest,) * (rows // longest - 1)
            return [Case(site, samples.packed, (lengths, rows))]
        case "prefill_attention":
            chunks = ((21, 90), (5, 5)) if tiny else ((1900, 5000), (1200, 1200), (900, 930))
            follow_up = _chunks(site, (9, 530) if tiny else (32, 16_000))  # its keys are split
            return [
                Case(
                    site, samples.paged, ((70, 1), _chunks(site, *chunks), 8, 32 if tiny else 4096)
                ),
                Case(site, samples.paged, ((), follow_up, 8, 32 if tiny else 128), timed=False),
            ]
        case "decode_attention":
            longest = 150 if tiny else min(8192, _TIMED_BYTES // 32 // row_bytes)
            count = 3 if tiny else 64
            held = partial(_held, site, 1 + site.drafts)
            batch = tuple(held(longest * (i + 1) // count) for i in range(count - 1))
            one_long = (held(300 if tiny else 16_000),)  # which is split across blocks
            mixed = (site.window + 37 if site.window else 300, 5)  # a window starts within a page
            return [
                Case(site, samples.paged, (batch, (), count, count)),
                Case(site, samples.paged, (one_long, (), 1, 1)),
                Case(site, samples.paged, (mixed, ((9, 9),), 4, 16, True), timed=False),
            ]
        case "scaled_product":
            if tiny:
                return [Case(site, samples.scaled, (8, 5))]
            if not site.few_rows:
                return [Case(site, samples.scaled, (4096, 4093))]
            # The rows set the height of a tile, and whether the inputs are cut into runs.
            timed = [Case(site, samples.scaled, (rows, rows)) for rows in (1, 64)]
            heights = 32, 128, 192, FEW_ROWS
            others = [Case(site, samples.scaled, (n, n - 3), timed=False) for n in heights]
            return timed + others
        case "grouped_product":
            # The pairs for each expert set the height of a tile: 16 and 32 rows, or 128 and 64.
            if tiny:
                few = site._replace(heads=min(site.heads, 4))
                return [_routed(few, 8), _routed(few, 24, timed=False)]
            if site.few_rows:
                return [_routed(site, 2), _routed(site, 0), _routed(site, 12, timed=False)]
            return [_routed(site, 256), _routed(site, 24)]
        case "route":
            # A decode's few tokens take one launch, and more take two.
            many = 20 if tiny else 4096
            return [Case(site, samples.routing, sizes) for sizes in ((8, 7), (many, many - 3))]
        case "rms_norm" if site.terms and not site.has_shares:
            # One run comes in the model's type, and more in float32.
            rows = 8 if tiny else 64
            return [
                Case(site, samples.rowwise, (rows, rows - 3, runs), timed=runs > 1)
                for runs in (MOST_RUNS - 1, 1)
            ]
        case "router_norm":
            runs = (MOST_RUNS - 1, 1) if site.terms else (1,)
            sizes = ROUTER_NORM_ROWS, ROUTER_NORM_ROWS - 3
            return [Case(site, samples.router_norm, (*sizes, n), timed=n == runs[0]) for n in runs]
        case "add_low_rank":  # a decode's rows, and a prefill's
            sizes = (8, FEW_ADAPTED_ROWS + 1) if tiny else (32, 4096)
            return [Case(site, samples.adapted, (rows,)) for rows in sizes]
        case "delta_conv":
            count = 3 if tiny else 64
            return [Case(site, samples.convolved, (count - 1, count))]
        case "delta_prefill":
            lengths = (70, 5) if tiny else (1900, 1200, 900)
            return [Case(site, samples.recurrent, (2, lengths, 8, 96 if tiny else 4096))]
        case "delta_decode":
            count = 3 if tiny else 64
            return [Case(site, samples.recurrent, (count - 1, (), count, count))]
        case "delta_verify":
            counts = (3, 2, 1) if tiny else (4, 4, 1, 3, 4) * 6
            return [Case(site, samples.drafted, (counts, len(counts) + 2, 4 * len(counts) + 8))]
        case "sample":
            rows = 2 if tiny else 64
            usual = Case(site, samples.sampling, (rows, rows - 1, False))
            return [usual, Case(site, samples.sampling, (16, 14, True), timed=False)]
        case "rotary_kv_write":
            rows = 8 if tiny else 8192
            return [Case(site, samples.rotary, (rows, rows - 3))]
        case _:
            rows = 8 if tiny else _TIMED_BYTES // max(2, site.terms) // row_bytes
            return [Case(site, samples.rowwise, (rows, rows - 3))]


def case_like(call: SiteCall) -> Case:
    """A case with the shapes of one call in a program, and no padding."""
    site, rows, requests, has_into = call
    share = rows // max(requests, 1)
    recipe: tuple[Callable[..., Sample], tuple[Any, ...]]
    match site.op:
        case "vit_attention":
            longest = min(site.span or 1024, rows)
            lengths = tuple(min(longest, rows - start) for start in range(0, rows, longest))
            recipe = samples.packed, (lengths, rows)
        case "prefill_attention":
            recipe = samples.paged, ((), ((share, share + 70),) * requests, requests, rows)
        case "decode_attention":
            recipe = samples.paged, ((70,) * requests, (), requests, rows, has_into)
        case "scaled_product":
            recipe = samples.scaled, (rows, rows)
        case "grouped_product":
            recipe = samples.routed, (rows, rows)
        case "route":
            recipe = samples.routing, (rows, rows)
        case "router_norm":
            recipe = samples.router_norm, (rows, rows)
        case "add_low_rank":
            recipe = samples.adapted, (rows,)
        case "delta_conv":
            recipe = samples.convolved, (requests, requests)
        case "delta_prefill":
            recipe = samples.recurrent, (0, (share,) * requests, requests, rows)
        case "delta_decode":
            recipe = samples.recurrent, (requests, (), requests, requests)
        case "delta_verify":
            recipe = samples.drafted, ((share,) * requests, requests, rows)
        case "sample":
            recipe = samples.sampling, (rows, rows, True)
        case "rotary_kv_write":
            recipe = samples.rotary, (rows, rows)
        case _:
            recipe = samples.rowwise, (rows, rows)
    make, sizes = recipe
    return Case(site, make, sizes, timed=False)


def _held(site: Site, tokens: int, length: int) -> int:
    """A request's length as a step gives it: less the whole pages before its tokens' windows."""
    hidden = max(length - tokens + 1 - site.window, 0) if site.window else 0
    return length - hidden // PAGE * PAGE


def _chunks(site: Site, *chunks: tuple[int, int]) -> tuple[tuple[int, int], ...]:
    return tuple((tokens, _held(site, tokens, length)) for tokens, length in chunks)


def _routed(site: Site, pairs_per_expert: int, timed: bool = True) -> Case:
    live = site.heads * pairs_per_expert // site.group + 1
    return Case(site, samples.routed, (live + 3, live), timed)
