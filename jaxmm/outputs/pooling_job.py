"""One request's embedding or score, from what the device has pooled of its chunks."""

import time

import numpy as np

from jaxmm.media.parts import AUDIO, IMAGE, VIDEO
from jaxmm.model_files.pooling import Pooling
from jaxmm.outputs.job import Job
from jaxmm.params import PoolingParams
from jaxmm.reply import Reply, Timing
from jaxmm.scheduler.request import Request
from jaxmm.scheduler.step import Chunk


class PoolingJob:
    def __init__(
        self, request: Request, pooling: Pooling, params: PoolingParams, index: int
    ) -> None:
        self.request = request
        self._pooling = pooling
        self._params = params
        self._index = index
        self._values = np.zeros(0)

    def add(self, chunk: Chunk, values: np.ndarray) -> None:
        """A mean's chunks are summed. After a preemption they come again from the start."""
        goes_on = self._pooling.takes_mean and chunk.start > 0
        self._values = values.astype(np.float64) + (self._values if goes_on else 0)

    def reply(self) -> Reply:
        """Once its last chunk has been added."""
        request = self.request
        values = self._values / (request.prompt_length if self._pooling.takes_mean else 1)
        media_tokens = request.prompt.tokens_by_kind()
        queued = request.admitted_at - request.queued_at
        prefill = time.monotonic() - request.admitted_at
        return Reply(
            text="",
            token_ids=[],
            prompt_tokens=request.prompt_length,
            finish_reason="stop",
            cached_tokens=request.cached_tokens or 0,
            image_tokens=media_tokens[IMAGE],
            video_tokens=media_tokens[VIDEO],
            audio_tokens=media_tokens[AUDIO],
            index=self._index,
            timing=Timing(queued, prefill, decode=0, queued_at=request.queued_at),
            prompt_token_ids=request.prompt.token_ids,
            pooled=self._finished(values).astype(np.float32),
        )

    def _finished(self, values: np.ndarray) -> np.ndarray:
        pooling = self._pooling
        is_activated = self._params.use_activation
        if pooling.scored_tokens:
            log_odds = values[:1] - values[1:].sum()
            is_probability = pooling.is_probability if is_activated is None else is_activated
            return np.exp(-np.logaddexp(0, -log_odds)) if is_probability else log_odds
        values = values[: self._params.dimensions or pooling.dimensions]
        normalises = pooling.normalises if is_activated is None else is_activated
        return values / max(np.linalg.norm(values), 1e-12) if normalises else values


type AnyJob = Job | PoolingJob
