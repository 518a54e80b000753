"""The options against loops that are JSON objects: `repetition_detection` and `vllm_xargs`."""

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from jaxmm.errors import RequestError
from jaxmm.options.parsers import Parser, check_number

# These bound the work on the thread that all requests share.
MAX_NGRAM_SIZE = 256
_MAX_PATTERN_SIZE = 4096
_MAX_WHITELIST = 1024
_MAX_INT32 = 2**31 - 1
_USUAL_WINDOW = 100  # as in vLLM
_XARGS = ("no_repeat_ngram_size", "ngram_size", "window_size", "whitelist_token_ids")


class Detection(NamedTuple):
    """A loop is a pattern of tokens that has come `min_count` times in a row."""

    min_pattern_size: int
    max_pattern_size: int
    min_count: int


class NgramRule(NamedTuple):
    """No run of `size` tokens may come twice."""

    size: int
    in_prompt: bool = False  # whether the prompt's n-grams count, beside the output's
    window: int | None = None  # only the n-grams within so many last tokens count
    whitelist: frozenset[int] = frozenset()  # tokens that it never bans


def detection_of(given: Mapping[str, Any]) -> Detection | None:
    """None if `repetition_detection` is off."""
    name = "repetition_detection"
    _check_keys(name, given, Detection._fields)
    least = _whole(name, given, "min_pattern_size", 0, _MAX_PATTERN_SIZE)
    most = _whole(name, given, "max_pattern_size", 0, _MAX_PATTERN_SIZE)
    count = _whole(name, given, "min_count", 0, _MAX_INT32)
    if least > most:
        raise RequestError(f"{name}.min_pattern_size is above max_pattern_size ({most}).")
    if most and count < 2:
        raise RequestError(f"{name} needs a min_count of at least 2.")
    return Detection(max(least, 1), most, count) if most else None


def ngram_rules_of(xargs: Mapping[str, Any]) -> list[NgramRule]:
    """Those that `vllm_xargs` asks for, as MinerU's and DeepSeek-OCR's plug-ins read it."""
    name = "vllm_xargs"
    # MinerU always sends `debug`, which only makes its plug-in print.
    _check_keys(name, xargs, _XARGS, harmless=("debug",))
    rules = []
    if size := _whole(name, xargs, "no_repeat_ngram_size", 0, MAX_NGRAM_SIZE):
        rules.append(NgramRule(size))
    if size := _whole(name, xargs, "ngram_size", 1, MAX_NGRAM_SIZE):
        window = _whole(name, xargs, "window_size", 1, _MAX_INT32) or _USUAL_WINDOW
        if window < size:
            raise RequestError(
                f"{name}.window_size ({window}) is below ngram_size, so it would ban nothing."
            )
        rules.append(NgramRule(size, window=window, whitelist=_whitelist(xargs)))
    elif xargs.get("window_size") is not None or xargs.get("whitelist_token_ids") is not None:
        raise RequestError(f"In {name}, window_size and whitelist_token_ids need ngram_size.")
    return rules


def _check_keys(name: str, given: Any, keys: Sequence[str], harmless: Sequence[str] = ()) -> None:
    if not isinstance(given, Mapping):
        raise RequestError(f"{name} must be an object, with any of: {', '.join(keys)}.")
    for key in given:
        if key not in keys and key not in harmless:
            raise RequestError(
                f"jaxmm does not support {key!r:.80} in {name}, which takes: {', '.join(keys)}."
            )


def _whole(name: str, given: Mapping[str, Any], key: str, low: int, high: int) -> int:
    """0 if it is left out."""
    return int(check_number(f"{name}.{key}", given.get(key), low, high) or 0)


def _whitelist(xargs: Mapping[str, Any]) -> frozenset[int]:
    name = "vllm_xargs.whitelist_token_ids"
    ids = xargs.get("whitelist_token_ids")
    if ids is None:
        return frozenset()
    if not isinstance(ids, list | tuple | Set) or len(ids) > _MAX_WHITELIST:
        raise RequestError(f"{name} must be a list of up to {_MAX_WHITELIST} ids.")
    return frozenset(check_number(f"Each of {name}", token, 0, required=True) for token in ids)


def _read_detection(name: str, given: Any) -> Any:
    detection_of(given)
    return dict(given)


def _read_xargs(name: str, given: Any) -> Any:
    ngram_rules_of(given)
    return dict(given)


DETECTION = Parser(dict[str, Any], _read_detection)
XARGS = Parser(dict[str, Any], _read_xargs)
