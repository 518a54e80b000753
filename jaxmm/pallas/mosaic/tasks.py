"""The work lists that the blocks of a kernel read. The package `lists` builds them."""

from typing import Any, NamedTuple

from jax import Array

type Ref = Any  # Pallas has no public type that covers both a reference and its views
type Buffer = Any  # an array outside a kernel, and a reference to it inside


class Task(NamedTuple):
    """One tile of queries against a run of key tiles. Its fields are scalars, or lists of them."""

    tile: Array  # where the results go
    head: Array  # the KV head
    request: Array  # the owner of its keys, if they are paged
    first_key: Array
    steps: Array  # key tiles; at least 1 in any task that is scheduled
    # Every query sees the keys between these two, so a key tile within them needs no mask.
    shared_start: Array
    shared_end: Array


class Schedule(NamedTuple):
    """Block b does the tasks from `runs[b, 0]` up to `runs[b, 1]`, which may be none."""

    tasks: Buffer  # int32[tasks, fields of Task]
    runs: Buffer  # int32[blocks, 2]

    def task(self, index: Array) -> Task:
        return Task(*(self.tasks[index, field] for field in range(len(Task._fields))))
