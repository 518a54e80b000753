"""What a request gets for the options that it leaves out, and the cap on its output."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxmm.errors import ModelError, RequestError, SettingsError
from jaxmm.options.parsers import check_number
from jaxmm.params import SamplingParams

# The options that a model's generation config may set, beside max_new_tokens.
SAMPLER_NUMBERS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
# As in vLLM, a model's own file does not set these. The engine's overrides may.
_ONLY_OVERRIDDEN = (
    "no_repeat_ngram_size",
    "repetition_detection",
    "skip_special_tokens",
    "vllm_xargs",
)
_OVERRIDES = ("max_new_tokens", "do_sample", *SAMPLER_NUMBERS, *_ONLY_OVERRIDDEN)
_FLAG = "--override-generation-config"


class Defaults:
    def __init__(
        self, generation_config: Mapping[str, Any], overrides: Mapping[str, Any] | None = None
    ) -> None:
        overrides = overrides or {}
        self.generation_config = {**generation_config, **overrides}
        self.cap: int | None = overrides.get("max_new_tokens")  # on every request's output
        overridden = _checked_overrides(overrides)
        from_model: dict[str, Any] = {name: generation_config.get(name) for name in SAMPLER_NUMBERS}
        from_model["max_tokens"] = generation_config.get("max_new_tokens")
        try:
            self.params = SamplingParams(**from_model | overridden)
        except RequestError as error:
            raise ModelError(f"generation_config.json is not valid: {error}") from None

    def fill(self, params: SamplingParams) -> SamplingParams:
        """It lowers `max_tokens` to the cap, but leaves None, which asks for no room."""
        changes = {}
        for name in (*SAMPLER_NUMBERS, *_ONLY_OVERRIDDEN):
            default = getattr(self.params, name)
            if getattr(params, name) is None and default is not None:
                changes[name] = default
        if self.cap and (params.min_tokens or 0) > self.cap:
            raise RequestError(
                f"min_tokens is above {self.cap}, the max_new_tokens of the engine's {_FLAG}."
            )
        if self.cap and (params.max_tokens or 0) > self.cap:
            changes["max_tokens"] = self.cap
        return replace(params, **changes) if changes else params


def _checked_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Under the names of `SamplingParams`."""
    for name in overrides:
        if name not in _OVERRIDES:
            raise SettingsError(f"{_FLAG} takes {', '.join(_OVERRIDES)}, not {name!r:.40}.")
    for name in ("do_sample", "skip_special_tokens"):
        if not isinstance(overrides.get(name), bool | None):
            raise SettingsError(f"In {_FLAG}, {name} must be true or false.")
    options = dict(overrides)
    if options.pop("do_sample", None) is False:
        options["temperature"] = 0
    try:
        if "max_new_tokens" in options:
            options["max_tokens"] = check_number("max_new_tokens", options.pop("max_new_tokens"), 1)
        SamplingParams(**options)
    except RequestError as error:
        raise SettingsError(f"{_FLAG} is not valid: {error}") from None
    return options
