"""Turns a request's sampled tokens into pieces of its reply, and decides when it is over."""

from collections.abc import Container, Sequence

import numpy as np
from tokenizers.decoders import DecodeStream

from jaxmm.config import SamplingParams
from jaxmm.engine.request import Request
from jaxmm.inputs.tokenizer import Tokenizer
from jaxmm.reply import FinishReason, Reply, TokenLogprob


class StopStrings:
    """Passes text on, holding back whatever could still turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self.held = ""

    def feed(self, text: str) -> tuple[str, bool]:
        """The text that is now safe to show, and whether a stop string has ended it."""
        if not self._stops:
            return text, False
        text, self.held = self.held + text, ""
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            return text[: min(found)], True
        for at in range(max(0, len(text) - self._longest + 1), len(text)):
            if any(stop.startswith(text[at:]) for stop in self._stops):
                text, self.held = text[:at], text[at:]
                break
        return text, False


class Detokenizer:
    def __init__(
        self, request: Request, params: SamplingParams, tokenizer: Tokenizer, eos: Container[int]
    ) -> None:
        self._request, self._tokenizer = request, tokenizer
        self._eos = () if params.ignore_eos else eos
        self._alternatives = params.logprobs
        self._stops = StopStrings(params.stop_strings)
        self._stream = DecodeStream(skip_special_tokens=True)  # waits for whole characters

    def piece(self, ids: np.ndarray, logprobs: np.ndarray) -> Reply:
        """For the request's newest token, given the sampler's row for it."""
        request = self._request
        token = request.token_ids[-1]
        text, stopped = "", token in self._eos
        if not stopped:
            text, stopped = self._stops.feed(
                self._stream.step(self._tokenizer.backend, token) or ""
            )
        full = len(request.token_ids) >= request.max_length
        reason: FinishReason | None = "stop" if stopped else "length" if full else None
        return Reply(
            text + self._stops.held if reason else text,
            [token],
            request.prompt_length,
            reason,
            self._logprobs(ids, logprobs),
            request.cached_tokens or 0,
        )

    def _logprobs(self, ids: np.ndarray, logprobs: np.ndarray) -> list[TokenLogprob] | None:
        if self._alternatives is None:
            return None
        count = 1 + self._alternatives
        chosen, *others = (
            (token, self._tokenizer.token_bytes(token), logprob)
            for token, logprob in zip(ids[:count].tolist(), logprobs[:count].tolist(), strict=True)
        )
        return [TokenLogprob(*chosen, top=[TokenLogprob(*other) for other in others])]
