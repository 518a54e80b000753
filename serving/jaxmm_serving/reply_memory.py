"""Counts the host memory that a reply holds until it has been sent."""

from jaxmm.common.units import MIB, format_bytes
from jaxmm.errors import RequestError
from jaxmm.intake.backlog import Backlog, Claim
from jaxmm.reply import Reply

_STEP_BYTES = MIB // 4  # memory is claimed in whole steps, so a short reply is never refused
_ALONE_BYTES = 1024 * MIB  # a reply that is alone may take this, however small the replies' share
# Measured with tracemalloc. A log-probability is held as an object, and again as a dict.
_PIECE_BYTES = 400
_LOGPROB_BYTES = 600
_VALUE_BYTES = 36  # of an embedding: in its array, and as an object in a list


def piece_bytes(piece: Reply) -> int:
    entries = [*(piece.logprobs or ()), *(piece.prompt_logprobs or ())]
    logprobs = sum(1 + len(entry.top) for entry in entries if entry)
    values = 0 if piece.pooled is None else len(piece.pooled)
    return _PIECE_BYTES + _LOGPROB_BYTES * logprobs + _VALUE_BYTES * values


class ReplyMemory:
    def __init__(self, replies: Backlog) -> None:
        self.size = 0
        self._limit = max(replies.limit or 0, _ALONE_BYTES)
        self._claim = Claim(replies)
        self._claimed = 0

    def add(self, size: int) -> None:
        """Refuses the reply if there is no room. A negative size frees memory."""
        total = self.size + size
        if total > self._limit:
            raise RequestError(
                f"The reply needs over {format_bytes(self._limit)} of host memory "
                "(--max-queued-bytes). Lower n, max_tokens or the number of log-probabilities, "
                "or stream it and read it as it comes."
            )
        whole_steps = total - total % _STEP_BYTES
        if whole_steps != self._claimed:
            self._claim.add(whole_steps - self._claimed)
            self._claimed = whole_steps
        self.size = total

    def release(self) -> None:
        self._claim.release()
