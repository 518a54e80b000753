"""The one list of every program that will ever run. Planner, warm-up and runner all use it."""

from functools import partial

from jax import ShapeDtypeStruct as Shape

from jaxmm.models.families import Blueprint
from jaxmm.ops.selection import Selection
from jaxmm.runtime import adapter_pools, stages
from jaxmm.runtime.heads import pooling, sampling, scoring, verifying
from jaxmm.runtime.heads.head import Head
from jaxmm.runtime.program import Program
from jaxmm.runtime.resident import PoolSizes, ints, ring_size
from jaxmm.scheduler.buckets import MOST_TEXT_CALLS, Buckets, TextBucket


def fitted(buckets: Buckets, blueprint: Blueprint) -> Buckets:
    """With the programs and the uploads that this model needs."""
    buckets = buckets._replace(bands=blueprint.paging.bands, has_spans=blueprint.has_spans)
    if blueprint.pooling:
        buckets = buckets.for_pooling()
    return buckets.with_adapters() if blueprint.adapters else buckets


def heads_after_decoder(buckets: Buckets) -> tuple[Head, ...]:
    """In the order of launching and reading. A prompt's scores come before its first token."""
    return (pooling,) if buckets.pooled else (scoring, sampling)


def program_list(
    blueprint: Blueprint, selection: Selection, buckets: Buckets, sizes: PoolSizes
) -> list[Program]:
    """An encoder's programs, and those of any other stage, come in ascending order of size."""

    def vision(encoder: str, patches: int) -> Program:
        layout = buckets.encoders[encoder].layout(patches)
        processor = blueprint.encoders[encoder]
        pixels = Shape((patches, processor.patch_width), processor.pixel_type)
        return Program(
            name=f"{encoder}_{patches}",
            stage="vision",
            function=partial(stages.encode, blueprint, encoder, selection, layout),
            reads=("weights", "adapters"),
            updates=("images",),
            inputs=(pixels, ints(layout.size)),
        )

    def text(bucket: TextBucket) -> Program:
        layout = buckets.text_layout(bucket)
        return Program(
            name=bucket.name,
            stage="text",
            function=partial(stages.forward, blueprint, selection, layout, bucket.decode_only),
            reads=("weights", "adapters", "images", "last_tokens", "rejected"),
            updates=("caches", "page_table", "hidden", "options"),
            inputs=(ints(layout.size),),
            calls_a_step=MOST_TEXT_CALLS,
        )

    allocate = Program(
        "allocate", "allocate", partial(stages.allocate, blueprint, sizes), (), (), ()
    )
    map_pages = Program(
        name="map_pages",
        stage="table",
        function=stages.map_pages,
        reads=(),
        updates=("page_table",),
        inputs=(ints(1 + sizes.pages_per_request),),
        calls_a_step=sizes.requests,
    )
    map_window = Program(
        name="map_window",
        stage="window",
        function=stages.map_window,
        reads=(),
        updates=("page_table",),
        inputs=(ints(1 + blueprint.paging.bands * ring_size(blueprint.paging, sizes)),),
        calls_a_step=sizes.requests,
    )
    copy_state = Program(
        name="copy_state",
        stage="state",
        function=partial(stages.copy_state, blueprint),
        reads=(),
        updates=("caches",),
        inputs=(ints(2),),
        calls_a_step=sizes.requests,
    )
    heads: tuple[Head, ...] = (*heads_after_decoder(buckets), verifying)
    return [
        allocate,
        *(
            vision(encoder, count)
            for encoder in blueprint.encoders
            for count in buckets.encoders[encoder].patches
        ),
        *map(text, buckets.decodes + buckets.mixed),
        *(each for head in heads for each in head.programs(blueprint, selection, buckets, sizes)),
        map_pages,
        *adapter_pools.programs(blueprint),
        *([map_window] if blueprint.paging.bands else []),
        *([copy_state] if sizes.snapshots else []),
    ]
