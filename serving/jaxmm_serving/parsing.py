"""Parses and validates a body where its size cannot hold up other requests.

A small body is parsed on the event loop, and a larger one on a thread. A huge one is decoded in a
child process, because one call of `json.loads` holds the GIL from its start to its end.
"""

import asyncio
import io
import math
import pickle
import sys
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException

from jaxmm.chat.nesting import levels
from jaxmm.common.units import MIB
from jaxmm.errors import JaxmmError, OverloadedError, RequestError
from jaxmm.isolation.children import Child, ChildError, ForkServer
from jaxmm_serving.admission import Upload
from jaxmm_serving.json_decoding import PIECE_BYTES, DecodedBody, decode, pickled_pieces

_HUGE_BYTES = 16 * MIB
_HUGE_VALUES = 200_000
# One thread each: more would only take the GIL from the event loop more often.
_LARGE_BODIES = ThreadPoolExecutor(1, "jaxmm-large-bodies")
_HUGE_BODIES = ThreadPoolExecutor(1, "jaxmm-huge-bodies")

# Takes a body, which it may empty, and its Content-Encoding.
type BodyDecoder = Callable[[bytearray, str], DecodedBody]


async def parse_by_size[T](upload: Upload, parse: Callable[[BodyDecoder], T]) -> T:
    """Calls `parse` on the thread, and with the decoder, that suit the body's size."""
    if upload.is_small:
        return parse(decode)
    loop = asyncio.get_running_loop()
    if upload.size > _HUGE_BYTES or upload.values > _HUGE_VALUES:
        return await loop.run_in_executor(_HUGE_BODIES, parse, _decode_in_child)
    return await loop.run_in_executor(_LARGE_BODIES, parse, decode)


class JsonRoute(APIRoute):
    """The class of every route that takes a body."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if self.body_field is None:
            return handle
        model: Any = self.body_field.field_info.annotation

        async def handle_json(request: Request) -> Response:
            return await handle(_JsonRequest(request, model))

        return handle_json


class _JsonRequest(Request):
    def __init__(self, request: Request, model: type[BaseModel]) -> None:
        super().__init__(request.scope, request.receive)
        self._model = model
        self._upload: Upload = request.state.upload

    async def body(self) -> Any:
        return self._upload.data  # not a copy

    async def json(self) -> Any:
        """The validated model, which FastAPI then passes on as it is."""
        try:
            return await parse_by_size(self._upload, self._parse)
        except (JaxmmError, RequestValidationError) as error:
            raise HTTPException(400) from error  # FastAPI would replace any other kind

    def _parse(self, decoder: BodyDecoder) -> BaseModel | None:
        upload = self._upload
        content_encoding = ascii(self.headers.get("content-encoding", "")[:40].lower())[1:-1]
        value, fault = decoder(upload.data, content_encoding)
        upload.data.clear()
        if fault:
            raise RequestError(fault)
        if value is None:
            return None
        if not upload.is_small:
            upload.count_text(_text_bytes(value))
        return validated(self._model, value)


def validated(model: type[BaseModel], value: Any) -> Any:
    try:
        return model.model_validate(value, from_attributes=True)
    except ValidationError as error:
        first = error.errors(include_input=False, include_context=False)[0]
    raise RequestValidationError([{**first, "loc": ("body", *first["loc"])}])


class _Pieces(io.RawIOBase):
    """A child's answers as a file. Unpickling from it lets go of the GIL at each read."""

    def __init__(self, child: Child) -> None:
        self._child = child
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(self._child.receive())
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


def _decode_in_child(body: bytearray, content_encoding: str) -> DecodedBody:
    try:
        with closing(ForkServer(dict, None)) as server, closing(server.fork()) as child:
            child.send(pickled_pieces, content_encoding, wait_seconds=math.inf)
            child.receive()  # it asks for the body, which then goes without being copied
            child.tell(body)
            body.clear()
            return pickle.load(io.BufferedReader(_Pieces(child), PIECE_BYTES))
    except (OSError, MemoryError, RuntimeError, ChildError, JaxmmError):
        raise OverloadedError(
            "The server is short of the memory, files or processes to parse so large a body. "
            "Try again shortly."
        ) from None


def _text_bytes(value: Any) -> int:
    """The memory of a value's strings. One emoji makes every character of its string take four."""
    total = 0
    for level in levels(value):
        for node in level:
            items = (*node, *node.values()) if isinstance(node, dict) else node
            for item in items:
                if type(item) is str:
                    total += len(item) if item.isascii() else sys.getsizeof(item)
    return total
