"""The threads that prepare requests. Those with a great many pixels wait only for each other."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from functools import partial

from jaxmm.errors import EngineError
from jaxmm.inputs.backlog import Backlog, Claim
from jaxmm.inputs.fetch import Fetcher
from jaxmm.inputs.messages import Conversation, ImagePart
from jaxmm.inputs.prompt import open_images, pixels_to_decode
from jaxmm.runtime.loop import own_fault

# Pillow and the tokenizer release the GIL. Each thread holds one full-size picture at most.
_THREADS = min(8, max(2, os.cpu_count() or 1))
_HEAVY_PIXELS = 64 * 10**6  # about a second's work


class Workers:
    def __init__(self, fetcher: Fetcher, backlog: Backlog) -> None:
        self._fetcher, self._backlog = fetcher, backlog
        self._usual = ThreadPoolExecutor(_THREADS, "jaxmm-intake")
        self._heavy = ThreadPoolExecutor(_THREADS // 2, "jaxmm-heavy-intake")

    def prepare[T](
        self, conversation: Conversation, work: Callable[[Conversation], T], *, decodes: bool
    ) -> Future[T]:
        """Fetches its URLs, reads its images' headers, then does `work`. Cancelling stops that."""
        result: Future[T] = Future()
        claim = Claim(self._backlog)
        fetching = [self._fetcher.fetch(conversation.images, claim)]

        def measure(fetched: Future[list[ImagePart]]) -> None:
            if fetched.cancelled():
                raise EngineError("The engine has been closed.")
            opened = conversation._replace(images=open_images(fetched.result()))
            if decodes and pixels_to_decode(opened.images) > _HEAVY_PIXELS:
                _submit(self._heavy, result, lambda: result.set_result(work(opened)))
            else:
                result.set_result(work(opened))

        def tidy(_: object) -> None:
            # Emptying the list breaks a cycle, which would hold the pixels until a collection.
            fetching.pop().cancel()
            claim.release()

        fetching[0].add_done_callback(lambda f: _submit(self._usual, result, partial(measure, f)))
        result.add_done_callback(tidy)
        return result

    def close(self) -> None:
        self._fetcher.close()
        for pool in (self._usual, self._heavy):
            pool.shutdown(wait=False)


def _submit[T](pool: ThreadPoolExecutor, result: Future[T], stage: Callable[[], None]) -> None:
    def fail(error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):
            result.set_exception(error)

    def run() -> None:
        try:
            if not result.cancelled():
                stage()
        except BaseException as error:
            if not result.cancelled():
                fail(own_fault(error))

    try:
        pool.submit(run)
    except RuntimeError:  # it has been shut down
        fail(EngineError("The engine has been closed."))
