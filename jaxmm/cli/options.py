"""The engine's flags, declared once for every command."""

import inspect
import json
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from jaxmm.errors import SettingsError
from jaxmm.options.settings import JSON_SETTINGS, TOKEN_COUNTS, flag, parse_count

ModelArgument = Annotated[str, typer.Argument(help="A hub name or a folder.")]

_FLAGS: dict[str, tuple[Any, str]] = {
    "max_model_len": (int, "The context, in tokens. Default: the longest that fits."),
    "max_image_tokens": (int, "Embeddings an image; larger ones are scaled. Default: the model's."),
    "max_video_tokens": (int, "Embeddings a video; longer ones are thinned. Default: the context."),
    "mm_processor_kwargs": (str, 'Image settings as JSON, like {"size": {"longest_edge": 512}}.'),
    "limit_mm_per_prompt": (
        str,
        "Refuse more than this, like image=10. video=0 or audio=0 frees what those cost.",
    ),
    "max_num_seqs": (int, "Requests that run at once. Default: 256 on a GPU, 8 on the CPU."),
    "max_num_batched_tokens": (int, "Tokens a step. Default: 4096 on a GPU, 256 on the CPU."),
    "tensor_parallel_size": (int, "Divide the model among this many devices. Default: 1."),
    "memory": (str, "Each device's budget, like 24GiB. Default: all that a GPU has free."),
    "gpu_memory_utilization": (float, "The budget, as a share of the device's memory."),
    "kv_cache_memory_bytes": (str, "The KV cache's size. Default: what the budget leaves."),
    "max_queued_bytes": (str, "Host memory for requests. A server's default: a quarter of it."),
    "enable_prefix_caching": (bool, "Reuse the KV of earlier prompts. Default: on."),
    "speculative_config": (
        str,
        'Draft tokens, like {"method": "ngram" or "mtp", "num_speculative_tokens": 3}.',
    ),
    "async_scheduling": (bool, "Launch a step before reading the last. Default: on."),
    "jpeg_draft": (bool, "Decode large JPEGs at reduced size, which changes pixels slightly."),
    "allowed_media_domains": (list[str], "Fetch media only from these hosts, public or not."),
    "allowed_local_media_path": (str, "The folder that file: URLs may read. Default: none."),
    "dtype": (str, "auto, bfloat16, float16 or float32."),
    "quantization": (str, "fp8 or int4: quantise the decoder as it loads. Default: as stored."),
    "kv_cache_dtype": (str, "auto, which is --dtype, or fp8, which doubles the KV tokens."),
    "kernels": (str, "auto, pallas (for attention, with Triton for the rest), triton or xla."),
    "load_format": (str, "auto, or dummy for random weights from a config alone."),
    "revision": (str, "A branch, tag or commit of a model on the hub. Default: main."),
    "adapter": (str, "A LoRA adapter in PEFT's format, which is merged as the weights load."),
    "hf_overrides": (str, "Changes to config.json, as JSON."),
    "chat_template": (str, "A Jinja file, or its text. Default: the model's own."),
    "language_model_only": (bool, "Take only text, and give the encoders' memory to the KV cache."),
}
_SPELLINGS = {
    "tensor_parallel_size": ("--tensor-parallel-size", "-tp"),
    "quantization": ("--quantization", "-q"),
}


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the engine's flags, whose values it receives in its `settings` argument.

    Typer reads flags from a signature, so the wrapper's has them in place of `settings`.
    """
    signature = inspect.signature(command)
    own = [parameter for name, parameter in signature.parameters.items() if name != "settings"]
    flags = [_parameter(name) for name in _FLAGS]

    @wraps(command)
    def run(**given: Any) -> None:
        settings = {name: given.pop(name) for name in _FLAGS}
        for name in JSON_SETTINGS:
            settings[name] = from_json(name, settings[name])
        for name in TOKEN_COUNTS:
            if settings[name] is not None:
                settings[name] = parse_count(settings[name], name)
        command(**given, settings=settings)

    run.__signature__ = signature.replace(parameters=own + flags)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + flags}
    return run


def from_json(name: str, text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except ValueError as error:
        raise SettingsError(f"{flag(name)} is not JSON: {error}") from None


def help_for(name: str) -> str:
    return _FLAGS[name][1]


def _parameter(name: str) -> inspect.Parameter:
    kind, help_text = _FLAGS[name]
    metavar = None
    if name in TOKEN_COUNTS:  # which may be like 32k
        kind = str
        metavar = "COUNT"
    option = typer.Option(
        *_SPELLINGS.get(name, ()), help=help_text, metavar=metavar, rich_help_panel="Engine"
    )
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
