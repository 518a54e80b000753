"""A prompt as the scheduler takes it: token ids, their positions, and images cut into crops."""

import hashlib
from bisect import bisect_left, bisect_right
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from jaxmm.media.parts import AUDIO, IMAGE, VIDEO
from jaxmm.media.unit import MediaUnit


class Prompt(NamedTuple):
    token_ids: list[int]
    positions: np.ndarray  # float32[3, tokens]
    images: list[MediaUnit]  # in order; none starts before the last has ended

    def images_in(self, start: int, end: int) -> list[MediaUnit]:
        """Those that overlap these tokens."""
        first = bisect_right(self.images, start, key=attrgetter("end"))
        return self.images[first : bisect_left(self.images, end, key=attrgetter("start"))]

    def last_cut(self, length: int) -> int:
        """The most tokens, up to `length`, that end inside no span."""
        for image in self.images_in(length, length):
            if image.is_span:
                return image.start
        return length

    def next_cut(self, length: int) -> int:
        """The first place after this one at which a chunk may end."""
        spans = (image for image in self.images_in(length, length + 1) if image.is_span)
        return next((image.end for image in spans), length + 1)

    def salted(self, salt: bytes, adapter: object = None) -> "Prompt":
        """The same prompt, whose embeddings are shared only with those that have this salt."""
        images = [
            replace(image, digest=hashlib.sha256(image.digest + salt).digest(), adapter=adapter)
            for image in self.images
        ]
        return self._replace(images=images)

    def tokens_by_kind(self) -> dict[str, int]:
        counts = {IMAGE: 0, VIDEO: 0, AUDIO: 0}
        for image in self.images:
            counts[image.kind] += len(image.indices)
        return counts
