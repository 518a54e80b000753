"""Raises the process's limit of open files, and shares it between connections and other work."""

import contextlib
import logging
import resource
from typing import NamedTuple

_SOFT_LIMITS = (2**20, 10_240)  # macOS may refuse the first, whatever its hard limit says
_OWN_FILES = 128  # libraries, devices and logs
_SPARE_CONNECTIONS = 8192  # for idle clients, health checks and 429s


class ServerRoom(NamedTuple):
    connections: int
    requests: int


def raise_soft_limit() -> int:
    """Returns the limit that is then in force."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _SOFT_LIMITS[0]
    for wanted in _SOFT_LIMITS:
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if limit > soft:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
                return limit
    return soft


def capacity(files: int, max_queued_requests: int, replicas: int = 1) -> ServerRoom:
    """Half of the files are left for fetching, decoding and grammars.

    A quarter of the connections never hold a queued request, so that health checks and 429s get in.
    """
    connections = max(4, (files - _OWN_FILES) // 2)
    wanted = max_queued_requests * replicas
    requests = min(wanted, connections * 3 // 4)
    if requests < wanted:
        shared = f" for the {replicas} replicas together, from {wanted:,}" if replicas > 1 else ""
        logging.getLogger("jaxmm").warning(
            f"The limit of {files:,} open files (ulimit -Hn) lowers --max-queued-requests to "
            f"{requests:,}{shared}."
        )
    return ServerRoom(min(connections, requests + _SPARE_CONNECTIONS), requests)
