"""Gives each part its time limit, from the CPU time that it took in a rehearsal."""

from typing import NamedTuple

OVERRUN = 2  # a part may take this many times its expected time, whatever is left for later ones


class Cost(NamedTuple):
    cpu_seconds: int  # with its child processes, and nothing in the caches
    most_cores: int  # that it can keep busy

    def expected_seconds(self, cores):
        return self.cpu_seconds / min(cores, self.most_cores)


def limit_of_the_first(costs, seconds_left, cores):
    """All that the later parts can spare. If time is short they give way, as they matter less."""
    own, *later = [cost.expected_seconds(cores) for cost in costs]
    return min(seconds_left, max(seconds_left - sum(later), OVERRUN * own))
