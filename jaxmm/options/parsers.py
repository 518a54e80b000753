"""The parsers of options. Each refuses a wrong value with a `ValueError` that names it."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import partial
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

from jaxmm.common.units import parse_bytes
from jaxmm.errors import RequestError, SettingsError

_MULTIPLES = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}


class Parser(NamedTuple):
    written_as: Any  # the value's type on a command line, or in a JSON body
    # Takes the option's name and a value that is not None. It must accept what it returns.
    read: Callable[[str, Any], Any] = lambda name, value: value
    metavar: str | None = None  # what stands for the value in --help


def check_number(
    name: str,
    value: Any,
    low: float,
    high: float = math.inf,
    *,
    whole: bool = True,
    required: bool = False,
) -> Any:
    """Returns a finite number from `low` to `high`, or None unless it is required."""
    if value is None and not required:
        return None
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if is_number and low <= value <= high and value != math.inf:
        return value
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    kind = "a whole number" if whole else "a number"
    raise RequestError(f"{name} must be {kind} {bounds}, not {value!r:.40}.")


def integer(low: int, high: float = math.inf) -> Parser:
    return Parser(int, partial(check_number, low=low, high=high))


def real(low: float, high: float) -> Parser:
    return Parser(float, partial(check_number, low=low, high=high, whole=False))


def one_of(*allowed: str, aliases: Mapping[str, str] = {}) -> Parser:
    def read(name: str, value: Any) -> str:
        if value not in (*allowed, *aliases):
            raise SettingsError(f"{name} is one of {', '.join(allowed)}, not {value!r:.40}.")
        return aliases.get(value, value)

    return Parser(str, read)


def _read_count(name: str, value: Any, least: int = 1) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if not isinstance(value, str):
        return check_number(name, value, least)
    match = re.fullmatch(r"(-?[0-9]{1,12}(?:\.[0-9]+)?)([kKmM]?)", value.strip().replace("_", ""))
    count = Decimal(match[1]) * _MULTIPLES[match[2]] if match else None
    if count is None or count % 1:
        raise SettingsError(f"{name} is a whole number, like 8192 or 32k, not {value!r:.40}.")
    return check_number(name, int(count), least)


def _read_object(name: str, value: Any) -> Mapping[str, Any] | None:
    """A mapping, or the JSON for one."""
    try:
        found = json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise SettingsError(f"{name} must be a JSON object, but is not JSON: {error}") from None
    if not isinstance(found, Mapping | None):
        raise SettingsError(f"{name} must be a JSON object.")
    return found


def read_media_limits(name: str, given: Any) -> dict[str, int]:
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
        raise SettingsError(f'{name} is like image=10 or {{"image": 10}}, not {given!r:.80}.')
    counts = {}
    for kind, limit in limits.items():
        # The sizes that vLLM takes beside a count only shape its trial run, which jaxmm lacks.
        count = limit.get("count") if isinstance(limit, Mapping) else limit
        if count is not None:
            counts[kind] = check_number(f"{name}'s {kind}", count, 0)
    return counts


def _read_context(name: str, value: Any) -> int | None:
    asks_for_the_longest = value in (-1, "-1", "auto")  # as in vLLM
    return None if asks_for_the_longest else _read_count(name, value, least=2)


def _read_folder(name: str, value: str) -> str:
    if value and not Path(value).expanduser().is_dir():
        raise SettingsError(f"{name} {value} is not a folder.")
    return value


def merged(old: Any, new: Any) -> Any:
    """Two JSON values as one. Objects are joined at every depth, and otherwise `new` wins."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    return {**old, **{key: merged(old.get(key), value) for key, value in new.items()}}


def split_list(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """The items of a repeated flag, each of which may hold several, with commas or as JSON."""
    texts = [given] if isinstance(given, str) else given or ()
    items = []
    for text in texts:
        items += re.findall(r"[^\s,\"']+", text.strip("[]"))
    return tuple(items)


SWITCH = Parser(bool)
TEXT = Parser(str)
COUNT = Parser(str, _read_count, "COUNT")
CONTEXT = Parser(str, _read_context, "COUNT")
SIZE = Parser(str, parse_bytes, "SIZE")
JSON = Parser(str, _read_object, "JSON")
MEDIA_LIMITS = Parser(str, read_media_limits)
FOLDER = Parser(str, _read_folder)
LIST = Parser(list[str], lambda name, value: split_list(value))
