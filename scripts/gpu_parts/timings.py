"""Each kernel's time, beside its rivals', vLLM's published one and the card's limits."""

from gpu_parts.run import Finding
from jaxmm.bench.kernels import time_kernels
from jaxmm.bench.lines import timing_line
from jaxmm.bench.published import CREDIT
from jaxmm.tuning.child import TrialProcess


def check(run):
    if run.machine.gpu:
        run.results.say(CREDIT)
    heading = None
    with TrialProcess() as child:
        for row in time_kernels(child, run.machine, only=run.only):
            title = f"{row['op']} {row['shape']}"
            if title != heading:
                run.results.say(title)
                heading = title
            is_ours = "tiles" in row
            failure = row.pop("failure", None)
            if failure and not is_ours:  # recorded, but no fault of jaxmm's
                line = f"{timing_line(row)}  did not run: {failure}"
                yield Finding(line, {**row, "rival_failure": failure})
            else:
                yield Finding(timing_line(row), row, failure)
    if heading.startswith("matrix_product"):  # the limits, which come whatever --only says
        yield Finding("No kernel was timed.", {}, f"no title holds {run.only!r}")
