"""The FastAPI application, and the routes about the server itself."""

import base64
import hashlib
import re
import time
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from jaxmm.errors import JaxmmError
from jaxmm.llm import AsyncLLM
from jaxmm_serving import chat, completions, lightllm, tokens
from jaxmm_serving.admission import Admission, QueueLimits
from jaxmm_serving.gate import Gate
from jaxmm_serving.metrics import Metrics
from jaxmm_serving.responses import error_response


def create_app(
    llm: AsyncLLM,
    name: str,
    api_key: str | None = None,
    origins: Sequence[str] = (),
    limits: QueueLimits | None = None,
) -> FastAPI:
    # The interactive pages are off because they load scripts from other sites.
    app = FastAPI(title="jaxmm", docs_url=None, redoc_url=None)
    app.state.llm, app.state.name, app.state.metrics = llm, name, Metrics(llm, name)
    app.add_middleware(Admission, limits=limits or QueueLimits())
    app.add_middleware(Gate, api_key=api_key)
    if origins:  # outside the gate, since a browser's first question carries no key
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    for routes in (chat, completions, tokens, lightllm):
        app.include_router(routes.router)
    for kind in (JaxmmError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _handle)
    created, (page, policy) = int(time.time()), _page()

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        model = {"id": name, "object": "model", "created": created, "owned_by": "jaxmm"}
        return {"object": "list", "data": [{**model, "max_model_len": llm.plan.max_model_len}]}

    @app.get("/v1/plan")
    async def plan() -> dict[str, Any]:
        return llm.plan.to_dict()

    @app.get("/health")
    async def health() -> dict[str, str]:
        if error := llm.stats.error:
            raise HTTPException(503, error)
        return {"status": "ok"}

    for path in ("/health", "/healthz", "/readiness", "/liveness"):  # the others are LightLLM's
        app.add_api_route(path, health, methods=["GET", "HEAD"], include_in_schema=False)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(app.state.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})

    return app


def _page() -> tuple[str, str]:
    """The page, and a policy under which only its own script runs and nothing outside loads."""
    page = files(__package__).joinpath("page.html").read_text("utf-8")
    [script] = re.findall('<script type="module">(.*)</script>', page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return page, (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data:; connect-src 'self'; frame-ancestors 'none'"
    )


async def _handle(_: Request, error: Exception) -> Response:
    return error_response(error)
