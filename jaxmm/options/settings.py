"""The engine's settings. Each is a keyword of the library and a flag of the commands."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from jaxmm.errors import SettingsError
from jaxmm.options import vllm_options
from jaxmm.options.declaration import declared, option, parse_fields
from jaxmm.options.lora import MODULES
from jaxmm.options.parsers import (
    CONTEXT,
    COUNT,
    FOLDER,
    JSON,
    LIST,
    MEDIA_LIMITS,
    SIZE,
    SWITCH,
    TEXT,
    Parser,
    integer,
    one_of,
    real,
)
from jaxmm.options.speculation import Speculation, notice_idle_keys

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

# By each name that --quantization takes: the method, or the kind of weights, that it stands for.
# Most are vLLM's, for which a name also picks a kernel.
QUANTIZATIONS = {
    "fp8": "fp8",
    "int4": "int4",
    "nvfp4": "nvfp4",
    "awq": "awq",
    "awq_marlin": "awq",
    "auto_awq": "awq",
    "gptq": "gptq",
    "gptq_marlin": "gptq",
    "auto_gptq": "gptq",
    "moe_wna16": "int4",
    "compressed-tensors": "compressed-tensors",
    "modelopt": "modelopt",
    "modelopt_fp4": "modelopt",
    "modelopt_mixed": "modelopt",
}


def flag(setting: str) -> str:
    """The flag that sets a setting."""
    return "--" + setting.replace("_", "-")


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """The command line that gives these values. None gives nothing."""
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list | tuple):
            words += [word for item in value for word in (flag(name), str(item))]
        elif value is not None:
            words += [flag(name), str(value)]
    return words


def _read_quantization(name: str, value: Any) -> str:
    if value not in list(QUANTIZATIONS):
        raise SettingsError(
            f"{name} is fp8 or int4, or else names the checkpoint's own format: "
            f"{', '.join(list(QUANTIZATIONS)[2:])}. It cannot be {value!r:.40}."
        )
    return value


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Sizes and counts may be given as text, such as "24GiB". None leaves a limit to the plan."""

    runner: str = option(
        "pooling makes any model an embedder. The default, auto, follows the checkpoint's files.",
        one_of("auto", "generate", "pooling"),
        default="auto",
        shapes_answers=True,
    )
    max_model_len: int | None = option(
        "The most tokens in a request's prompt and output. Default: the longest that fits.", CONTEXT
    )
    max_image_tokens: int | None = option(
        "The most tokens for an image. Larger ones are scaled down. Default: the model's.",
        COUNT,
        shapes_answers=True,
    )
    max_video_tokens: int | None = option(
        "The most tokens for a video. Longer ones get fewer frames. Default: the context.",
        COUNT,
        shapes_answers=True,
    )
    mm_processor_kwargs: Mapping[str, Any] | None = option(
        'Image and video settings in JSON, like {"size": {"longest_edge": 512}}.',
        JSON,
        shapes_answers=True,
    )
    limit_mm_per_prompt: Mapping[str, int] | None = option(
        "The most media in a prompt, like image=10. With video=0 or audio=0, that kind is "
        "not loaded.",
        MEDIA_LIMITS,
    )
    max_num_seqs: int | None = option(
        "The batch size, in requests. Default: 256 on a GPU, 8 on the CPU.", integer(1)
    )
    max_num_batched_tokens: int | None = option(
        "The most tokens in one step. Default: 4096 on a GPU and 256 on the CPU, or more if the "
        "model must compute an image in one step.",
        COUNT,
    )
    tensor_parallel_size: int = option(
        "Divide the model among this many GPUs. Default: 1.", integer(1), default=1, short="-tp"
    )
    memory: int | None = option(
        "The memory budget of each device, like 24GiB. Default: all that a GPU has free.", SIZE
    )
    gpu_memory_utilization: float | None = option(
        "The memory budget, as a share of the device's memory.", real(0.001, 1)
    )
    kv_cache_memory_bytes: int | None = option(
        "The size of the KV cache. Default: what the budget leaves.", SIZE
    )
    max_queued_bytes: int | None = option(
        "Host memory for unfinished requests. Default: a quarter of RAM in a server, else no cap.",
        SIZE,
    )
    enable_prefix_caching: bool = option(
        "Reuse the KV of earlier prompts. Default: on.", SWITCH, default=True
    )
    speculative_config: Mapping[str, Any] | None = option(
        'Speculative decoding, like {"method": "ngram" or "mtp", "num_speculative_tokens": 3}.',
        JSON,
        short="-sc",
    )
    scheduling_policy: str = option(
        "With priority, a request with a lower priority goes first. Default: fcfs.",
        one_of("fcfs", "priority"),
        default="fcfs",
    )
    async_scheduling: bool = option(
        "Launch each step before reading the one before. Default: on.", SWITCH, default=True
    )
    seed: int | None = option(
        "Seeds the requests that have no seed of their own.", integer(-(2**63), 2**64)
    )
    override_generation_config: Mapping[str, Any] | None = option(
        'Defaults for requests in JSON, like {"temperature": 0}. Its max_new_tokens is also a cap.',
        JSON,
        shapes_answers=True,
    )
    jpeg_draft: bool = option(
        "Decode large JPEGs at a reduced size. This is quicker, and changes pixels slightly.",
        SWITCH,
        default=False,
        shapes_answers=True,
    )
    allowed_media_domains: Sequence[str] = option(
        "Fetch media only from these hosts, even private ones. Default: any public host.",
        LIST,
        default=(),
    )
    allowed_local_media_path: str | None = option(
        "The folder that file: URLs may read. Default: none.", FOLDER, is_path=True
    )
    dtype: str = option(
        "bfloat16, float16 or float32. The default, auto, is bfloat16 unless the "
        "checkpoint is float16.",
        one_of("auto", "bfloat16", "float16", "float32", aliases=vllm_options.DTYPES),
        default="auto",
        shapes_answers=True,
    )
    quantization: str | None = option(
        "Quantise the decoder to fp8 or int4 as it loads. Default: as it is stored.",
        Parser(str, _read_quantization),
        short="-q",
        shapes_answers=True,
    )
    kv_cache_dtype: str = option(
        "fp8 doubles the tokens in the KV cache. The default, auto, follows --dtype.",
        one_of("auto", "fp8", "fp8_e4m3"),
        default="auto",
        shapes_answers=True,
    )
    kernels: str = option(
        "pallas, triton or xla. The default, auto, takes the fastest that passes its checks.",
        one_of("auto", "pallas", "triton", "xla"),
        default="auto",
    )
    load_format: str = option(
        "dummy makes random weights, and needs only a config. Default: auto.",
        one_of("auto", "dummy", aliases=dict.fromkeys(vllm_options.PLAIN_LOAD_FORMATS, "auto")),
        default="auto",
        shapes_answers=True,
    )
    revision: str | None = option(
        "A branch, tag or commit of a model on the hub. Default: main.", TEXT, shapes_answers=True
    )
    adapter: str | os.PathLike[str] | None = option(
        "A LoRA adapter in PEFT's format, which is merged as the weights load.",
        TEXT,
        shapes_answers=True,
        is_path=True,
    )
    enable_lora: bool = option(
        "Keep room for LoRA adapters that each request chooses.", SWITCH, default=False
    )
    lora_modules: Mapping[str, str] | None = option(
        "Such adapters, by name. It implies --enable-lora.", MODULES
    )
    max_loras: int | None = option(
        "How many of them run at once. Default: all up to 8, or 4 if none is named.",
        integer(1, 256),
    )
    max_lora_rank: int | None = option(
        "Their largest rank. Default: that of those named, or 16.", integer(1, 1024)
    )
    hf_overrides: Mapping[str, Any] | None = option(
        "Changes to the model's config.json, in JSON.", JSON, shapes_answers=True
    )
    chat_template: str | os.PathLike[str] | None = option(
        "The chat template, as a Jinja file or its text. Default: the model's.",
        TEXT,
        shapes_answers=True,
        is_path=True,
    )
    language_model_only: bool = option(
        "Take only text, and give the encoders' memory to the KV cache.", SWITCH, default=False
    )

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """The settings for a caller's keywords, among which may be vLLM's."""
        known = declared(Settings)
        if pooling := [name for name in given if vllm_options.asks_to_pool(name, given[name])]:
            given = {"runner": "pooling"} | {k: v for k, v in given.items() if k not in pooling}
        others = {name.replace("_", "-"): given[name] for name in given if name not in known}
        for name in given:
            if name not in known and not vllm_options.is_known(name.replace("_", "-")):
                raise SettingsError(f"{name} is not a setting. They are: {', '.join(known)}.")
        vllm_options.accept(others)
        settings = cls(**{name: given[name] for name in known if given.get(name) is not None})
        notice_idle_keys(settings.speculative_config or {})
        return settings

    @property
    def speculation(self) -> Speculation | None:
        config = self.speculative_config
        return None if config is None else Speculation.parse(config)

    @property
    def max_parts(self) -> dict[str, int]:
        """The most images, videos or recordings in a prompt, for those that have a limit."""
        return dict(self.limit_mm_per_prompt or {})

    def __post_init__(self) -> None:
        try:
            parse_fields(self, flag)
            speculation = self.speculation
        except ValueError as error:  # the parsers of numbers take it for a request's
            raise SettingsError(str(error)) from None
        if (self.max_loras or self.max_lora_rank) and not (self.enable_lora or self.lora_modules):
            raise SettingsError("--max-loras and --max-lora-rank need --enable-lora.")
        if (self.max_num_seqs or 0) > (self.max_num_batched_tokens or math.inf):
            raise SettingsError(
                f"--max-num-seqs {self.max_num_seqs} is above --max-num-batched-tokens "
                f"{self.max_num_batched_tokens}, but every running request needs a token a step."
            )
        if speculation and speculation.drafts >= (self.max_num_batched_tokens or math.inf):
            raise SettingsError(
                f"--max-num-batched-tokens {self.max_num_batched_tokens} has no room for a token "
                f"and the {speculation.drafts} drafts of --speculative-config."
            )
