"""Runs trials in several children at once. Nearly all of a trial's time goes on compiling."""

import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from jaxmm.common.units import GIB
from jaxmm.tuning.card_lock import LOCK_VARIABLE
from jaxmm.tuning.child import TrialProcess
from jaxmm.tuning.judge import Judge, Outcomes

_DEVICE_BYTES = 6 * GIB  # for a child's context, its samples and their references
_HOST_BYTES = 4 * GIB


def most_children(device_bytes: int, host_bytes: int, cores: int) -> int:
    """One core is left for the child that is being timed to launch from."""
    return max(1, min(cores - 1, device_bytes // _DEVICE_BYTES, host_bytes // _HOST_BYTES))


def run_side_by_side(
    jobs: Sequence[Callable[[Judge], None]], outcomes: Outcomes, children: int, *, gpu: bool
) -> None:
    """Each child takes the next job, until it meets an obstacle. So some may be left undone."""
    waiting = iter(jobs)

    def work(child: TrialProcess, judge: Judge) -> None:
        with child:
            while not judge.obstacle and (job := next(waiting, None)):
                job(judge)

    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(children) as threads:
        processes = [TrialProcess({LOCK_VARIABLE: lock.name}) for _ in range(children)]
        judges = {child: Judge(outcomes, child, gpu=gpu, alone=False) for child in processes}
        try:
            list(threads.map(work, judges.keys(), judges.values()))
        finally:  # after Ctrl-C, the threads must not go on
            for child, judge in judges.items():
                judge.obstacle = "the start was interrupted"
                child.kill()
