"""Each kernel alone, against the XLA reference. This says which one makes an answer wrong."""

import contextlib
from functools import partial
from queue import LifoQueue

from gpu_parts.run import Finding
from gpu_parts.sharing import in_parallel, processes_at_once
from jaxmm.bench.checks import SITES, check_site, variant
from jaxmm.common.units import GIB
from jaxmm.tuning.child import TrialProcess

CHILD_BYTES = 4 * GIB  # one that checked every site on the stand-in took 3.6 GiB


def check(run):
    sites = [site for site in SITES if run.only in f"{site.op} {variant(site)}"]
    if not sites:
        yield Finding("No kernel was checked.", {}, f"no title holds {run.only!r}")
    count = processes_at_once(run.machine, CHILD_BYTES)
    with contextlib.ExitStack() as stack:
        idle = LifoQueue()
        for _ in range(count):
            idle.put(stack.enter_context(TrialProcess()))
        for rows in in_parallel(partial(check_with_one_of, idle, run.machine), sites, count):
            for row in rows:
                yield finding_of(row, run.machine)


def check_with_one_of(idle, machine, site):
    """A child goes on to other sites, as it takes seconds to start."""
    child = idle.get()
    try:
        return check_site(child, machine, site)
    finally:
        idle.put(child)


def finding_of(row, machine):
    line = f"  {row['op']:<19}{row['width']:>5} {row['variant']:<11}{row['backend']:<8}"
    if row["failure"]:
        return Finding(line, row, row["failure"])
    if machine.stand_in:  # where the error itself reads as zero
        return Finding(f"{line}ran; not judged", {**row, "error": None})
    return Finding(f"{line}error {row['error']:.1e}", row)
