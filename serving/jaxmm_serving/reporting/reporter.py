"""Logs, counts and traces each request when it ends."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from starlette.datastructures import MutableHeaders

from jaxmm_serving.reporting.counts import RequestCounts, RouteNames, failed_streams_text
from jaxmm_serving.reporting.record import RequestRecord

if TYPE_CHECKING:
    from jaxmm_serving.reporting.traces import Tracer

logger = logging.getLogger("jaxmm.requests")


class Reporter:
    def __init__(
        self, routes: RouteNames, tracer: "Tracer | None" = None, *, is_replica: bool = False
    ) -> None:
        """A replica counts only its failed streams. Its front sees every request's status."""
        self._routes = routes
        self._tracer = tracer
        self._counts = None if is_replica else RequestCounts(routes)
        self._failed_streams = 0

    @contextmanager
    def reporting(
        self, record: RequestRecord, headers: MutableHeaders, *, is_poll: bool
    ) -> Iterator[None]:
        """A poll is never traced, and is logged and counted only if it fails."""
        handler = self._routes.handler(record.path)
        tracer = None if is_poll else self._tracer
        with tracer.tracing(record, handler, headers) if tracer else nullcontext():
            try:
                yield
            finally:
                is_routine = is_poll and record.status == 200
                if self._counts and not is_routine:
                    self._counts.add(handler, record.method, record.status)
                if record.cut_short_by == "error":
                    self._failed_streams += 1
                if not is_routine and not record.is_logged:
                    _log(record)

    def metrics_text(self) -> bytes:
        counts = self._counts.text() if self._counts else b""
        return counts + failed_streams_text(self._failed_streams)


def _log(record: RequestRecord) -> None:
    path = quote(record.path[:80])  # or it could pass for the fields after it
    seconds = time.monotonic() - record.arrived
    fields: dict[str, Any] = {
        "client": record.client,
        "method": record.method,
        "path": path,
        "status": record.status,
        "seconds": round(seconds, 3),
    }
    named: dict[str, Any] = {}
    if record.adapter:
        named["adapter"] = quote(record.adapter)
    if (usage := record.usage) and usage.prompt:
        named |= {"prompt": usage.prompt, "image": usage.image, "cached": usage.cached}
        named["output"] = usage.completion
    if record.finish_reason:
        named["finish"] = record.finish_reason
    if record.trace_id:
        named["trace"] = record.trace_id
    named["id"] = record.id
    line = f"{record.client} {record.method} {path} {record.status} {seconds:.3f}s"
    line += "".join(f" {name}={value}" for name, value in named.items())
    level = logging.WARNING if record.has_failed else logging.INFO
    logger.log(level, line, extra={"fields": fields | named})
