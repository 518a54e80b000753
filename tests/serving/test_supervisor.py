"""A replica whose process cannot be made. test_replicas.py has those that run."""

import errno
import subprocess
from unittest.mock import Mock

import pytest

from jaxmm.errors import EngineError
from jaxmm_serving.replicas import supervisor
from jaxmm_serving.replicas.adapter_log import AdapterLog
from jaxmm_serving.replicas.supervisor import Replica, ReplicaCommand, failure, running, watch


@pytest.fixture
def popen(monkeypatch):
    failing = Mock(side_effect=OSError(errno.ENOMEM, "Cannot allocate memory"))
    monkeypatch.setattr(subprocess, "Popen", failing)
    return failing


@pytest.mark.parametrize(("retry_seconds", "attempts"), [(10**6, 1), (0, 3)])
def test_the_front_outlives_it_and_tries_again_after_a_wait(
    popen, monkeypatch, tmp_path, retry_seconds, attempts
):
    monkeypatch.setattr(supervisor, "_RETRY_SECONDS", retry_seconds)
    lost, other = (
        Replica(number, tmp_path / "socket", ReplicaCommand([], {}), AdapterLog())
        for number in range(2)
    )
    for _ in range(3):
        watch([lost])
    assert popen.call_count == attempts
    assert failure([lost]) and not failure([lost, other])


def test_at_the_first_start_it_ends_the_command(popen):
    with (
        pytest.raises(EngineError, match="Replica 0 did not start"),
        running([ReplicaCommand([], {})]),
    ):
        pass
