"""The engine's frozen settings, checked once as they are made."""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from decimal import Decimal
from pathlib import Path
from typing import Any, Self

from jaxmm.common.units import parse_bytes
from jaxmm.errors import SettingsError
from jaxmm.options import vllm_options
from jaxmm.options.parsers import check_number, split_list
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
_CHOICES = {
    "dtype": ("auto", "bfloat16", "float16", "float32"),
    "kernels": ("auto", "pallas", "triton", "xla"),
    "kv_cache_dtype": ("auto", "fp8", "fp8_e4m3"),
    "load_format": ("auto", "safetensors", "dummy"),
}
_SIZES = ("memory", "kv_cache_memory_bytes", "max_queued_bytes")
_COUNTS = (
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_image_tokens",
    "max_video_tokens",
    "tensor_parallel_size",
)
JSON_SETTINGS = ("mm_processor_kwargs", "hf_overrides", "speculative_config")
TOKEN_COUNTS = ("max_model_len", "max_num_batched_tokens", "max_image_tokens", "max_video_tokens")
_MULTIPLES = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
_LONGEST = ("max_model_len", -1)  # vLLM's way to ask for the longest that fits
_VLLM_DTYPES = {"half": "float16", "float": "float32"}


def flag(setting: str) -> str:
    """The flag that sets a setting."""
    return "--" + setting.replace("_", "-")


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """The command line that gives these values. None gives nothing."""
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, Mapping):
            words += [flag(name), json.dumps(value)]
        elif isinstance(value, list | tuple):
            words += [word for item in value for word in (flag(name), str(item))]
        elif value is not None:
            words += [flag(name), str(value)]
    return words


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of the library and of every command. None leaves a limit to the planner."""

    revision: str | None = None
    adapter: str | os.PathLike[str] | None = None
    hf_overrides: Mapping[str, Any] | None = None
    chat_template: str | os.PathLike[str] | None = None  # a file, or the template itself
    language_model_only: bool = False
    dtype: str = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    kernels: str = "auto"
    load_format: str = "auto"
    tensor_parallel_size: int = 1
    memory: int | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_image_tokens: int | None = None
    max_video_tokens: int | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    limit_mm_per_prompt: Mapping[str, int] | None = None
    max_queued_bytes: int | None = None
    enable_prefix_caching: bool = True
    speculative_config: Mapping[str, Any] | None = None
    async_scheduling: bool = True
    seed: int | None = None  # from which requests that have none take theirs
    jpeg_draft: bool = False
    allowed_media_domains: Sequence[str] = ()
    allowed_local_media_path: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """The settings for a caller's keywords, in which sizes may be text such as "24GiB"."""
        known = [field.name for field in fields(cls)]
        given = _without_vllm_options(given, known)
        unknown = sorted(given.keys() - known)
        if unknown:
            raise SettingsError(f"{unknown[0]} is not a setting. They are: {', '.join(known)}.")
        values = {name: value for name, value in given.items() if value is not None}
        for name in _SIZES:
            if name in values:
                values[name] = parse_bytes(values[name], flag(name))
        if "limit_mm_per_prompt" in values:
            values["limit_mm_per_prompt"] = media_limits(values["limit_mm_per_prompt"])
        for name in TOKEN_COUNTS:
            if isinstance(values.get(name), str) or (name, values.get(name)) == _LONGEST:
                values[name] = parse_count(str(values[name]), name)
        if values.get("load_format") in vllm_options.PLAIN_LOAD_FORMATS:
            values["load_format"] = "auto"
        values["allowed_media_domains"] = split_list(values.get("allowed_media_domains"))
        if values.get("dtype") in _VLLM_DTYPES:
            values["dtype"] = _VLLM_DTYPES[values["dtype"]]
        settings = cls(**values)
        notice_idle_keys(settings.speculative_config or {})
        return settings

    @property
    def speculation(self) -> Speculation | None:
        config = self.speculative_config
        return None if config is None else Speculation.parse(config)

    @property
    def max_parts(self) -> dict[str, int]:
        """The most images, videos or recordings in a prompt, for those that have a limit."""
        limits = self.limit_mm_per_prompt or {}
        return {kind: count for kind, count in limits.items() if count is not None}

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            value = getattr(self, name)
            if value not in allowed:
                raise SettingsError(f"{flag(name)} is one of {', '.join(allowed)}, not {value!r}.")
        if self.quantization not in (None, *QUANTIZATIONS):
            raise SettingsError(
                "--quantization is fp8 or int4, or else names the checkpoint's own format: "
                f"{', '.join(list(QUANTIZATIONS)[2:])}. It cannot be {self.quantization!r:.40}."
            )
        for name in _COUNTS:
            check_number(flag(name), getattr(self, name), 1, error=SettingsError)
        check_number("--max-model-len", self.max_model_len, 2, error=SettingsError)
        check_number("--seed", self.seed, -(2**63), 2**64, error=SettingsError)
        share = self.gpu_memory_utilization
        check_number("--gpu-memory-utilization", share, 0.001, 1, whole=False, error=SettingsError)
        for name in JSON_SETTINGS:
            if not isinstance(getattr(self, name), Mapping | None):
                raise SettingsError(f"{flag(name)} must be a JSON object.")
        folder = self.allowed_local_media_path
        if folder and not Path(folder).expanduser().is_dir():
            raise SettingsError(f"--allowed-local-media-path {folder} is not a folder.")
        if (self.max_num_seqs or 0) > (self.max_num_batched_tokens or math.inf):
            raise SettingsError(
                f"--max-num-seqs {self.max_num_seqs} is above --max-num-batched-tokens "
                f"{self.max_num_batched_tokens}, but every running request needs a token a step."
            )
        speculation = self.speculation
        if speculation and speculation.drafts >= (self.max_num_batched_tokens or math.inf):
            raise SettingsError(
                f"--max-num-batched-tokens {self.max_num_batched_tokens} has no room for a token "
                f"and the {speculation.drafts} drafts of --speculative-config."
            )


def parse_count(text: str, name: str) -> int | None:
    """As in vLLM, 32k is 32,000 and 32K is 32,768. A context of -1 or auto is left unset."""
    if name == _LONGEST[0] and text in ("-1", "auto"):
        return None
    match = re.fullmatch(r"(-?[0-9]{1,12}(?:\.[0-9]+)?)([kKmM]?)", text.strip().replace("_", ""))
    count = Decimal(match[1]) * _MULTIPLES[match[2]] if match else None
    if count is None or count % 1:
        raise SettingsError(f"{flag(name)} is a whole number, like 8192 or 32k, not {text!r:.40}.")
    return int(count)


def _without_vllm_options(given: Mapping[str, Any], own: list[str]) -> dict[str, Any]:
    """Refuses those that would matter, and gives notice of the rest."""
    others = {name.replace("_", "-"): value for name, value in given.items() if name not in own}
    vllms = {name: value for name, value in others.items() if vllm_options.is_known(name)}
    if reasons := vllm_options.refusals(vllms):
        raise SettingsError(vllm_options.refusal_text(reasons))
    vllm_options.give_notice(list(vllms))
    return {name: value for name, value in given.items() if name.replace("_", "-") not in vllms}


def media_limits(given: Any) -> dict[str, int]:
    """Reads vLLM's spellings: `image=10`, `{"image": 10}` or `{"image": {"count": 10}}`."""
    limits = given
    try:
        if isinstance(given, str) and given.lstrip().startswith("{"):
            limits = json.loads(given)
        elif isinstance(given, str):
            pairs = (item.split("=") for item in given.split(","))
            limits = {kind.strip(): int(count) for kind, count in pairs}
    except ValueError:
        limits = None
    if not isinstance(limits, Mapping) or not limits.keys() <= {"image", "video", "audio"}:
        raise SettingsError(
            f'--limit-mm-per-prompt is like image=10 or {{"image": 10}}, not {given!r:.80}.'
        )
    counts: dict[str, Any] = {}
    for kind, limit in limits.items():
        # The sizes that vLLM takes beside a count only shape its trial run, which jaxmm lacks.
        counts[kind] = limit.get("count") if isinstance(limit, Mapping) else limit
        check_number(f"--limit-mm-per-prompt's {kind}", counts[kind], 0, error=SettingsError)
    return counts
