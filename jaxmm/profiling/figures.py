"""How the report writes its numbers."""

import math


def money(value: float | None) -> str:
    """With two decimals, or more if its first three digits need them."""
    if value is None:
        return "-"
    return f"{value:,.2f}" if value >= 1 or value == round(value, 2) else figure(value)


def figure(value: float | None) -> str:
    """To three digits, with no exponent."""
    if value is None:
        return "-"
    decimals = max(0, 2 - math.floor(math.log10(value))) if value else 0
    return f"{value:,.{decimals}f}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{figure(seconds)} s" if seconds >= 1 else f"{figure(1000 * seconds)} ms"


def whole(count: int | None) -> str:
    return f"{count:,}" if count else "-"


def long_duration(hours: float) -> str:
    return f"{figure(hours)} hours" if hours >= 0.1 else duration(3600 * hours)
