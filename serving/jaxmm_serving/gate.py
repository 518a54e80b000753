"""What stands before every route: who may call it, and the record of each request."""

import hmac
import re
from collections.abc import Sequence
from ipaddress import ip_address
from uuid import uuid4

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxmm_serving.errors import CLIENT_LEFT, error_response
from jaxmm_serving.reporting.counts import known_method
from jaxmm_serving.reporting.record import RequestRecord
from jaxmm_serving.reporting.reporter import Reporter

HEALTH_PATHS = ("/health", "/healthz", "/readiness", "/liveness", "/ping")  # as others name it
# Which of several keys a request has. With no key a client may set it, as it may any cache_salt.
KEY_NUMBER_HEADER = "x-jaxmm-key-number"
_REQUEST_ID = re.compile(r"[!-~]{1,200}")  # any other is replaced, as it could forge a log line
_ADDRESS = re.compile(r"[0-9a-fA-F.:]{1,45}")  # a trusted proxy's header may hold anything
# An IP address or localhost, which no site's name server decides.
_FIXED_HOST = re.compile(r"([\d.]+|\[[\da-f:.]+\]|([\w.-]+\.)?localhost)(:\d+)?")
_POLLED_PATHS = (*HEALTH_PATHS, "/metrics")
_OPEN_PATHS = ("/", *_POLLED_PATHS)  # they need no key


class Gate:
    def __init__(
        self, app: ASGIApp, api_keys: Sequence[str], origins: Sequence[str], reporter: Reporter
    ) -> None:
        self._app = app
        self._reporter = reporter
        self._origins = origins
        self._keys = [key.encode() for key in api_keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = MutableHeaders(scope=scope)
        given_id = headers.get("x-request-id", "")
        request_id = given_id if _REQUEST_ID.fullmatch(given_id) else uuid4().hex
        headers["x-request-id"] = request_id  # so that a replica logs the same one
        key_number = self._key_number(headers)
        if len(self._keys) > 1:
            headers[KEY_NUMBER_HEADER] = str(key_number)
        address = scope["client"][0] if scope.get("client") else ""
        client = address if _ADDRESS.fullmatch(address) else "-"
        record = RequestRecord(request_id, client, known_method(scope["method"]), scope["path"])
        scope.setdefault("state", {})["record"] = record
        has_begun = False
        # Many scripts send JSON under no type or curl's default. A browser names its origin, and
        # must name the type too, or any site's form could post here.
        if "origin" not in headers:
            headers["content-type"] = "application/json"

        async def send_and_note_status(message: Message) -> None:
            nonlocal has_begun
            if message["type"] == "http.response.start":
                has_begun = True
                record.status = message["status"]
                message = {"headers": (), **message}
                MutableHeaders(scope=message)["x-request-id"] = request_id
            await send(message)

        with self._reporter.reporting(record, headers, is_poll=scope["path"] in _POLLED_PATHS):
            refusal = self._refusal(scope, headers, key_number)
            app = error_response(refusal) if refusal else self._app
            await app(scope, receive, send_and_note_status)
            if not has_begun:  # as the front does not, once its client has gone
                record.status = CLIENT_LEFT

    def _refusal(
        self, scope: Scope, headers: MutableHeaders, key_number: int | None
    ) -> HTTPException | None:
        if scope["path"] in _OPEN_PATHS:
            return None
        if self._keys and key_number is None:
            message = "Send the server's API key, as Authorization: Bearer KEY or x-api-key."
            return HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        if not self._keys and self._may_be_rebound(scope, headers):
            return HTTPException(
                403,
                f"A page at {headers['origin']!r:.200} may not call a server on loopback that has "
                "no key. Add it to --allowed-origins, or set --api-key.",
            )
        return None

    def _may_be_rebound(self, scope: Scope, headers: MutableHeaders) -> bool:
        """Any site can point its name at loopback, and so pass for this server's own page."""
        origin, host = headers.get("origin"), headers.get("host", "")
        # A page with the referrer policy no-referrer may call its own host with the origin null.
        if origin not in (f"http://{host}", f"https://{host}", "null"):
            return False  # it is no page, or one that the browser holds to --allowed-origins
        if origin in self._origins or "*" in self._origins:
            return False
        return _is_loopback(scope.get("server")) and not _FIXED_HOST.fullmatch(host)

    def _key_number(self, headers: MutableHeaders) -> int | None:
        offers = headers.get("authorization", ""), f"Bearer {headers.get('x-api-key', '')}"
        matches = [
            number
            for offer in offers
            for number, key in enumerate(self._keys)
            if _is_bearer_of(offer, key)
        ]
        return matches[0] if matches else None


def _is_loopback(address: tuple[str, int | None] | None) -> bool:
    try:
        return address is not None and ip_address(address[0].removeprefix("::ffff:")).is_loopback
    except ValueError:  # a replica's socket, which has a path
        return False


def _is_bearer_of(authorization: str, key: bytes) -> bool:
    scheme, _, given = authorization.encode("latin-1").partition(b" ")
    return scheme.lower() == b"bearer" and hmac.compare_digest(given, key)
