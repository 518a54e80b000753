"""Checks and reads the values of options."""

import math
import re
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from jaxmm.errors import JaxmmError, RequestError


def split_list(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """The items of a repeated flag, each of which may hold several, with commas or as JSON."""
    texts = [given] if isinstance(given, str) else given or ()
    items = []
    for text in texts:
        items += re.findall(r"[^\s,\"']+", text.strip("[]"))
    return tuple(items)


def check_number(
    name: str,
    value: Any,
    low: float,
    high: float = math.inf,
    *,
    whole: bool = True,
    required: bool = False,
    error: type[JaxmmError] = RequestError,
) -> None:
    """Refuse anything but a finite number from `low` to `high`, or None unless it is required."""
    if value is None and not required:
        return
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if is_number and low <= value <= high and value != math.inf:
        return
    bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
    kind = "a whole number" if whole else "a number"
    raise error(f"{name} must be {kind} {bounds}, not {value!r:.40}.")
