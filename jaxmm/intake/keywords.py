"""The keywords of the library's methods, as an editor, a type checker and `help()` see them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, get_args

from jaxmm.params import PromptOptions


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


class ChatKeywords(PromptKeywords, total=False):
    return_exceptions: bool
    use_tqdm: bool


def spelled_out[F: Callable[..., Any]](method: F) -> F:
    """Shows each keyword of `**options: Unpack[...]` in the method's signature."""
    signature = inspect.signature(method)
    *named, options = signature.parameters.values()
    [keywords] = get_args(options.annotation)
    for name, kind in keywords.__annotations__.items():
        usual = getattr(PromptOptions, name, ...)
        named.append(inspect.Parameter(name, options.KEYWORD_ONLY, default=usual, annotation=kind))
    vars(method)["__signature__"] = signature.replace(parameters=named)
    return method
