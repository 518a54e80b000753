"""The attached-GPU path, over a stand-in for the driver and for JAX's device."""

import os
from types import SimpleNamespace

import pytest

from jaxmm import SettingsError
from jaxmm.config import Settings
from jaxmm.memory import target
from jaxmm.memory.cards import CARDS
from jaxmm.units import GIB, MIB


class Card:
    """80 GiB, of which others use 20.1. JAX takes its pool when first asked for devices."""

    platform, total, others, pool, in_use = "gpu", 80 * GIB, 20 * GIB + 100 * MIB, 0, 0

    def devices(self):
        assert self.pool or os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "true"
        self.pool = self.pool or int(float(os.environ["XLA_CLIENT_MEM_FRACTION"]) * self.total)
        return [self]

    def memory(self):
        return self.total - self.others - self.pool, self.total

    def memory_stats(self):
        return {"bytes_limit": self.pool, "pool_bytes": self.pool, "bytes_in_use": self.in_use}

    def count(self):
        return 1

    def name(self):
        return "card"

    def chip(self):
        return CARDS["h100"].chip


@pytest.fixture
def card(monkeypatch):
    card = Card()
    config = SimpleNamespace(jax_platforms=None)
    monkeypatch.setattr(target, "jax", SimpleNamespace(devices=card.devices, config=config))
    monkeypatch.setattr(target, "Driver", lambda index=0: card)
    monkeypatch.setattr(target, "Mesh", lambda *_: None)
    monkeypatch.setattr(target, "has_cuda_plugin", lambda: True)
    monkeypatch.setattr(target.compat, "has_nvidia_driver", lambda: True)
    monkeypatch.setattr(target.compat, "jax_has_started", lambda: card.pool > 0)
    return card


@pytest.mark.parametrize(
    ("given", "budget_gib"),
    [({}, 59.75), ({"memory": "24GiB"}, 24), ({"gpu_memory_utilization": 0.5}, 40)],
)
def test_the_pool_holds_the_plan_and_leaves_the_reserve_outside(
    card, monkeypatch, given, budget_gib
):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    found = target.find_target(Settings.parse(given))
    assert found.budget_bytes == budget_gib * GIB
    assert found.budget_bytes - found.reserve_bytes < card.pool < found.budget_bytes - 512 * MIB
    assert "XLA_CLIENT_MEM_FRACTION" not in os.environ
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    card.others += 300 * MIB
    assert found.used_outside_pool() == 300 * MIB


def test_a_pool_that_the_host_program_made_bounds_the_plan(card):
    card.pool, card.in_use = 30 * GIB, 10 * GIB
    found = target.find_target(Settings())
    assert 19.5 * GIB < found.budget_bytes - found.reserve_bytes < 20 * GIB


def test_more_than_is_free_is_refused(card):
    with pytest.raises(SettingsError, match=r"70\.00 GiB is more than the 59\.90 GiB"):
        target.find_target(Settings.parse({"memory": "70GiB"}))
