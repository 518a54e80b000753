"""The errors that jaxmm raises on purpose. Each message names the cause."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxmm.reply import Reply


class JaxmmError(Exception):
    """The base of them all."""

    # When `chat` fails on a list: for each conversation, its reply, or None if it had not finished.
    replies: "Sequence[Reply | None]" = ()


class SettingsError(JaxmmError, ValueError):
    """An engine setting is wrong, or needs something that is not installed."""


class ModelError(JaxmmError):
    """A model's files are missing, damaged or of a kind that jaxmm does not run."""


class RequestError(JaxmmError, ValueError):
    """One request is malformed or can never fit. Other requests are unharmed."""


class OverloadedError(JaxmmError):
    """The queue is full. The same request may succeed later."""


class PlanError(JaxmmError):
    """The model does not fit, or XLA's figures cannot be trusted."""


class PoolTooLargeError(PlanError):
    """Memory ran out beside XLA's pool. A new process with these settings or variables may fit."""

    def __init__(self, message: str, settings: dict[str, str], variables: dict[str, str]) -> None:
        super().__init__(message)
        self.settings = settings
        self.variables = variables

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (str(self), self.settings, self.variables)


class KernelError(JaxmmError):
    """A back end that was asked for by name, or a program, does not work on this GPU."""


class DeviceFaultError(KernelError):
    """A kernel has ruined this process's use of the GPU. A new process will do without it."""


class EngineError(JaxmmError):
    """A request that was accepted could not be finished."""


def first_line(error: BaseException) -> str:
    """The first line of another library's error, to give as a cause."""
    return next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)


def as_request_failure(error: BaseException) -> JaxmmError:
    """The error to give a request whose own work raised. A Rust panic is no `Exception`."""
    if isinstance(error, JaxmmError):
        return error
    # Only the kind is logged, since the text may hold what a user sent.
    logging.getLogger("jaxmm").error(f"A request failed with a {type(error).__name__}.")
    failure = EngineError(f"The request failed: {first_line(error):.300}")
    failure.__cause__ = error
    return failure
