"""The trials launch every variant of a kernel that a server's programs do.

Both sides are only traced. A variant is what a launch hands to the kernel's compiler.
"""

from dataclasses import dataclass, field
from functools import cache, partial

import jax
import numpy as np
import pytest
from jax.extend import core

from jaxmm.engine.setup import open_model
from jaxmm.media.processor import ImageSizing
from jaxmm.memory.cards import CARDS
from jaxmm.ops import backends, samples
from jaxmm.ops.calls import AXIS
from jaxmm.ops.experts import FEW_PAIRS
from jaxmm.ops.kernel import Site
from jaxmm.ops.selection import Selection
from jaxmm.options.settings import Settings
from jaxmm.runtime.programs import program_list
from jaxmm.runtime.resident import PoolSizes, resident_shapes
from jaxmm.runtime.sites import calls_of, sites_of
from jaxmm.scheduler.buckets import choose_buckets
from jaxmm.tuning.cases import case_like, cases_for
from jaxmm.tuning.reference import reference_for
from tests.support import DATA, SHARED, needs_gpu_compiler, needs_shared

pytestmark = needs_gpu_compiler

CHIP = CARDS["h100"].chip
IN_CI = "tiny-qwen3.5-moe"  # with experts, the delta rule, partial rotary and float32 norm weights


@dataclass(frozen=True)
class Recorder(Selection):
    """Notes the shapes and options of every distinct call at each site."""

    calls: dict = field(default_factory=dict)

    def bind(self, site):
        def record(*args, **options):
            call = shapes_of(args), options
            self.calls.setdefault(site, {})[repr(call)] = call
            results = jax.eval_shape(partial(backends.REFERENCES[site.op], **options), *args)
            return jax.tree.map(jax.numpy.zeros_like, results)

        return record


def shapes_of(args):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)


def served_calls(blueprint):
    crops = blueprint.crop_sizes(ImageSizing(4096, {}))
    drafts = blueprint.speculation.drafts if blueprint.speculation else 0
    buckets = choose_buckets(gpu=True, requests=256, step_tokens=8192, crops=crops, drafts=drafts)
    buckets = buckets._replace(bands=blueprint.paging.bands, has_spans=blueprint.has_spans)
    sizes = PoolSizes(pages=1000, image_rows=8192, requests=256, pages_per_request=77)
    recorder = Recorder("xla", CHIP, gpu=True)
    resident = resident_shapes(blueprint, sizes)
    for program in program_list(blueprint, recorder, buckets, sizes):
        if program.stage != "allocate":
            trace = jax.make_jaxpr(program.function, axis_env=[(AXIS, blueprint.devices)])
            trace(*program.arguments(resident))
    return {site: list(calls.values()) for site, calls in recorder.calls.items()}


@cache
def trial_calls(site):
    def blank(site, seed, *shape, live=None):
        return np.zeros(shape, jax.numpy.dtype(site.dtype))  # which takes no time or memory

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(samples, "_normal", blank)
        made = (case.sample() for case in cases_for(site, tiny=False))
        return [(shapes_of(sample.args), sample.options) for sample in made]


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def triton_variant(equation):
    """All that Triton compiles from: constants, absent arguments, types, warps and stages."""
    params = equation.params
    constants = {**params["metaparams"], **params["backend_options"]}
    types = [str(v.aval.dtype) for v in (*equation.invars, *equation.outvars)]
    return f"{params['name']} {sorted(constants.items())} {types} {params['in_tree']}"


def mosaic_variant(equation):
    """The hash of the kernel's code."""
    return dict(equation.params["attributes"])["kernel_hash"]


VARIANT_OF = {"triton_kernel_call": triton_variant, "ffi_call": mosaic_variant}


def variants(site, choice, calls):
    found = set()
    for args, options in calls:
        kernel = partial(backends.bind(site.op, choice, CHIP), **options)
        launches = [
            VARIANT_OF[equation.primitive.name](equation)
            for equation in equations(jax.make_jaxpr(kernel)(*args).jaxpr)
            if equation.primitive.name in VARIANT_OF
        ]
        assert launches, f"no launch of {choice} was recognised"
        found.update(launches)
    return found


def assert_covered(folder, **settings):
    blueprint = open_model(folder, Settings(dtype="bfloat16", **settings))
    served = served_calls(blueprint)
    assert set(served) == set(sites_of(blueprint))
    for site, calls in served.items():
        for backend in ("pallas", "triton"):
            for choice in backends.choices(backend, site, CHIP)[:1]:
                tried = variants(site, choice, trial_calls(site))
                assert variants(site, choice, calls) <= tried, f"{choice} at {site}"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(folder.name, marks=[] if folder.name == IN_CI else pytest.mark.matrix)
        for folder in sorted(DATA.glob("tiny-*"))
    ],
)
@pytest.mark.slow
def test_trials_launch_every_variant_that_a_tiny_checkpoint_serves(name):
    assert_covered(DATA / name)


@pytest.mark.matrix
@needs_shared
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Qwen3.5-35B-A3B", {"tensor_parallel_size": 2}),
        ("Qwen3-VL-30B-A3B-Instruct-FP8", {"kv_cache_dtype": "fp8"}),
        ("Qwen3-VL-8B-Instruct", {"quantization": "int4"}),
        ("gemma-4-26B-A4B-it", {"quantization": "fp8"}),
        ("Qwen3.5-35B-A3B", {"speculative_config": {"method": "mtp"}}),
        ("Qwen3.5-35B-A3B-FP8", {"speculative_config": {"method": "mtp"}}),
        ("Qwen3-VL-4B-Thinking-FP8", {"speculative_config": {"method": "ngram"}}),
    ],
)
def test_trials_launch_every_variant_that_a_published_model_serves(name, settings):
    assert_covered(SHARED / "model-configs" / name, **settings)


@pytest.mark.parametrize("few_rows", [True, False])
def test_every_tiling_of_the_experts_is_tried_at_each_of_its_heights(few_rows):
    site = Site("grouped_product", "bfloat16", 64, 128, 8, outputs=64, few_rows=few_rows)
    tokens = [2**power for power in range(14)]
    tokens = [n for n in tokens if (n * site.group <= FEW_PAIRS * site.heads) == few_rows]
    made = (samples.routed(site, count, 1) for count in tokens)
    calls = [(shapes_of(sample.args), sample.options) for sample in made]
    choices = backends.choices("triton", site, CHIP)
    assert choices
    for choice in choices:
        served = variants(site, choice, calls)
        assert len(served) == (1 if choice.tiles.rows in (16, 64) else 2)
        assert served == variants(site, choice, trial_calls(site))


@pytest.mark.parametrize(
    ("folder", "settings"),
    [
        (DATA / IN_CI, {"speculative_config": {"method": "ngram"}}),
        (DATA / "tiny-qwen2.5-vl", {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    ],
)
@pytest.mark.matrix
def test_a_suspects_cases_have_the_rows_of_its_calls_and_a_sound_reference(folder, settings):
    blueprint = open_model(folder, Settings(dtype="bfloat16", **settings))
    crops = blueprint.crop_sizes(ImageSizing(64, {}))
    drafts = blueprint.speculation.drafts if blueprint.speculation else 0
    buckets = choose_buckets(gpu=True, requests=8, step_tokens=100, crops=crops, drafts=drafts)
    vision = f"vision_{buckets.encoders['vision'].patches[0]}"
    names = vision, "mixed_100", "decode_8", "sample_8", "verify_4"
    calls = {call for name in names for call in calls_of(blueprint, buckets, name)}
    assert {call.site.op for call in calls} == {site.op for site in sites_of(blueprint)}
    for call in filter(lambda call: backends.has_kernels(call.site), calls):
        reference = reference_for(case_like(call))
        reference.require_sound()
        assert len(reference.sample.args[0]) == call.rows
