"""A step on its way through the device, and what the host reads of it."""

import time
from typing import NamedTuple

import jax
import numpy as np

from jaxmm.runtime.heads.head import Pending, Reading
from jaxmm.runtime.vision import PendingCall


class Launched(NamedTuple):
    """A step that the device may still be running."""

    pending: list[Pending]
    last_result: jax.Array  # of its last call
    vision_calls: list[PendingCall]

    def wait(self) -> float:
        """Waits for the step. Returns the seconds for which it was still running."""
        was_running = not self.last_result.is_ready()  # type: ignore[attr-defined]
        began = time.monotonic()
        self.last_result.block_until_ready()
        self.vision_calls.clear()  # none of them failed, and their pixels can go
        return time.monotonic() - began if was_running else 0

    def read(self) -> list[Reading]:
        """Call `wait` first."""
        return [read(np.array(result)) for result, read in self.pending]
