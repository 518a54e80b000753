"""The application that clients meet. It answers for health and metrics, and relays all else."""

import asyncio
import signal
import socket
import sys
from collections.abc import Sequence
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from jaxmm.common.units import cdiv
from jaxmm.errors import OverloadedError
from jaxmm.intake.backlog import Backlog
from jaxmm_serving.admission import QueueLimits, Upload
from jaxmm_serving.delivery import while_connected
from jaxmm_serving.errors import error_response
from jaxmm_serving.gate import HEALTH_PATHS, KEY_NUMBER_HEADER
from jaxmm_serving.guards import guarded
from jaxmm_serving.parsing import BodyDecoder, parse_by_size
from jaxmm_serving.replicas.adapter_log import LOAD_PATH, UNLOAD_PATH
from jaxmm_serving.replicas.balancer import Balancer
from jaxmm_serving.replicas.exchange import ReplicaLostError, get
from jaxmm_serving.replicas.joined_metrics import join_metrics
from jaxmm_serving.replicas.prefixes import NO_PREFIXES, Prefixes, prefixes_of
from jaxmm_serving.replicas.relay import forwarded, relay
from jaxmm_serving.replicas.supervisor import Replica, ReplicaCommand, failure, running, watch
from jaxmm_serving.reporting.reporter import Reporter
from jaxmm_serving.server import Health, run

_METRICS_SECONDS = 5


def run_front(
    commands: Sequence[ReplicaCommand],
    listener: socket.socket,
    connections: int,
    api_keys: Sequence[str],
    origins: Sequence[str],
    limits: QueueLimits,
    reporter: Reporter,
) -> None:
    """Serves until SIGTERM or SIGINT. It then finishes its requests, and stops the replicas."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # while they start
    with running(commands) as replicas:
        bodies = Backlog(limits.queued_bytes)
        front = Front(replicas, cdiv(limits.requests, len(replicas)), reporter)
        app = guarded(front, api_keys, origins, limits, bodies, Backlog(None), reporter)
        health = Health(partial(failure, replicas), partial(watch, replicas))
        run(app, listener, connections, health)


class Front:
    def __init__(self, replicas: Sequence[Replica], queue_length: int, reporter: Reporter) -> None:
        self._reporter = reporter
        self._replicas = replicas
        self._balancer = Balancer(len(replicas), queue_length)
        self._scraping = asyncio.Lock()  # each scrape takes a file for every replica

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method, path = scope["method"], scope["path"]
        if method in ("GET", "HEAD") and path in HEALTH_PATHS:
            await self._health()(scope, receive, send)
        elif method == "GET" and path == "/metrics":
            await (await self._metrics())(scope, receive, send)
        elif method == "POST" and path in (LOAD_PATH, UNLOAD_PATH):
            # If the client leaves meanwhile, the replicas must still end up alike.
            changing = self._change_adapters(scope)
            await (await asyncio.shield(changing))(scope, receive, send)
        else:
            try:
                await self._pass_on(scope, receive, send)
            except (HTTPException, OverloadedError) as error:
                await error_response(error)(scope, receive, send)

    def _health(self) -> Response:
        if any(replica.is_up for replica in self._replicas):
            return JSONResponse({"status": "ok"})
        return error_response(_unavailable("No replica is serving."))

    async def _metrics(self) -> Response:
        async def page_of(replica: Replica) -> bytes | None:
            if not replica.is_up:
                return None
            return await get(replica.socket, b"/metrics", _METRICS_SECONDS)

        async with self._scraping:
            pages = await asyncio.gather(*map(page_of, self._replicas))
        text = join_metrics(pages, self._reporter.metrics_text())
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def _change_adapters(self, scope: Scope) -> Response:
        request = forwarded(scope, bytes(scope["state"]["upload"].data))
        log = self._replicas[0].adapters
        async with log.changing:
            sockets = [each.socket for each in self._replicas if each.has_served]
            answer = await log.change(sockets, scope["path"], request)
        if answer is None:
            return error_response(_unavailable("No replica is serving."))
        scope["state"]["record"].is_logged = True  # by each replica
        media_type = "text/plain" if answer.status == 200 else "application/json"
        return Response(answer.body, answer.status, media_type=media_type)

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        upload: Upload | None = scope["state"].get("upload")
        key_number = Headers(scope=scope).get(KEY_NUMBER_HEADER, "")
        prefixes = await _prefixes_in(upload, key_number) if upload else NO_PREFIXES
        body = upload.data if upload else b""
        lost: list[Replica] = []
        while len(lost) < 2:  # no more, in case it is this request that kills them
            candidates = [each.number for each in self._replicas if each.is_up and each not in lost]
            if not candidates:
                raise _unavailable("No replica is serving.")
            with self._balancer.place(prefixes, candidates) as number:
                replica = self._replicas[number]
                try:
                    return await while_connected(relay(replica.socket, scope, body, send), receive)
                except ReplicaLostError:
                    lost.append(replica)
        raise _unavailable("Two replicas ended before they answered this request.")


async def _prefixes_in(upload: Upload, key_number: str) -> Prefixes:
    def parse(decoder: BodyDecoder) -> Prefixes:
        return prefixes_of(decoder(upload.data.copy(), "").value, key_number)

    return await parse_by_size(upload, parse)


def _unavailable(cause: str) -> HTTPException:
    return HTTPException(503, f"{cause} Try again shortly.", {"Retry-After": "1"})
