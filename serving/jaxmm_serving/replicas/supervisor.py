"""Starts the replicas' processes, follows their health, restarts those that end, and stops them."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jaxmm.common.progress import console
from jaxmm.errors import EngineError, SettingsError
from jaxmm_serving.replicas.adapter_log import AdapterLog
from jaxmm_serving.replicas.exchange import get

PROGRAM: Sequence[str] = ("-m", "jaxmm")  # Python's arguments for the command

_POLL_SECONDS = 0.25
_HEALTH_SECONDS = 10  # a replica that takes longer over /health gets no new requests
_RETRY_SECONDS = 10  # between a restart that failed and the next
_STOP_SECONDS = 60


class ReplicaCommand(NamedTuple):
    """What one replica runs."""

    arguments: Sequence[str]  # of `jaxmm serve`
    environment: Mapping[str, str]


class Replica:
    def __init__(
        self, number: int, socket: Path, command: ReplicaCommand, adapters: AdapterLog
    ) -> None:
        self.number = number
        self.socket = socket
        self.is_up = False
        self.failed_status: int | None = None  # if its latest start ended before it served
        self.has_served = False  # since its latest start
        self.adapters = adapters  # which all the replicas share
        self._command = command
        self._process: subprocess.Popen[bytes] | None = None
        self._start_at = 0.0
        self._probe: asyncio.Task[None] | None = None

    def watch(self) -> None:
        """Call it often. It starts the process when none runs, and updates `is_up`."""
        if self._process is None:
            if time.monotonic() >= self._start_at:
                self._start()
        elif self._process.poll() is not None:
            self._note_end(self._process.returncode)
        elif self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._ask_health(self._process.pid))

    def terminate(self) -> None:
        if self._process:
            self._process.terminate()

    def wait(self) -> None:
        if self._process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
            self._clear_away()

    def _start(self) -> None:
        serve = [sys.executable, "-P", *PROGRAM, "serve", f"--replica-socket={self.socket}"]
        self.has_served = False
        try:
            self._process = subprocess.Popen(
                [*serve, *self._command.arguments],
                env={**self._command.environment, "PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.PIPE,  # see lifeline.py
                start_new_session=True,  # so that Ctrl-C leaves it to serve the front's drain
            )
        except OSError as error:  # the shortage that killed it may not have passed
            console.print(f"Replica {self.number} cannot be started: {error.strerror}.")
            self._note_failed_start(1)

    async def _ask_health(self, pid: int) -> None:
        is_healthy = await get(self.socket, b"/health", _HEALTH_SECONDS) is not None
        if is_healthy and not self.has_served:
            async with self.adapters.changing:
                for name in await self.adapters.replay(self.socket):
                    console.print(f"Replica {self.number} could not load the adapter {name!a}.")
                self.has_served = True
            self.failed_status = None
            console.print(f"Replica {self.number} is ready, as process {pid}.")
        self.is_up = is_healthy
        await asyncio.sleep(_POLL_SECONDS)

    def _note_end(self, status: int) -> None:
        console.print(f"Replica {self.number} ended with status {status}.")
        self.is_up = False
        if self._probe:
            self._probe.cancel()
        self._clear_away()
        if not self.has_served:
            self._note_failed_start(status)

    def _note_failed_start(self, status: int) -> None:
        self.failed_status = status
        self._start_at = time.monotonic() + _RETRY_SECONDS

    def _clear_away(self) -> None:
        """A kernel trial that outlived the replica would keep its GPU's memory."""
        assert self._process and self._process.stdin
        with contextlib.suppress(ProcessLookupError, PermissionError):  # the group is empty
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process.stdin.close()
        self._process = None
        self.socket.unlink(missing_ok=True)


@contextlib.contextmanager
def running(commands: Sequence[ReplicaCommand]) -> Iterator[list[Replica]]:
    """Yields the replicas once all are ready. Only this user can open their sockets' folder."""
    with tempfile.TemporaryDirectory(prefix="jaxmm-") as folder:
        adapters = AdapterLog()
        replicas = [
            Replica(number, Path(folder, str(number)), command, adapters)
            for number, command in enumerate(commands)
        ]
        try:
            # The first leaves its trials and programs in the cache, which spares the others both.
            asyncio.run(_until_ready(replicas[:1]))
            asyncio.run(_until_ready(replicas))
            yield replicas
        finally:
            for replica in replicas:
                replica.terminate()
            for replica in replicas:
                replica.wait()


def watch(replicas: Sequence[Replica]) -> None:
    for replica in replicas:
        replica.watch()


def failure(replicas: Sequence[Replica]) -> str | None:
    if all(replica.failed_status is not None for replica in replicas):
        return "No replica could be started again. Their own messages are above."
    return None


async def _until_ready(replicas: Sequence[Replica]) -> None:
    while not all(replica.is_up for replica in replicas):
        watch(replicas)
        for replica in replicas:
            if replica.failed_status is not None:
                error = SettingsError if replica.failed_status == 2 else EngineError
                raise error(f"Replica {replica.number} did not start. Its own message is above.")
        await asyncio.sleep(_POLL_SECONDS)
