"""Finds loops in a request's output, and bans the tokens that would repeat an n-gram.

Both read only the request's tokens on the host, so neither a preemption nor a wrong draft can
disturb them. They make their arrays on first use, so a request that waits holds none.
"""

from functools import cached_property

import numpy as np

from jaxmm.options.loop_control import Detection, NgramRule
from jaxmm.options.speculation import MOST_DRAFTS
from jaxmm.outputs.token_rules import token_bits
from jaxmm.scheduler.request import Request


class _Echoes:
    """For each distance, how many of a request's last tokens equal those that far before them.

    In `a b c a b`, that is 2 at a distance of 3, and 0 at the others. A new token costs three
    passes over the distances.
    """

    def __init__(self, request: Request, *, first: int, distances: int, counted_from: int) -> None:
        """It compares the tokens from `counted_from` on with the earlier ones from `first` on."""
        self._token_ids = request.token_ids
        self._read = counted_from
        # It fills from its end, so that the tokens lie in the order of their distances.
        self._buffer = np.empty(request.max_length - first, np.int32)
        self._newest = len(self._buffer) - (counted_from - first)
        self._buffer[self._newest :] = request.token_ids[first:counted_from][::-1]
        self._lengths = np.zeros(distances, np.int32)

    @property
    def earlier_tokens(self) -> np.ndarray:
        """The token at each distance before the next one to be read."""
        return self._buffer[self._newest : self._newest + len(self._lengths)]

    def lengths(self) -> np.ndarray:
        """From a distance of 1, with the request's new tokens read. It is as long as the above."""
        for token in self._token_ids[self._read :]:
            earlier = self.earlier_tokens
            lengths = self._lengths[: len(earlier)]
            lengths += 1
            lengths *= earlier == token
            self._newest -= 1
            self._buffer[self._newest] = token
        self._read = len(self._token_ids)
        return self._lengths[: len(self._buffer) - self._newest]


class LoopDetector:
    def __init__(self, request: Request, detection: Detection, min_tokens: int) -> None:
        self._request = request
        self._detection = detection
        shortest_loop = detection.min_pattern_size * detection.min_count
        self._least_length = request.prompt_length + max(min_tokens, shortest_loop)

    def sees_loop(self) -> bool:
        """Whether the output ends with one. It must be asked after each token."""
        lengths = self._echoes.lengths()
        if len(self._request.token_ids) < self._least_length:
            return False
        return bool((lengths >= self._loop_lengths[: len(lengths)]).any())

    @cached_property
    def _echoes(self) -> _Echoes:
        first = self._request.prompt_length
        distances = self._detection.max_pattern_size
        return _Echoes(self._request, first=first, distances=distances, counted_from=first)

    @cached_property
    def _loop_lengths(self) -> np.ndarray:
        """For each size of pattern, the echo that makes a loop: all of its copies but the first."""
        least, most, count = self._detection
        sizes = np.arange(1, most + 1)
        never = self._request.max_length
        return np.where(sizes < least, never, sizes * (count - 1)).clip(max=never).astype(np.int32)


class NgramBan:
    """Once the last `size - 1` tokens echo earlier ones, it bans the token that followed those.

    Until an echo is nearly that long, the request keeps its drafts and its steps overlap.
    """

    def __init__(self, request: Request, rule: NgramRule) -> None:
        self._request = request
        self._rule = rule
        self._longest_echo = 0
        self._measured_at = -1  # the request's length

    @property
    def is_near(self) -> bool:
        """Whether the tokens in flight and another step's drafts could lead to a ban."""
        return self._may_ban_after(self._unread + MOST_DRAFTS)

    @property
    def is_due(self) -> bool:
        """Whether the last token of the step now being launched could have a ban."""
        return self._may_ban_after(self._unread - 1)

    def bans(self, vocab: int) -> np.ndarray | None:
        """For the step now being launched. If it `is_due`, all earlier tokens must be read."""
        if not self._may_ban_after(0):
            return None
        is_whole = self._echoes.lengths() >= self._rule.size - 1
        followers = self._echoes.earlier_tokens[is_whole]
        followers = followers[followers < vocab]  # a prompt's image token may lie beyond it
        return token_bits(followers, vocab) & ~token_bits(list(self._rule.whitelist), vocab)

    @property
    def _unread(self) -> int:
        return self._request.known - len(self._request.token_ids)

    def _may_ban_after(self, more_tokens: int) -> bool:
        """Each token can lengthen an echo by one at most."""
        if self._measured_at != len(self._request.token_ids):
            self._measured_at = len(self._request.token_ids)
            self._longest_echo = int(self._echoes.lengths().max(initial=0))
        return self._longest_echo + more_tokens >= self._rule.size - 1

    @cached_property
    def _echoes(self) -> _Echoes:
        request = self._request
        size, in_prompt, window, _ = self._rule
        first = 0 if in_prompt else request.prompt_length
        distances = request.max_length - first
        if window is not None:
            distances = min(distances, window - size + 1)
        counted_from = max(first, request.prompt_length - size + 1)
        return _Echoes(request, first=first, distances=distances, counted_from=counted_from)
