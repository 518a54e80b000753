"""Errors name settings as flags. This respells them for a caller of the library, as keywords."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from jaxmm.errors import JaxmmError
from jaxmm.options.declaration import declared
from jaxmm.options.settings import Settings

_WORDS = "auto|dummy|fp8|int4|bfloat16|float16|float32|pallas|triton|xla|priority"
_FLAG = re.compile(rf"--(no-)?([a-z]+(?:-[a-z]+)*)(?: (\d+(?:\.\d+)?\w*|(?:{_WORDS})\b))?")
_commands_running = 0


@contextmanager
def keeping_flags() -> Iterator[None]:
    """For a command, which uses the library for someone who typed flags."""
    global _commands_running
    _commands_running += 1
    try:
        yield
    finally:
        _commands_running -= 1


@contextmanager
def naming_keywords() -> Iterator[None]:
    try:
        yield
    except JaxmmError as error:
        name_keywords(error)
        raise


def name_keywords(error: JaxmmError) -> None:
    if not _commands_running:
        error.args = (_FLAG.sub(_as_keyword, str(error)),)


def _as_keyword(flag: re.Match[str]) -> str:
    is_off, name, value = flag.groups()
    name = name.replace("-", "_")
    if name not in declared(Settings):
        return flag[0]
    if is_off:
        return f"{name}=False"
    if value is None:
        return name
    return f"{name}={value}" if value.replace(".", "").isdecimal() else f"{name}={value!r}"
