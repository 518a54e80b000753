"""Stands in for a trial inside the child, and breaks the GELU kernel in the way its tiles say."""

import os
import signal
import time

from jaxmm.ops import rowwise
from jaxmm.tuning.trial import check_and_time

WRONG, NAN, CRASH, HANG, RAISE, FULL, SLOW, QUICK = range(1, 9)


def run_trial(case, choice, chip):
    fault = choice.tiles.rows

    def gelu(x, bias, live, *, form):
        if fault == CRASH:
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == HANG:
            time.sleep(3600)
        if fault in (RAISE, FULL):
            raise RuntimeError("no such instruction" if fault == RAISE else "Out of memory")
        out = rowwise.gelu(x, bias, live, form=form)
        if fault in (WRONG, NAN):
            return out.at[2].multiply(1.001 if fault == WRONG else float("nan"))
        return out

    timing = check_and_time(case, gelu)
    # The broken ones would win if they were let through.
    seconds = {SLOW: 3.0, 0: 2.0, QUICK: 1.0}.get(fault, 0.1)
    greedy = choice.backend == "xla" and case.site.width == 64
    return timing._replace(seconds=seconds, temp_bytes=1 << 30 if greedy else 0)
