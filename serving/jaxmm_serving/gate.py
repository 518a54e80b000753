"""What stands before every route: the API key, and the log's one line for each request."""

import hmac
import logging
import time

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxmm_serving.responses import error_body, json_response

logger = logging.getLogger("jaxmm.requests")

_POLLED = ("/health", "/healthz", "/readiness", "/liveness", "/metrics")
_OPEN = ("/", *_POLLED)


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app, self._key = app, api_key and api_key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        state, headers, status = scope.setdefault("state", {}), MutableHeaders(scope=scope), 500
        state["arrived"] = time.monotonic()
        # Many scripts send JSON under no type or curl's default. A browser names its origin, and
        # must name the type too, or any site's form could post here.
        if "origin" not in headers:
            headers["content-type"] = "application/json"

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            if scope["path"] in _OPEN or self._has_key(headers.get("authorization", "")):
                await self._app(scope, receive, watch)
            else:
                body = error_body(401, "Send the server's API key, as Authorization: Bearer KEY.")
                await json_response(body, 401, {"WWW-Authenticate": "Bearer"})(
                    scope, receive, watch
                )
        finally:
            if status != 200 or scope["path"] not in _POLLED:
                logger.info(_line(scope, status))

    def _has_key(self, authorization: str) -> bool:
        scheme, _, key = authorization.encode("latin-1").partition(b" ")
        return not self._key or (
            scheme.lower() == b"bearer" and hmac.compare_digest(key, self._key)
        )


def _line(scope: Scope, status: int) -> str:
    """It holds nothing that the client wrote but the method and the start of the path."""
    state, client = scope["state"], scope.get("client") or ["-"]
    line = f"{client[0]} {scope['method']} {ascii(scope['path'][:80])[1:-1]} {status}"
    line += f" {time.monotonic() - state['arrived']:.3f}s"
    if (usage := state.get("usage")) and usage.prompt:
        line += f" prompt={usage.prompt} image={usage.image} cached={usage.cached}"
        line += f" output={usage.completion}"
    return line
