"""Counts HTTP requests by route, method and status. No client can add a label of its own."""

from collections import Counter
from collections.abc import Iterable, Mapping
from http import HTTPMethod

from starlette.routing import compile_path

from jaxmm import __version__

_NO_HANDLER = "none"  # as in vLLM
# These start at 0, because Prometheus sees no rise in a series' first value.
_USUAL_STATUSES = (200, 400, 401, 429, 500, 503)
_HEADING = f"""\
# HELP jaxmm_build_info jaxmm's version.
# TYPE jaxmm_build_info gauge
jaxmm_build_info{{version="{__version__}"}} 1.0
# HELP http_requests_total Requests that have ended, but for good health checks and scrapes.
# TYPE http_requests_total counter
"""
_FAILED_STREAMS = """\
# HELP jaxmm_failed_streams_total Streams that failed after their status, 200, was sent.
# TYPE jaxmm_failed_streams_total counter
jaxmm_failed_streams_total {count}
"""


class RouteNames:
    """Names a request's route before it is routed, since many are refused first."""

    def __init__(self, methods_by_path: Mapping[str, Iterable[str]]) -> None:
        self.posted_to = [path for path, each in methods_by_path.items() if set(each) == {"POST"}]
        self._plain = {path for path in methods_by_path if "{" not in path}
        self._patterns = [compile_path(path)[:2] for path in methods_by_path if "{" in path]

    def handler(self, path: str) -> str:
        if path in self._plain:
            return path
        return next((name for pattern, name in self._patterns if pattern.match(path)), _NO_HANDLER)


def known_method(method: str) -> str:
    return method if method in HTTPMethod.__members__ else "_OTHER"  # OpenTelemetry's name


def failed_streams_text(count: int) -> bytes:
    return _FAILED_STREAMS.format(count=count).encode()


class RequestCounts:
    def __init__(self, routes: RouteNames) -> None:
        usual = [(path, "POST", status) for path in routes.posted_to for status in _USUAL_STATUSES]
        self._counts = Counter(dict.fromkeys(usual, 0))

    def add(self, handler: str, method: str, status: int) -> None:
        self._counts[handler, method, status] += 1

    def text(self) -> bytes:
        """Routers poll it, and prometheus-client would take far longer over so many series."""
        lines = [
            f'http_requests_total{{handler="{handler}",method="{method}",status="{status}"}} {n}\n'
            for (handler, method, status), n in self._counts.items()
        ]
        return "".join([_HEADING, *lines]).encode()
