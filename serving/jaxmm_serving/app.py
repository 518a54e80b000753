"""The FastAPI application, and the routes about the server itself."""

import base64
import hashlib
import re
import time
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from jaxmm import __version__
from jaxmm.errors import JaxmmError
from jaxmm.intake.backlog import Backlog
from jaxmm.llm import AsyncLLM, adapters_of, tokenizer_info
from jaxmm_serving.admission import QueueLimits
from jaxmm_serving.errors import error_response
from jaxmm_serving.gate import HEALTH_PATHS
from jaxmm_serving.guards import guarded
from jaxmm_serving.protocols import adapters, lacking, lightllm, pooling, vllm
from jaxmm_serving.protocols.anthropic import messages
from jaxmm_serving.protocols.openai import chat, completions, responses
from jaxmm_serving.replicas.adapter_log import LOAD_PATH, UNLOAD_PATH
from jaxmm_serving.reporting.counts import RouteNames
from jaxmm_serving.reporting.metrics import Metrics
from jaxmm_serving.reporting.reporter import Reporter
from jaxmm_serving.service import no_such_model

_ROUTERS = (
    chat.router,
    completions.router,
    responses.router,
    messages.router,
    pooling.router,
    vllm.router,
    lightllm.router,
    lacking.router,
)
_OWN_PATHS = (
    *HEALTH_PATHS,
    "/",
    "/metrics",
    "/openapi.json",
    "/tokenizer_info",
    "/v1/models",
    "/v1/models/{name:path}",
    "/v1/plan",
    "/version",
)


def all_routes() -> RouteNames:
    """It needs no engine, so the replicas' front has them too."""
    routes = [each for router in _ROUTERS for each in router.routes if isinstance(each, APIRoute)]
    methods_by_path: dict[str, Iterable[str]] = {
        route.path: route.methods or () for route in routes
    }
    methods_by_path |= dict.fromkeys(_OWN_PATHS, ("GET",))
    methods_by_path |= dict.fromkeys((LOAD_PATH, UNLOAD_PATH), ("POST",))
    return RouteNames(methods_by_path)


def create_app(
    llm: AsyncLLM,
    name: str,
    api_keys: Sequence[str] = (),
    origins: Sequence[str] = (),
    limits: QueueLimits | None = None,
    *,
    other_names: Sequence[str] = (),
    reporter: Reporter | None = None,
    allowed_lora_path: Path | None = None,
) -> FastAPI:
    """Requests may give any of the names and keys. Replies give `name`."""
    # The interactive pages are off because they load scripts from other sites.
    app = FastAPI(title="jaxmm", docs_url=None, redoc_url=None)
    app.state.llm = llm
    app.state.names = names = [name, *other_names]
    limits = limits or QueueLimits()
    bodies = Backlog(limits.queued_bytes)
    replies = Backlog(limits.reply_bytes)
    app.state.metrics = Metrics(llm, name, bodies, replies)
    app.state.reporter = reporter = reporter or Reporter(all_routes())
    app.add_middleware(guarded, api_keys, origins, limits, bodies, replies, reporter)
    if allowed_lora_path:
        app.include_router(adapters.router_for(llm, names, allowed_lora_path))
    for router in _ROUTERS:
        app.include_router(router)
    for kind in (JaxmmError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _handle)
    _add_own_routes(app, llm, names)
    return app


def _add_own_routes(app: FastAPI, llm: AsyncLLM, names: list[str]) -> None:
    loaded = adapters_of(llm)
    created = int(time.time())
    page = files(__package__).joinpath("page.html").read_text("utf-8")
    policy = _content_security_policy(page)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [await model(name) for name in names + loaded.names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        if name not in names + loaded.names:
            raise no_such_model(llm, names, name)
        about = {"id": name, "object": "model", "created": created, "owned_by": "jaxmm"}
        if name not in names:
            about["parent"] = names[0]
        return {**about, "max_model_len": llm.plan.max_model_len}

    @app.get("/version")
    async def version() -> dict[str, str]:
        return {"version": __version__}

    @app.get("/tokenizer_info")
    async def tokenizer() -> dict[str, Any]:
        return tokenizer_info(llm)

    @app.get("/v1/plan")
    async def plan() -> dict[str, Any]:
        return llm.plan.to_dict()

    @app.get("/health")
    async def health() -> dict[str, str]:
        error = llm.stats.error
        if error:
            raise HTTPException(503, error)
        return {"status": "ok"}

    for path in HEALTH_PATHS:
        app.add_api_route(path, health, methods=["GET", "HEAD"], include_in_schema=False)
    app.add_api_route("/ping", health, methods=["POST"], include_in_schema=False)

    @app.get("/metrics")
    async def metrics() -> Response:
        text = app.state.metrics.text() + app.state.reporter.metrics_text()
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.get("/", include_in_schema=False)
    async def home() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})


def _content_security_policy(page: str) -> str:
    """A policy under which only the page's own script runs, and nothing outside loads."""
    [script] = re.findall('<script type="module">(.*)</script>', page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "img-src data:; media-src data:; connect-src 'self'; frame-ancestors 'none'"
    )


async def _handle(_: Request, error: Exception) -> Response:
    return error_response(error)
