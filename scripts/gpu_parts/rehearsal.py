"""Lets trials run to their end on the stand-in, so that a rehearsal does all of their work."""

import contextlib
from functools import partial
from unittest.mock import patch

from jaxmm.tuning.child import TrialProcess
from jaxmm.tuning.reference import Reference


@contextlib.contextmanager
def trials_accept_zeros():
    """A trial stops at the stand-in's zeros, before it launches a kernel. Here it goes on.

    The error that it then returns means nothing, and must not be reported.
    """
    with (
        patch.object(TrialProcess, "call", _wrapping_its_function(TrialProcess.call)),
        patch.object(TrialProcess, "set_up", _wrapping_its_function(TrialProcess.set_up)),
    ):
        yield


def _wrapping_its_function(method):
    return lambda child, function: method(child, partial(_accepting_zeros, function))


def _accepting_zeros(function):
    """This runs in the child."""
    with patch.object(Reference, "_require_all"):
        return function()
