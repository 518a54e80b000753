"""Sizes that every layer agrees on, and counts as people write them."""

import re

from jaxmm.errors import SettingsError

PAGE = 64  # tokens in a KV page
MIB = 1 << 20
GIB = 1 << 30

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def cdiv(count: int, size: int) -> int:
    """Division that rounds up."""
    return -(-count // size)


def parse_bytes(flag: str, value: int | str) -> int:
    """Read `24GiB` (binary), `24GB` (decimal) or a plain count."""
    match = _SIZE.fullmatch(str(value).strip())
    if not match or not float(match[1]):
        raise SettingsError(f"{flag} must be a size such as 24GiB or 500MB, not {value!r}.")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    base = 1024 if binary else 1000
    return int(float(number) * base**power)


def format_count(count: int, noun: str) -> str:
    """Like "1 request" or "4,096 requests"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_bytes(count: int) -> str:
    if count >= GIB:
        return f"{count / GIB:.2f} GiB"
    if count >= MIB:
        return f"{count / MIB:.1f} MiB"
    return f"{count / 1024:.1f} KiB"
