"""Tests of the code that runs only with a card, on JAX's real CUDA client and the stand-in."""

import os
import subprocess
import sys

import pytest

from jaxmm.common.units import GIB
from tests.standin import Standin
from tests.standin.build import can_build
from tests.support import ROOT


class Cards(Standin):
    def run(self, *arguments, **variables):
        """Python with these arguments, until it ends."""
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=self.environment() | variables,
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
        done.output = done.stdout + done.stderr
        return done

    def passes(self, script, **variables):
        """Runs a script that makes its own assertions."""
        done = self.run("-c", script, **variables)
        assert done.returncode == 0, done.output[-4000:]
        return done


@pytest.fixture
def cards(tmp_path, tmp_path_factory):
    """Makes stand-in cards. Their cache lasts for one run, as no key covers the stand-in's code."""
    if not can_build() and not os.environ.get("CI"):
        pytest.skip("needs the plan extra and a C compiler")
    cache = tmp_path_factory.getbasetemp() / "standin-cache"

    # XLA's map of a whole card's pool would take 2.4 GiB of the host, and seconds to fill.
    def make(cache=cache, others_bytes=70 * GIB, **settings):
        return Cards(tmp_path, cache, others_bytes=others_bytes, **settings)

    return make
