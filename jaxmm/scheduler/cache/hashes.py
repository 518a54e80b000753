"""The names under which a request's pages are cached."""

import hashlib
from array import array

from jaxmm.common.units import PAGE
from jaxmm.scheduler.request import Request


class PageHashes:
    """Each names a full page's content: its tokens, its images and all that came before."""

    def __init__(self, request: Request, *, long_context: bool = False) -> None:
        self._request = request
        self._root = hashlib.sha256(bytes([long_context]) + request.salt).digest()
        self._known: list[bytes] = []

    def __getitem__(self, index: int) -> bytes:
        prompt = self._request.prompt
        while len(self._known) <= index:
            start = len(self._known) * PAGE
            digest = hashlib.sha256(self._known[-1] if self._known else self._root)
            digest.update(array("i", self._request.token_ids[start : start + PAGE]))
            for image in prompt.images_in(start, start + PAGE):
                # The same frame at another time has other keys.
                digest.update(image.digest + prompt.positions[:, image.start].tobytes())
            self._known.append(digest.digest())
        return self._known[index]


def full_pages(request: Request) -> int:
    """How many of its pages are computed, and hold only tokens that the host has."""
    return min(request.computed, len(request.token_ids)) // PAGE
