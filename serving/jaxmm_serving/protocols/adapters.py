"""vLLM's routes that load and unload LoRA adapters. They exist only with --allowed-lora-path."""

import asyncio
from pathlib import Path

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import PlainTextResponse

from jaxmm.errors import ModelError, RequestError
from jaxmm.llm import AsyncLLM, adapters_of
from jaxmm.model_files.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from jaxmm_serving.body import Body
from jaxmm_serving.parsing import JsonRoute
from jaxmm_serving.replicas.adapter_log import LOAD_PATH, UNLOAD_PATH
from jaxmm_serving.service import ServiceParameter


class UnloadRequest(Body):
    lora_name: str
    lora_int_id: int | None = None


class LoadRequest(Body):
    lora_name: str
    lora_path: str
    load_inplace: bool | None = None


def router_for(llm: AsyncLLM, base_names: list[str], allowed: Path) -> APIRouter:
    router = APIRouter(route_class=JsonRoute)
    adapters = adapters_of(llm)
    changing = asyncio.Lock()

    @router.post(LOAD_PATH)
    async def load(body: LoadRequest, service: ServiceParameter) -> Response:
        service.check(body)
        name = body.lora_name
        async with changing:
            if name in base_names or (adapters.get(name) and not body.load_inplace):
                cure = "Choose another." if name in base_names else "load_inplace replaces it."
                raise RequestError(f"The name {name!r:.200} is taken. {cure}")
            try:
                await asyncio.to_thread(adapters.load, name, _inside(allowed, body.lora_path))
            except ModelError as error:
                raise RequestError(str(error)) from None
        return PlainTextResponse(f"The adapter {name!a} is loaded.")

    @router.post(UNLOAD_PATH)
    async def unload(body: UnloadRequest, service: ServiceParameter) -> Response:
        service.check(body)
        async with changing:
            if not adapters.unload(body.lora_name):
                raise HTTPException(404, f"No adapter is named {body.lora_name!r:.200}.")
        return PlainTextResponse(f"The adapter {body.lora_name!a} is unloaded.")

    return router


def _inside(allowed: Path, given: str) -> Path:
    """A relative path starts there. The refusal is the same whatever lies outside."""
    try:
        folder = (allowed / given).resolve()
        files = [(folder / name).resolve() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
        if all(path.is_relative_to(allowed) for path in (folder, *files)) and folder.is_dir():
            return folder
    except (OSError, ValueError, RuntimeError):  # such as a NUL, or a loop of links
        pass
    raise RequestError("lora_path must be an adapter's folder under --allowed-lora-path.")
