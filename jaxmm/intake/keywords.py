"""The keywords of the library's methods, as an editor, a type checker and `help()` see them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict, get_args

from jaxmm.errors import RequestError
from jaxmm.options.declaration import declared
from jaxmm.options.lora import LoRARequests
from jaxmm.params import PoolingParams, PromptOptions


class PromptKeywords(TypedDict, total=False):
    """The fields of `PromptOptions`, which checks them. None gives a keyword its default."""

    max_image_tokens: int | None
    mm_processor_kwargs: Mapping[str, Any] | None
    media_io_kwargs: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    cache_salt: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None


class StreamKeywords(PromptKeywords, total=False):
    lora_request: LoRARequests
    priority: int | Sequence[int] | None


class ChatKeywords(StreamKeywords, total=False):
    return_exceptions: bool
    use_tqdm: bool


class PoolingKeywords(TypedDict, total=False):
    """The fields of `PoolingParams`, and those of `PromptOptions` that need no reply."""

    lora_request: LoRARequests
    priority: int | Sequence[int] | None
    instruction: str | None
    prompt_name: str | None
    dimensions: int | None
    use_activation: bool | None
    truncate_prompt_tokens: int | None
    add_special_tokens: bool | None
    max_image_tokens: int | None
    mm_processor_kwargs: Mapping[str, Any] | None
    media_io_kwargs: Mapping[str, Any] | None
    chat_template_kwargs: Mapping[str, Any] | None
    cache_salt: str | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None


def pooling_options(
    params: PoolingParams | None, keywords: Mapping[str, Any]
) -> tuple[PoolingParams, dict[str, Any]]:
    """Parts a call's keywords into changes to its `params`, and the rest."""
    known = PoolingKeywords.__annotations__
    if unknown := keywords.keys() - known:
        raise RequestError(f"{min(unknown)} is not an option. They are: {', '.join(known)}.")
    if not isinstance(params, PoolingParams | None):
        raise RequestError(f"pooling_params must be a PoolingParams, not {type(params).__name__}.")
    given = {name: value for name, value in keywords.items() if value is not None}
    own = {name: given.pop(name) for name in declared(PoolingParams) if name in given}
    return replace(params or PoolingParams(), **own), given


def spelled_out[F: Callable[..., Any]](method: F) -> F:
    """Shows each keyword of `**options: Unpack[...]` in the method's signature."""
    signature = inspect.signature(method)
    *named, options = signature.parameters.values()
    [keywords] = get_args(options.annotation)
    for name, kind in keywords.__annotations__.items():
        usual = getattr(PromptOptions, name, ... if kind is bool else None)
        named.append(inspect.Parameter(name, options.KEYWORD_ONLY, default=usual, annotation=kind))
    vars(method)["__signature__"] = signature.replace(parameters=named)
    return method
