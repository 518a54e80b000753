"""The processes that decode the files of one engine, or of one batch."""

from collections.abc import Callable
from typing import Any

from jaxmm.isolation.children import ForkServer
from jaxmm.isolation.pool import ChildPool

KILLED = "decoder was killed"
_DECODER_BYTES = 8 * 2**30  # of address space


class Decoders:
    """Each starts with the first file that needs it. They end when closed or collected."""

    def __init__(self) -> None:
        self._pools: dict[Callable[[], Any], ChildPool] = {}
        self._is_closed = False

    def pool(self, set_up: Callable[[], Any]) -> ChildPool:
        """The processes that have run this function, which imports a decoder's libraries."""
        pool = self._pools.setdefault(set_up, ChildPool(ForkServer(set_up, _DECODER_BYTES)))
        if self._is_closed:
            pool.close()
        return pool

    def close(self) -> None:
        self._is_closed = True
        for pool in list(self._pools.values()):
            pool.close()
