"""Turns an exception into an HTTP response, in OpenAI's shape."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from jaxmm.errors import JaxmmError, OverloadedError, RequestError

CLIENT_LEFT = 499  # nginx's status for it

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
# Clients act on these codes of OpenAI's: on the first, an agent shortens its history.
_CODES_BY_PHRASE = {
    "model's maximum context length is": "context_length_exceeded",
    "This server has the model": "model_not_found",
}


def error_body(status: int, message: str, param: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error")
    codes = (code for phrase, code in _CODES_BY_PHRASE.items() if phrase in message)
    code = next(codes, _CODES.get(status))
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def error_response(error: Exception) -> Response:
    match error:
        case OverloadedError():
            return _response(429, str(error), headers={"Retry-After": "1"})
        case RequestError():
            return _response(400, str(error))
        case HTTPException(__cause__=JaxmmError() | RequestValidationError() as cause):
            return error_response(cause)
        case HTTPException():
            return _response(error.status_code, error.detail, headers=error.headers)
        case RequestValidationError():
            return _validation_response(error)
    return _response(500, str(error))


def _validation_response(error: RequestValidationError) -> Response:
    """Gives only the place and the rule, since pydantic's full report would echo the payload."""
    first = error.errors()[0]
    place = first["loc"][1:]
    param = ".".join(map(str, place))[:200] or None
    return _response(400, f"{param or 'The body'}: {first['msg']}.", param)


def _response(
    status: int, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    # json.dumps writes ASCII, so a message may quote text that is not valid Unicode.
    # With the type beside it, the same body has Anthropic's shape too.
    content = json.dumps({"type": "error", **error_body(status, message, param)})
    return Response(content, status, headers, "application/json")
