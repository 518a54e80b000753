"""The options that a batch's requests get where they set none."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxmm.errors import RequestError, SettingsError
from jaxmm.options.parsers import JSON
from jaxmm.options.settings import flag
from jaxmm.params import SamplingParams

_PAGE_TOKENS = 8192  # more than a dense page needs, and far less than a long context
_SET_BY_THE_BATCH = ("input", "messages", "model", "prompt", "stream", "stream_options")


def read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(path.expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise SettingsError(f"Cannot read --schema {path}: {error}") from None
    if not isinstance(schema, dict):
        raise SettingsError(f"--schema {path} does not hold a JSON object.")
    return schema


def request_defaults(
    max_tokens: int | None,
    temperature: float | None,
    schema: dict[str, Any] | None,
    extra_body: str | None,
) -> dict[str, Any]:
    """Results' ids depend on their order."""
    given: dict[str, Any] = {"max_tokens": max_tokens, "temperature": temperature}
    if schema is not None:
        given["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
    SamplingParams(**given)  # which checks them
    given = {name: value for name, value in given.items() if value is not None}
    extra = {}
    if extra_body is not None:
        from jaxmm_serving.protocols.openai.chat import ChatRequest

        extra = _read_extra_body(extra_body, ChatRequest, ChatRequest.sampling)
    for name in given.keys() & extra.keys():
        other = "--schema" if name == "response_format" else flag(name)
        raise SettingsError(f"{name} is set by both {other} and --extra-body.")
    return given | dict(sorted(extra.items()))


def embedding_defaults(extra_body: str | None, text_flags: dict[str, Any]) -> dict[str, Any]:
    """`text_flags` are the values of those that need a model which writes text."""
    from jaxmm_serving.protocols.pooling import EmbeddingRequest

    for name, value in text_flags.items():
        if value is not None:
            raise SettingsError(f"MODEL is an embedder, which writes no text for {flag(name)}.")
    extra = _read_extra_body(extra_body or "{}", EmbeddingRequest, EmbeddingRequest.params)
    return dict(sorted(extra.items()))


def for_markdown(defaults: dict[str, Any]) -> dict[str, Any]:
    if "response_format" in defaults or defaults.get("n", 1) != 1 or "tools" in defaults:
        raise SettingsError("--markdown takes one text for each page, so no schema, tools or n.")
    return {"max_tokens": _PAGE_TOKENS, "temperature": 0.0, **defaults}


def _read_extra_body(text: str, kind: type, check: Callable[[Any], object]) -> dict[str, Any]:
    """Checks it now, so that a mistake does not fail every request after the engine has started."""
    from fastapi.exceptions import RequestValidationError

    from jaxmm_serving.parsing import validated

    body = {k: v for k, v in JSON.read("extra_body", text).items() if v is not None}
    for name in body.keys() & _SET_BY_THE_BATCH:
        raise SettingsError(f"--extra-body cannot set {name}.")
    try:
        request = validated(kind, {**body, "messages": []})
        check(request)
    except RequestValidationError as error:
        [first] = error.errors()
        raise SettingsError(f"--extra-body: {first['loc'][1]}: {first['msg']}.") from None
    except RequestError as error:
        raise SettingsError(f"--extra-body: {error}") from None
    for name in request.model_extra:
        raise SettingsError(f"--extra-body: jaxmm has no request option {name!r}.")
    if "max_completion_tokens" in body:  # which would override a request's own max_tokens
        body["max_tokens"] = body.pop("max_completion_tokens")
    return body
