"""The one list of every program that will ever run. Planner, warm-up and runner all use it."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape

from jaxmm.models.encoders import Encoder
from jaxmm.models.families import Blueprint
from jaxmm.ops.selection import Selection
from jaxmm.runtime import stages
from jaxmm.runtime.addresses import piece_shapes, taking_pieces
from jaxmm.runtime.heads import verifying
from jaxmm.runtime.resident import PoolSizes, ban_bits, ints
from jaxmm.scheduler.buckets import Buckets, TextBucket
from jaxmm.scheduler.wire import HISTORY

HISTORIES_IN_FLIGHT = 32  # each is as long as the vocabulary, so a step waits after this many


class Program(NamedTuple):
    """`function(*reads, *updates, *inputs)` returns `(*updates, result)`.

    `reads` and `updates` name resident arrays, and those in `updates` are donated. `inputs` are
    uploads.
    """

    name: str
    stage: (
        str  # allocate, vision (for every encoder), text, sample, verify, table, history or state
    )
    function: Callable[..., Any]
    reads: tuple[str, ...]
    updates: tuple[str, ...]
    inputs: tuple[Shape, ...]

    def arguments(self, resident: Mapping[str, Any]) -> tuple[Any, ...]:
        return (*(resident[name] for name in self.reads + self.updates), *self.inputs)

    def in_pieces(self) -> "Program":
        """The form that is compiled, in which each upload is a list of pieces."""
        function = taking_pieces(self.function, len(self.inputs))
        pieces: Any = tuple(map(piece_shapes, self.inputs))
        return self._replace(function=function, inputs=pieces)


def program_list(
    blueprint: Blueprint, selection: Selection, buckets: Buckets, sizes: PoolSizes
) -> list[Program]:
    """An encoder's programs, and those of any other stage, come in ascending order of size."""
    vocab = blueprint.model.decoder.spec.vocab

    def vision(encoder: Encoder, patches: int) -> Program:
        layout = buckets.encoders[encoder.name].layout(patches)
        processor = encoder.processor
        pixels = Shape((patches, processor.patch_width), processor.pixel_type)
        return Program(
            name=f"{encoder.name}_{patches}",
            stage="vision",
            function=partial(stages.encode, blueprint, encoder, selection, layout),
            reads=("weights",),
            updates=("images",),
            inputs=(pixels, ints(layout.size)),
        )

    def text(bucket: TextBucket) -> Program:
        layout = buckets.text_layout(bucket)
        return Program(
            name=bucket.name,
            stage="text",
            function=partial(stages.forward, blueprint, selection, layout, bucket.decode_only),
            reads=("weights", "images", "last_tokens", "rejected"),
            updates=("caches", "page_table", "hidden", "options"),
            inputs=(ints(layout.size),),
        )

    def sample(rows: int) -> Program:
        return Program(
            name=f"sample_{rows}",
            stage="sample",
            function=partial(stages.sample, blueprint, selection, rows),
            reads=("weights", "hidden", "options"),
            updates=("last_tokens", "history"),
            inputs=(ban_bits(rows, vocab),),
        )

    def verify(bucket: TextBucket) -> Program:
        layout = buckets.text_layout(bucket)
        return Program(
            name=bucket.name,
            stage="verify",
            function=partial(verifying.verify, blueprint, selection, layout, bucket),
            reads=("weights", "images"),
            updates=("caches", "page_table", "last_tokens", "rejected", "history"),
            inputs=(ints(layout.size), ban_bits(bucket.requests, vocab)),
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
    )
    set_history = Program(
        name="set_history",
        stage="history",
        function=stages.set_history,
        reads=(),
        updates=("history",),
        inputs=(Shape((vocab,), jnp.uint16), ints(HISTORY.size)),
    )
    copy_state = Program(
        name="copy_state",
        stage="state",
        function=partial(stages.copy_state, blueprint),
        reads=(),
        updates=("caches",),
        inputs=(ints(2),),
    )
    return [
        allocate,
        *(
            vision(encoder, count)
            for encoder in blueprint.encoders
            for count in buckets.encoders[encoder.name].patches
        ),
        *map(text, buckets.decodes + buckets.mixed),
        *map(sample, buckets.samples),
        *map(verify, buckets.verifies),
        map_pages,
        set_history,
        *([copy_state] if sizes.snapshots else []),
    ]
