"""The forms of the row-wise operations that only Gemma has, at its sizes."""

import pytest

from jaxmm.ops import samples
from jaxmm.ops.handover import MOST_RUNS
from jaxmm.ops.kernel import Site
from tests.ops.test_backends import check, rowwise_backends

_ROTARY = Site("rotary_kv_write", "", 512, 2, 4, qk_norm=True, norm_values=True)
_NORM = Site("rms_norm", "", 2816, is_normed=True)
_EXPERTS = Site("grouped_product", "", 192, 3, 2, outputs=144, gated=True, gelu_gate=True)
SITES = {
    "value norm": _ROTARY._replace(width=256),
    "value norm alone": _ROTARY._replace(width=96, rotary_half=16, qk_norm=False),
    "keys as values": _ROTARY._replace(kv_members=1, group=8),
    "queries alone": _ROTARY._replace(kv_members=0, norm_values=False),
    "gated gelu": Site("gated_gelu", "", 2112),
    "sandwich": _NORM._replace(width=5376, weight_dtype="float32"),
    "sandwich with a gain": _NORM._replace(terms=MOST_RUNS, has_gain=True),
    "sandwich of experts": _NORM._replace(terms=8, has_shares=True),
    "sandwich before a router": _NORM._replace(op="router_norm", outputs=7),
    "experts' gelu": _EXPERTS,
    "experts' gains": Site("route", "float32", 12, group=3, normalised=True, has_gain=True),
}
every_site = pytest.mark.parametrize("site", SITES.values(), ids=list(SITES))


def samples_of(site):
    if site.op == "route":  # few tokens take one kernel, and more take another
        return [samples.routing(site, 8, 5), samples.routing(site, 21, 13)]
    makers = {
        "rotary_kv_write": samples.rotary,
        "router_norm": samples.router_norm,
        "grouped_product": samples.routed,
    }
    return [makers.get(site.op, samples.rowwise)(site, 8, 5)]


@rowwise_backends
@every_site
def test_each_form_matches_float64(backend, dtype, site):
    site = site._replace(dtype=site.dtype or dtype)
    for sample in samples_of(site):
        check(backend, site, sample)
