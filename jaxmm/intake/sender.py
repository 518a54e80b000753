"""Whom a prompt is from, and on what terms it runs."""

from typing import NamedTuple

from jaxmm.scheduler.request import Adapter


class Sender(NamedTuple):
    call: object = None  # by this, memory is counted and turns are taken
    priority: int = 0
    adapter: Adapter | None = None


ANYONE = Sender()
