"""Routes that clients of OpenAI or vLLM know and jaxmm lacks. Each says so, with a 404."""

from fastapi import APIRouter, HTTPException, Request

router = APIRouter(include_in_schema=False)

_REASONS = {
    "use /v1/embeddings or /score": "/pooling /classify /v2/embed",
    "it has no model for that": "/v1/moderations /v1/images/{rest:path}",
    "send audio as a part of a chat instead": "/v1/audio/{rest:path} /v1/realtime",
    "it stores nothing": (
        "/v1/responses/{rest:path} /v1/conversations{rest:path} /v1/files{rest:path}"
    ),
    "use the command jaxmm batch": "/v1/batches{rest:path} /v1/messages/batches{rest:path}",
    "start it with --allowed-lora-path": "/v1/load_lora_adapter /v1/unload_lora_adapter",
    "use /v1/chat/completions": "/invocations",
    "use /metrics": "/load",
    "send a new cache_salt to miss the cache": "/reset_prefix_cache",
    "its memory is held until it stops": "/sleep /wake_up /is_sleeping",
}


def _add(path: str, reason: str) -> None:
    async def refuse(request: Request) -> None:
        raise HTTPException(404, f"jaxmm does not have {request.url.path:.80}: {reason}.")

    router.add_api_route(path, refuse, methods=["GET", "POST", "DELETE"])


for _reason, _paths in _REASONS.items():
    for _path in _paths.split():
        _add(_path, _reason)
