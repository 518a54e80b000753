"""One request's progress, as the scheduler tracks it."""

import hashlib
from array import array
from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from jaxmm.common.units import PAGE
from jaxmm.ops.sampling_rows import SAMPLING
from jaxmm.scheduler.prompt import MediaUnit, Prompt


class Sampling(NamedTuple):
    """The sampler's options with every default filled in."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    top_logprobs: int = 0
    seed: int = 0
    biases: tuple[tuple[int, float], ...] = ()

    @property
    def adjusts(self) -> bool:
        """Whether it needs the request's history on the device."""
        penalised = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(self.biases or penalised)

    def row(self, position: int) -> bytes:
        """As a row of `SAMPLING`. A step fills in the rest, and adds to `position`."""
        values = {
            **self._asdict(),
            "row": 0,
            "slot": 0,
            "position": position,
            "seed_low": self.seed & 0xFFFFFFFF,
            "seed_high": self.seed >> 32 & 0xFFFFFFFF,
            "adjusts": self.adjusts,
        }
        return np.array(tuple(values[name] for name in SAMPLING.names or ()), SAMPLING).tobytes()


class Request:
    def __init__(
        self, prompt: Prompt, max_length: int, sampling: Sampling, score_tops: int | None = None
    ) -> None:
        """With `score_tops`, its prompt's tokens are scored, each with so many alternatives."""
        self.prompt = prompt
        self.call = object()  # shared by the requests of one call, which take turns with others
        self.prompt_length = len(prompt.token_ids)
        self.max_length = max_length  # of prompt and output together
        self.sampling = sampling
        self.sampling_row = sampling.row(-self.prompt_length)
        # An output token's rotary position is its index plus this.
        self.position_shift = float(prompt.positions[:, -1].max()) + 1 - self.prompt_length

        # The prompt's tokens whose logits are wanted, to score the next, and have not been read.
        self.unscored = range(0 if score_tops is None else self.prompt_length - 1)
        self.scoring_row = b"" if score_tops is None else Sampling(top_logprobs=score_tops).row(0)

        self.token_ids = list(prompt.token_ids)
        # Tokens sampled on the device that the host has not seen yet. Here and in `computed`,
        # drafts count as right until the host has read that they were not.
        self.unread = 0
        self.computed = 0  # tokens whose KV is in the pages, or will be once launched steps end
        self.cached_tokens: int | None = None  # the prefix hit at its first admission
        self.slot = -1  # its row in the per-request device arrays, while it runs
        self.pages: list[int] = []
        self.published = 0  # how many of those the prefix cache has been offered
        # The lengths at which its prefill stops to save its recurrent state, or 0.
        self.branch = 0  # where it leaves the cached pages
        self.near_end = 0
        self.drafts_from = 0  # the length below which its tokens may not be guessed
        self.decoding = False  # whether its slot on the device holds its last token
        self.finished = False
        self.queued_at = 0.0  # by the monotonic clock
        self.admitted_at = 0.0
        self.long_context = False  # whether its keys are turned by the long rotary table
        self._salt = b""
        self._hashes: list[bytes] = []

    @property
    def known(self) -> int:
        """How many of its tokens exist, on the host or only on the device."""
        return len(self.token_ids) + self.unread

    def add_salt(self, salt: bytes) -> None:
        """From now on its pages match only those of requests with the same salts."""
        self._salt = hashlib.sha256(self._salt + salt).digest()
        self._hashes.clear()

    def images_in(self, start: int, end: int) -> list[MediaUnit]:
        images = self.prompt.images
        first = bisect_right(images, start, key=attrgetter("end"))
        return images[first : bisect_left(images, end, key=attrgetter("start"))]

    def page_hash(self, index: int) -> bytes:
        """Names a full page's content: its tokens, its images and all that came before."""
        while len(self._hashes) <= index:
            start = len(self._hashes) * PAGE
            digest = hashlib.sha256(self._hashes[-1] if self._hashes else self._salt)
            digest.update(array("i", self.token_ids[start : start + PAGE]))
            for image in self.images_in(start, start + PAGE):
                # The same frame at another time has other keys.
                digest.update(image.digest + self.prompt.positions[:, image.start].tobytes())
            self._hashes.append(digest.digest())
        return self._hashes[index]
