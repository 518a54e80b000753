"""What the cache manager asks of each kind of layer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from jaxmm.scheduler.cache.hashes import PageHashes
from jaxmm.scheduler.request import Request


class Hit(NamedTuple):
    """A cached prefix of a request, in pages."""

    hashes: PageHashes
    usable: int  # by every group
    found: int  # by the first


class Need(NamedTuple):
    """What a request must have to be admitted: KV pages, and anything else of a group's own."""

    fresh: int = 0
    cached: Sequence[int] = ()
    must_wait: bool = False


class CacheGroup(ABC):
    """The layers that cache alike. A group owns what each request holds of their pool."""

    @abstractmethod
    def longest_hit(self, hashes: PageHashes, most: int) -> int:
        """The most pages, up to `most`, after which these layers could go on from the cache."""

    def need(self, request: Request, hit: Hit) -> Need:
        return Need()

    @abstractmethod
    def admit(self, request: Request, hit: Hit, next_in_line: Request | None) -> None:
        """The request has its slot, and has computed the hit's tokens."""

    def next_stop(self, request: Request) -> int:
        """The length beyond which a request's next chunk may not go."""
        return request.known

    @abstractmethod
    def turn_page(self, request: Request) -> bool:
        """For a request whose computed tokens end with a page. False if it has no room to go on."""

    def advance(self, request: Request) -> None:  # noqa: B027
        """A chunk of the request has been scheduled."""

    @abstractmethod
    def release(self, request: Request, *, may_hold_nan: bool) -> None:
        """Takes back all that it holds. If that `may_hold_nan`, only what is proven stays."""
