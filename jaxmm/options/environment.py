"""Reads the environment variables that tune jaxmm."""

import os

from jaxmm.errors import SettingsError


def seconds_from(variable: str, default: float) -> float:
    """The seconds that an environment variable gives."""
    try:
        return float(os.environ.get(variable, default))
    except ValueError:
        raise SettingsError(f"{variable} must be a number of seconds.") from None


def is_switched_on(variable: str) -> bool:
    """An environment variable that is on unless it says off."""
    value = os.environ.get(variable) or "on"
    if value not in ("on", "off"):
        raise SettingsError(f"{variable} is on or off, not {value!r:.40}.")
    return value == "on"
