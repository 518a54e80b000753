"""Finds the sites at which a model calls operations, by tracing its smallest programs."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from jaxmm.common.cache import DiskCache
from jaxmm.common.units import PAGE
from jaxmm.media.processor import ImageSizing
from jaxmm.models.families import Blueprint
from jaxmm.ops.calls import AXIS
from jaxmm.ops.experts import ROUTER_NORM_ROWS
from jaxmm.ops.kernel import Chip, Site
from jaxmm.ops.layout import PagedBatch, StateBatch
from jaxmm.ops.selection import Selection
from jaxmm.runtime.program import Program
from jaxmm.runtime.program_store import describe_model
from jaxmm.runtime.programs import fitted, program_list
from jaxmm.runtime.resident import PoolSizes, resident_shapes
from jaxmm.scheduler.buckets import Buckets, CropBuckets, TextBucket, verify_bucket

_MANY_TOKENS = 16_384


class SiteCall(NamedTuple):
    """One program's call of a site."""

    site: Site
    rows: int  # of its first argument
    requests: int  # of its batch, or 0 if it takes none
    has_into: bool  # whether decodes are written among a prefill's results


@dataclass(frozen=True)
class _Recorder(Selection):
    """Chooses XLA everywhere, and notes each call."""

    calls: list[SiteCall] = field(default_factory=list)

    def bind(self, site: Site) -> Callable[..., Any]:
        function = super().bind(site)

        def recorded(*args: Any, **options: Any) -> Any:
            batches = [each for each in args if isinstance(each, PagedBatch | StateBatch)]
            requests = len(batches[0].query_starts) - 1 if batches else 0
            has_into = site.op == "decode_attention" and len(args) == 4  # q, pages, batch, into
            self.calls.append(SiteCall(site, len(args[0]), requests, has_into))
            return function(*args, **options)

        return recorded


def sites_of(blueprint: Blueprint) -> list[Site]:
    """They are kept on disk, so that a warm start traces nothing. This does not start JAX."""
    cache = DiskCache("sites")
    key = describe_model(blueprint)
    if stored := cache.read(key):
        return pickle.loads(stored)
    sites = _trace(blueprint)
    cache.write(key, pickle.dumps(sites))
    return sites


def _trace(blueprint: Blueprint) -> list[Site]:
    smallest = {
        name: CropBuckets((sizes.min_patches,), sizes.patches_per_row)
        for name, sizes in blueprint.crop_sizes(ImageSizing(None, {})).items()
    }
    # Experts and quantised matrices have one site for few tokens, and another for many.
    has_two = blueprint.model.decoder.spec.has_experts or blueprint.weight_kinds
    token_counts = (PAGE, _MANY_TOKENS) if has_two else (PAGE,)
    # A draft layer's router has one site for few requests, and another for more.
    speculation = blueprint.speculation
    verified = (1, ROUTER_NORM_ROWS + 1) if has_two else (1,)
    buckets = Buckets(
        decodes=(TextBucket(1, 1, decode_only=True),),
        mixed=tuple(TextBucket(count, 1, decode_only=False) for count in token_counts),
        samples=verified[-1:],
        encoders=smallest,
        verifies=tuple(
            verify_bucket(count, speculation.drafts) for count in verified if speculation
        ),
    )
    buckets = fitted(buckets, blueprint)
    calls = _calls(blueprint, buckets, lambda program: "weights" in program.reads)
    return list(dict.fromkeys(call.site for call in calls))


def calls_of(blueprint: Blueprint, buckets: Buckets, name: str) -> list[SiteCall]:
    """Those of the program with this name."""
    return _calls(blueprint, buckets, lambda program: program.name == name)


def _calls(
    blueprint: Blueprint, buckets: Buckets, is_wanted: Callable[[Program], bool]
) -> list[SiteCall]:
    sizes = PoolSizes(pages=1, image_rows=1, requests=buckets.samples[-1], pages_per_request=1)
    resident = resident_shapes(blueprint, sizes)
    recorder = _Recorder("xla", Chip(0, 0, 0), gpu=True)
    for program in filter(is_wanted, program_list(blueprint, recorder, buckets, sizes)):
        trace = jax.make_jaxpr(program.function, axis_env=[(AXIS, blueprint.devices)])
        trace(*program.arguments(resident))
    return list(dict.fromkeys(recorder.calls))
