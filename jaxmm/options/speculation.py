"""The value of --speculative-config, in vLLM's spelling."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from jaxmm.errors import SettingsError
from jaxmm.options import vllm_options
from jaxmm.options.parsers import check_number

MOST_DRAFTS = 7  # with the token before them, they share a tile of the decode kernel
_METHODS = {
    "ngram": "ngram",
    "ngram_gpu": "ngram",
    "[ngram]": "ngram",
    "mtp": "mtp",
    "qwen3_5_mtp": "mtp",
    "qwen3_next_mtp": "mtp",
}
_USUAL_DRAFTS = {"ngram": 5, "mtp": 2}
_USUAL_MATCHES = (3, 6)
_LONGEST_MATCH = 64
_KEYS = ("method", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
_NO_EFFECT = ("attention_backend", "enforce_eager", "moe_backend")  # they choose vLLM's kernels


class Speculation(NamedTuple):
    method: str  # ngram or mtp
    drafts: int  # the most for one request in one step
    # For ngram: how many of a request's last tokens must have come before, and the most compared.
    shortest_match: int = _USUAL_MATCHES[0]
    longest_match: int = _USUAL_MATCHES[1]

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Self:
        given = {key: value for key, value in config.items() if value is not None}
        if str(given.get("model")) in _METHODS:  # where older versions of vLLM had the method
            given.setdefault("method", given.pop("model"))
        method = _METHODS.get(str(given.get("method")))
        if method is None:
            raise SettingsError(
                f"--speculative-config's method is ngram or mtp, not {given.get('method')!r:.40}. "
                "jaxmm runs no separate draft model."
            )
        if "model" in given:
            raise SettingsError(
                f"--speculative-config names the model {given['model']!r:.80}, but jaxmm runs no "
                "separate draft model, such as Gemma 4's assistant. The method ngram needs none."
            )
        known = _KEYS if method == "ngram" else _KEYS[:2]
        if unknown := [key for key in given if key not in known + _NO_EFFECT]:
            raise SettingsError(
                f"--speculative-config with {method} takes {', '.join(known)}, and not "
                f"{', '.join(map(str, unknown)):.200}."
            )
        drafts = _count(given, "num_speculative_tokens", 1, MOST_DRAFTS) or _USUAL_DRAFTS[method]
        shortest = _count(given, "prompt_lookup_min", 1, _LONGEST_MATCH)
        longest = _count(given, "prompt_lookup_max", shortest or 1, _LONGEST_MATCH)
        longest = longest or max(shortest, _USUAL_MATCHES[1])
        return cls(method, drafts, shortest or min(longest, _USUAL_MATCHES[0]), longest)


def notice_idle_keys(config: Mapping[str, Any]) -> None:
    vllm_options.give_notice([f"speculative-config.{key}" for key in _NO_EFFECT if key in config])


def _count(given: Mapping[str, Any], key: str, low: int, high: int) -> int:
    """The key's value, or 0 if it is left out."""
    return check_number(f"--speculative-config's {key}", given.get(key), low, high) or 0
