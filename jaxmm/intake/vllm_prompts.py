"""Reads the prompts that vLLM's `generate` takes."""

from collections.abc import Mapping
from typing import Any

from jaxmm.errors import RequestError
from jaxmm.params import RawPrompt
from jaxmm.reply import Reply

_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data")
_OPTIONS = ("mm_processor_kwargs", "cache_salt")  # which vLLM takes for each prompt


def raw_prompts(given: Any) -> tuple[list[RawPrompt], dict[str, Any]]:
    """The prompts, and the call's options that they set."""
    is_list = isinstance(given, list | tuple) and not (given and isinstance(given[0], int))
    prompts = list(given) if is_list else [given]
    options = [
        {key: each[key] for key in _OPTIONS if key in each} if isinstance(each, Mapping) else {}
        for each in prompts
    ]
    if any(each != options[0] for each in options):
        raise RequestError(f"The prompts of one call must agree in {' and '.join(_OPTIONS)}.")
    return [_raw(each) for each in prompts], options[0] if options else {}


def with_prompts(replies: list[Reply], prompts: list[RawPrompt]) -> list[Reply]:
    """vLLM's replies carry their prompts' text."""
    for reply, prompt in zip(replies, prompts, strict=True):
        if isinstance(reply, Reply) and isinstance(prompt.text, str):
            reply.prompt = prompt.text
    return replies


def _raw(prompt: Any) -> RawPrompt:
    if isinstance(prompt, RawPrompt):
        return prompt
    if not isinstance(prompt, Mapping):
        return RawPrompt(prompt)
    if unknown := prompt.keys() - {*_KEYS, *_OPTIONS}:
        raise RequestError(f"A prompt takes {', '.join(_KEYS + _OPTIONS)}, not {min(unknown)}.")
    media = prompt.get("multi_modal_data") or {}
    if not isinstance(media, Mapping) or media.keys() - {"image"}:
        raise RequestError("multi_modal_data takes only image. Send video and audio through chat.")
    images = media.get("image", [])
    text: Any = prompt.get("prompt_token_ids") or prompt.get("prompt")
    return RawPrompt(text, images if isinstance(images, list | tuple) else [images])
