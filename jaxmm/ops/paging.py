"""How many of the KV pool's pages a request holds, when some layers have a sliding window."""

from bisect import bisect_right
from typing import NamedTuple

from jaxmm.common.units import PAGE, cdiv


class Paging(NamedTuple):
    """One page of the pool holds 64 tokens of all the full layers, or of one band.

    A band is a group of windowed layers that is as large as the full layers are together.
    """

    has_full_layers: bool = True
    window: int = 0  # tokens, including the query's own
    bands: int = 0

    def first_in_window(self, page: int) -> int:
        """The first page that a query in this one may see."""
        return max(0, page - cdiv(self.window - 1, PAGE))

    def window_pages(self, chunk: int) -> int:
        """The most that a band holds while a chunk of so many tokens is computed."""
        return cdiv(self.window - 1, PAGE) + cdiv(PAGE - 1 + chunk, PAGE)

    def pages_for(self, tokens: int, chunk: int = 1) -> int:
        """The most that a request of this length holds, if it goes on in such chunks."""
        pages = cdiv(tokens, PAGE)
        return pages * self.has_full_layers + self.bands * min(pages, self.window_pages(chunk))

    def longest(self, pages: int, chunk: int, most: int) -> int:
        """The longest request, of up to `most` tokens, that so many pages hold."""
        lengths = range(1, most + 1)
        return bisect_right(lengths, pages, key=lambda tokens: self.pages_for(tokens, chunk))
