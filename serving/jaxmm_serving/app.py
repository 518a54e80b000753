"""The FastAPI application: its routes, and errors in OpenAI's shape."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from jaxmm.errors import EngineError, RequestError
from jaxmm.llm import AsyncLLM
from jaxmm_serving import chat
from jaxmm_serving.metrics import EngineMetrics
from jaxmm_serving.protocol import ChatRequest, error_body


def create_app(llm: AsyncLLM, name: str) -> FastAPI:
    # The interactive pages are off because they load scripts from other sites.
    app = FastAPI(title="jaxmm", docs_url=None, redoc_url=None)
    metrics, created = EngineMetrics(llm, name), int(time.time())

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest, request: Request) -> Response:
        if body.model not in (None, name):
            raise HTTPException(
                404, f"This server has the model {name!r}, not {body.model!r:.200}."
            )
        return await chat.complete(llm, name, body, request.receive)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        model = {"id": name, "object": "model", "created": created, "owned_by": "jaxmm"}
        return {"object": "list", "data": [{**model, "max_model_len": llm.plan.max_model_len}]}

    @app.get("/health")
    async def health() -> dict[str, str]:
        if error := llm.stats.error:
            raise HTTPException(503, error)
        return {"status": "ok"}

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)

    for kind in (RequestError, EngineError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(_: Request, error: Exception) -> Response:
    headers = None
    match error:
        case HTTPException():
            status, message, headers = error.status_code, error.detail, error.headers
        case RequestValidationError():
            # Only the place and the rule: pydantic's full report would echo the payload.
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"][1:])) if first["type"] != "json_invalid" else ""
            status, message = 400, f"{place or 'The body'}: {first['msg']}."
        case _:
            status, message = 400 if isinstance(error, RequestError) else 500, str(error)
    return JSONResponse(error_body(status, message), status, headers)
