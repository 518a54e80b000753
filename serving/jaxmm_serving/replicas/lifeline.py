"""Runs in a replica, and ends it when the front's process has gone, however that ended."""

import contextlib
import os
import signal
import threading
from pathlib import Path


def end_with_the_front(socket: Path) -> None:
    """Standard input is a pipe from the front, which writes nothing and holds it open."""

    def wait() -> None:
        while os.read(0, 1):
            pass
        with contextlib.suppress(OSError):  # the last replica to end finds the folder empty
            socket.unlink(missing_ok=True)
            socket.parent.rmdir()
        os.killpg(os.getpid(), signal.SIGKILL)  # the group has any kernel trial that is under way

    threading.Thread(target=wait, name="jaxmm-lifeline", daemon=True).start()
