"""Frozen settings for the engine and for one request, each checked once as it is made."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Self

from jaxmm.errors import JaxmmError, RequestError, SettingsError
from jaxmm.units import parse_bytes

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
MAX_TOP_LOGPROBS = 20
_MAX_STOPS, _MAX_STOP_LENGTH = 64, 256  # they are matched on the thread that all requests share

_CHOICES = {
    "dtype": ("auto", "bfloat16", "float16", "float32"),
    "kernels": ("auto", "pallas", "triton", "xla"),
    "load_format": ("auto", "safetensors", "dummy"),
}
_VLLM_DTYPES = {"half": "float16", "float": "float32"}


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def check_number(
    name: str,
    value: Any,
    low: float,
    high: float = math.inf,
    *,
    whole: bool = True,
    error: type[JaxmmError] = RequestError,
) -> None:
    """Refuse anything but None or a finite number from `low` to `high`."""
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if value is not None and not (is_number and low <= value <= high and value != math.inf):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        kind = "a whole number" if whole else "a number"
        raise error(f"{name} must be {kind} {bounds}, not {value!r:.40}.")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """One set for the library and every command. None leaves a limit to the planner."""

    dtype: str = "auto"
    kernels: str = "auto"
    load_format: str = "auto"
    memory: int | None = None
    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_image_tokens: int | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    limit_mm_per_prompt: Mapping[str, int] | None = None  # an admission rule; it reserves nothing
    enable_prefix_caching: bool = True

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """From a caller's keywords, in which sizes may be text such as "24GiB"."""
        known = [field.name for field in fields(cls)]
        if unknown := sorted(given.keys() - known):
            raise SettingsError(f"{unknown[0]} is not a setting. They are: {', '.join(known)}.")
        values = {name: value for name, value in given.items() if value is not None}
        for name in values.keys() & {"memory", "kv_cache_memory_bytes"}:
            values[name] = parse_bytes(values[name], flag(name))
        if "limit_mm_per_prompt" in values:
            values["limit_mm_per_prompt"] = _media_limits(values["limit_mm_per_prompt"])
        if values.get("dtype") in _VLLM_DTYPES:
            values["dtype"] = _VLLM_DTYPES[values["dtype"]]
        return cls(**values)

    @property
    def max_images(self) -> int | None:
        return (self.limit_mm_per_prompt or {}).get("image")

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            if (value := getattr(self, name)) not in allowed:
                raise SettingsError(f"{flag(name)} is one of {', '.join(allowed)}, not {value!r}.")
        for name in ("max_num_seqs", "max_num_batched_tokens", "max_image_tokens"):
            check_number(flag(name), getattr(self, name), 1, error=SettingsError)
        check_number("--max-model-len", self.max_model_len, 2, error=SettingsError)
        share = self.gpu_memory_utilization
        check_number("--gpu-memory-utilization", share, 0.001, 1, whole=False, error=SettingsError)
        if not isinstance(self.mm_processor_kwargs, Mapping | None):
            raise SettingsError("--mm-processor-kwargs must be a JSON object.")
        if (self.max_num_seqs or 0) > (self.max_num_batched_tokens or math.inf):
            raise SettingsError(
                f"--max-num-seqs {self.max_num_seqs} is above --max-num-batched-tokens "
                f"{self.max_num_batched_tokens}, but every running request needs a token a step."
            )


def _media_limits(given: Any) -> dict[str, int]:
    """From any of vLLM's spellings: `image=10`, `{"image": 10}` or `{"image": {"count": 10}}`."""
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


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. Temperature, top_p and top_k default to the model's generation config."""

    max_tokens: int | None = None  # None: up to the context limit
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None
    top_k: int | None = None  # 0 or -1 keeps every token
    seed: int | None = None
    logprobs: int | None = None  # report each token's, with this many alternatives
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        check_number("max_tokens", self.max_tokens, 1)
        check_number("temperature", self.temperature, 0, 1000, whole=False)
        check_number("top_p", self.top_p, 0, 1, whole=False)
        check_number("top_k", self.top_k, -1, 2**31 - 1)
        check_number("seed", self.seed, -(2**63), 2**64 - 1)
        check_number("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS)
        if not isinstance(self.stop, Sequence | None) or not all(
            isinstance(text, str) and text for text in self.stop_strings
        ):
            raise RequestError("stop must be a string or a list of strings, none of them empty.")
        stops = self.stop_strings
        if len(stops) > _MAX_STOPS or any(len(text) > _MAX_STOP_LENGTH for text in stops):
            raise RequestError(
                f"stop takes up to {_MAX_STOPS} strings of up to {_MAX_STOP_LENGTH} characters."
            )

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
