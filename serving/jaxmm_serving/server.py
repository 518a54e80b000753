"""Runs the application until a signal or the engine's failure ends it."""

import gc
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import uvicorn
from starlette.types import ASGIApp

from jaxmm.common.progress import console
from jaxmm.errors import EngineError, SettingsError
from jaxmm_serving.connections import Acceptor, Connection

_FAILED_SECONDS = 5  # how long a failed server stays up, so that probes and clients can see why
_UNREAD_SECONDS = 60  # how long a client may leave a reply unread
# How long the engine's thread may wait for the interpreter's lock, several times in each step.
# Python's usual 5 ms is most of a step.
_SWITCH_SECONDS = 0.001
_BACKLOG = 65_535  # connections that wait to be accepted; the kernel may allow fewer
_IDLE_SECONDS = 75  # longer than routers keep a connection, so that they never reuse a closed one


class Health(NamedTuple):
    failure: Callable[[], str | None]  # the cause, once serving has failed
    watch: Callable[[], None] = lambda: None  # called ten times a second, until a stop begins


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, listener: socket.socket, connections: int, health: Health
    ) -> None:
        super().__init__(config)
        self._health = health
        self._healthy_at = time.monotonic()
        self._acceptor = Acceptor(listener, connections, self._connect)

    def _connect(self) -> Connection:
        return Connection(
            self._acceptor, config=self.config, server_state=self.server_state, app_state={}
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])  # uvicorn itself listens on nothing
        self._acceptor.start()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._acceptor.stop()
        await super().shutdown()

    async def on_tick(self, counter: int) -> bool:
        self._health.watch()
        if not self._health.failure():
            self._healthy_at = time.monotonic()
        elif time.monotonic() - self._healthy_at > _FAILED_SECONDS:
            self.config.timeout_graceful_shutdown = 1
            return True
        return await super().on_tick(counter)


def run(app: ASGIApp, listener: socket.socket, connections: int, health: Health) -> None:
    """On SIGTERM or SIGINT it stops listening, and returns once its requests have ended."""
    is_replica = listener.family == socket.AF_UNIX
    config = uvicorn.Config(
        app,
        access_log=False,
        forwarded_allow_ips="*" if is_replica else None,  # only the front can reach a replica
        lifespan="off",
        log_config=None,  # so that its lines go to our handler
        log_level="warning",
        timeout_keep_alive=_IDLE_SECONDS,
        ws="none",
    )
    server = _Server(config, listener, connections, health)
    # uvicorn raises the signal again once it has drained, under the handler that it found.
    signal.signal(signal.SIGTERM, server.handle_exit)
    if hasattr(socket, "TCP_USER_TIMEOUT") and not is_replica:
        # Without it an unread reply would stay, even past a SIGTERM.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * _UNREAD_SECONDS)
    try:
        listener.listen(_BACKLOG)
    except OSError as error:  # another server bound the port while this one was starting
        raise SettingsError(f"Cannot listen on the port: {error.strerror}.") from None
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()  # or each full collection would stop all threads to walk what start-up made
    if not is_replica:
        url = _url_of(listener)
        console.print(f"Serving at {url}/v1, with a chat page at {url}/", soft_wrap=True)
    server.run()
    if failure := health.failure():
        raise EngineError(failure)


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ":" in host:  # IPv6
        host = f"[{host}]"
    return f"http://{host}:{port}"
