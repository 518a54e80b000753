"""Puts together all that a request passes before it reaches a route, or a replica."""

from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from jaxmm.intake.backlog import Backlog
from jaxmm_serving.admission import QueueGuard, QueueLimits
from jaxmm_serving.gate import Gate
from jaxmm_serving.reporting.reporter import Reporter


def guarded(
    app: ASGIApp,
    api_keys: Sequence[str],
    origins: Sequence[str],
    limits: QueueLimits,
    bodies: Backlog,
    replies: Backlog,
    reporter: Reporter,
) -> ASGIApp:
    gate = Gate(QueueGuard(app, limits, bodies, replies), api_keys, origins, reporter)
    if not origins:
        return gate
    # Outside the gate, since a browser's preflight request carries no key.
    return CORSMiddleware(
        gate,
        allow_origins=origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=["X-Request-Id"],
    )
