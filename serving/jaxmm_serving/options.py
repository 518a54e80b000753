"""What becomes of a field that a route does not read. It is harmless, refused, or logged."""

import logging
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import islice
from typing import Any

from pydantic import Field, create_model

from jaxmm.errors import RequestError
from jaxmm.options.declaration import declared
from jaxmm.params import PromptOptions, SamplingParams
from jaxmm_serving.body import Body, Unsupported

logger = logging.getLogger("jaxmm.requests")

_REMEMBERED_NOTICES = 1024
_NOTICES_AT_ONCE = 16  # so that one request cannot flood the log
_NAME_LENGTH = 80

# They label a request, or are hints about billing, caching and speed. None changes a reply.
_HARMLESS = {
    *("client_metadata", "metadata", "request_id", "safety_identifier", "session_id", "user"),
    *("billing_policy", "fallback_credit_token", "inference_geo", "service_tier", "speed"),
    *("cache_control", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("diagnostics", "prediction", "storage_routing", "store", "stream_interval"),
    *("block_binding", "generate_summary", "summary"),  # a thought is returned whole, and unsigned
    *("include_obfuscation", "spaces_between_special_tokens"),
}
# vLLM's options that no route has.
_LACKING: Unsupported = {
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "ec_transfer_params": ({},),
    "guided_grammar": ("",),
    "kv_transfer_params": ({},),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "logprob_token_ids": (),
    "mm_payload": ("tensors",),
    "return_mm_kwargs": (False,),
    "return_prompt_text": (False,),
    "return_token_ids": (False,),
    "return_token_offsets": (False,),
    "return_tokens_as_token_ids": (False,),
    "return_weight_versions": (False,),
    "routed_experts_prompt_start": (0,),
    "structural_tag": (),
    "truncate_prompt_tokens": (),
    "truncation_side": (),
    "use_beam_search": (False,),
    "watermarking": (False,),
}
_GUIDED = ("guided_choice", "guided_json", "guided_regex")  # older names of structured_outputs
# jaxmm's options, with their defaults. A route that does not read one refuses it.
_OWN = {
    **{name: each.default for name, each in declared(SamplingParams).items()},
    **{name: each.default for name, each in declared(PromptOptions).items()},
    **dict.fromkeys(_GUIDED),
    "priority": 0,
}
# Those that a route which only counts a prompt's tokens may pass over.
NOT_OF_THE_PROMPT = frozenset({"cache_salt", *_GUIDED, *declared(SamplingParams)})
# Those that have nothing to act on in a prompt of plain text.
OF_TEMPLATE_AND_MEDIA = frozenset(
    {"chat_template", "chat_template_kwargs", "documents"}
    | {"max_image_tokens", "media_io_kwargs", "mm_processor_kwargs"}
)


def body_fields(options: type, only: Collection[str] | None = None) -> Any:
    """A base for bodies, with those of the library's options that the protocols spell alike."""
    fields: dict[str, Any] = {
        name: (each.parser.written_as | None, Field(None, description=each.help))
        for name, each in declared(options).items()
        if each.in_bodies and (only is None or name in only)
    }
    return create_model(options.__name__, **fields)


def check_options(body: Body, path: str, needless: Collection[str] = ()) -> None:
    """Also checks the bodies inside it. `needless` are options that cannot matter at `path`."""
    body.refuse_unsupported()
    unknown = []
    for name, value in (body.model_extra or {}).items():
        if value is None or name in body.unsupported or name in _HARMLESS or name in needless:
            continue
        if name in _LACKING:
            if value not in _LACKING[name]:
                raise RequestError(f"jaxmm does not support the option {name}.")
        elif name in _OWN:
            if not _asks_nothing(value, _OWN[name]):
                raise RequestError(
                    f"jaxmm does not support the option {name} in that place, on {path}."
                )
        else:
            unknown.append(name)
    log_once(f"A request to {path} has an unknown field, which is ignored", unknown)
    for name in type(body).model_fields:
        if isinstance(inner := getattr(body, name), Body):
            check_options(inner, path, needless)


def log_once(notice: str, names: Iterable[str]) -> None:
    """Logs each name that a client wrote, unless it has been logged of late."""
    for name in islice(names, _NOTICES_AT_ONCE):
        _log(notice, name[:_NAME_LENGTH])


def log_left_out(tool_types: Iterable[str]) -> None:
    log_once("jaxmm runs no hosted or built-in tool, so it leaves out this one", tool_types)


def _asks_nothing(value: Any, default: Any) -> bool:
    if default is None:
        return value is False or value in ([], {})
    return bool(value == default)


@lru_cache(_REMEMBERED_NOTICES)
def _log(notice: str, name: str) -> None:
    logger.warning(f"{notice}: {name!a}.")  # escaped, so that a name cannot forge a line
