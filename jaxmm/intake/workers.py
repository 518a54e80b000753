"""Fetches a prompt's media, reads their headers, and chooses the threads that do the rest.

Two kinds of prompt can take seconds, and have lanes of their own so that they delay only their
like: those with a great many pixels, and those that may wait for a grammar to compile. Those with a
clip or a document can take minutes, so each has a thread, and they take turns in small pieces.
"""

import os
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import nullcontext

from jaxmm.chat.messages import Conversation
from jaxmm.common.stages import stage
from jaxmm.errors import as_request_failure
from jaxmm.intake.backlog import Backlog, Claim
from jaxmm.intake.lane import Lane
from jaxmm.intake.opening import has_pages, open_part, pixels_to_decode
from jaxmm.intake.sender import Sender
from jaxmm.isolation.channel import Cancelled
from jaxmm.isolation.turns import Turns, pause
from jaxmm.media.decoders import Decoders
from jaxmm.media.fetch import Fetcher, has_urls
from jaxmm.media.parts import IMAGE, OpenedPart

# Pillow and the tokenizer release the GIL. Each thread holds one full-size picture at most.
_THREADS = min(8, max(2, os.cpu_count() or 1))
_TURNS = _THREADS // 2  # clips and documents that are worked on at one moment
_TURN_TAKERS = 256  # and that have been begun
_LONG_JOBS = _TURNS + 2  # of each length. Each keeps its decoder's memory while it pauses
_HEAVY_PIXELS = 64 * 10**6  # about a second's work


class Workers:
    def __init__(self, fetcher: Fetcher, backlog: Backlog) -> None:
        self._fetcher = fetcher
        self._backlog = backlog
        self._decoders = Decoders()
        self._usual = Lane(_THREADS, "jaxmm-intake")
        self._heavy = Lane(_THREADS // 2, "jaxmm-heavy-intake")
        self._grammars = Lane(2 * _THREADS, "jaxmm-grammar-intake")
        self._long = Lane(_TURN_TAKERS, "jaxmm-clip-intake", _TURNS, for_urgent=2 * _TURNS)
        self._turns = Turns(_TURNS, _LONG_JOBS)

    async def run[T](
        self,
        conversation: Conversation,
        work: Callable[[Conversation[OpenedPart], Cancelled], T],
        sender: Sender,
        *,
        decodes: bool,
        may_compile: bool = False,
    ) -> T:
        """Gives `work` the conversation with its media opened. It raises only a `JaxmmError`."""
        opened: list[OpenedPart] = []
        ended = threading.Event()
        decoders = self._decoders.until(ended.is_set)

        def attempt(lane: Lane) -> T | Lane:
            """On a thread. It returns a slower lane if the headers show that it belongs there."""
            taking_turns = self._turns.taking(ended.is_set, sender.priority)
            with taking_turns if lane is self._long else nullcontext():
                for part in fetched[len(opened) :]:
                    pause()
                    opened.append(open_part(part, decoders))
                    if ended.is_set():
                        raise CancelledError
                needed = self._lane_after_opening(lane, opened, decodes)
                if needed is not lane:
                    return needed
                return work(conversation.with_media(opened), ended.is_set)

        lane = self._grammars if may_compile else self._usual
        if any(part.kind != IMAGE for part in conversation.media):
            lane = self._long
        downloads = Claim(self._backlog, sender.call, sender.priority)
        try:
            with stage("fetch") if has_urls(conversation.media) else nullcontext():
                fetched = await self._fetcher.fetch(conversation.media, downloads.add)
            result: T | Lane = lane
            with stage("decode" if decodes and fetched else "tokenize"):
                while isinstance(result, Lane):
                    result = await result.run(sender, attempt, result)
            return result
        except Exception as error:
            # A caller may keep many errors, and each would keep its prompt's files and pixels.
            traceback.clear_frames(error.__traceback__)
            opened.clear()
            raise as_request_failure(error)  # noqa: B904 (it sets the cause)
        finally:
            ended.set()
            downloads.release()

    def close(self) -> None:
        for lane in (self._usual, self._heavy, self._grammars, self._long):
            lane.close()
        self._decoders.close()

    def _lane_after_opening(self, lane: Lane, opened: list[OpenedPart], decodes: bool) -> Lane:
        if lane is not self._long and any(map(has_pages, opened)):
            return self._long
        pixels = pixels_to_decode(opened) if decodes else 0  # which refuses too many
        return self._heavy if pixels > _HEAVY_PIXELS and lane is not self._long else lane
