"""One choice of one prompt: what was asked, and how far it has come."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final, NamedTuple

import numpy as np

from jaxmm.ops.sampling_rows import SAMPLING
from jaxmm.scheduler.prompt import Prompt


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


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter that is not merged, in host memory."""

    name: str
    digest: bytes  # of its weights and its config
    changes_encoders: bool
    factors: Mapping[int, np.ndarray]  # as they are uploaded, by the index of their layer


def kept_apart(prompt: Prompt, salt: bytes, adapter: Adapter | None) -> tuple[Prompt, bytes]:
    """The prompt and the salt for its requests, which then share only what would be the same."""
    # No text's UTF-8 has the byte 0xFF, so no caller's salt can pass for an adapter's.
    of_pages = b"\xff" + adapter.digest + salt if adapter else salt
    if adapter and adapter.changes_encoders:
        return prompt.salted(of_pages, adapter), of_pages
    return prompt.salted(salt) if salt else prompt, of_pages


class Request:
    """What was asked is final. The rest is its progress, which only the `Scheduler` writes."""

    def __init__(
        self,
        prompt: Prompt,
        max_length: int,
        sampling: Sampling,
        *,
        score_tops: int | None = None,
        is_averaged: bool = False,
        salt: bytes = b"",
        adapter: Adapter | None = None,
        call: object = None,
        priority: int = 0,
    ) -> None:
        self.prompt: Final = prompt
        self.adapter: Final = adapter
        self.priority: Final = priority  # lower is sooner
        self.prompt_length: Final = len(prompt.token_ids)
        self.max_length: Final = max_length  # of prompt and output together
        self.sampling: Final = sampling
        self.sampling_row: Final = sampling.row(-self.prompt_length)
        # Unless it is None, the prompt's tokens are scored, each with so many alternatives.
        self.score_tops: Final = score_tops
        self.is_averaged: Final = is_averaged  # its result is the mean over all its tokens
        self.salt: Final = salt  # its pages match only those of requests with the same
        # Shared by the requests of one call, which take turns with others.
        self.call: Final = object() if call is None else call
        # An output token's rotary position is its index plus this.
        self.position_shift: Final = float(prompt.positions[:, -1].max()) + 1 - self.prompt_length

        self.token_ids = list(prompt.token_ids)  # that the host has
        self.tokens_in_flight = 0  # that scheduled steps sample, and the host has yet to read
        self.drafts_in_flight = 0  # which count as right until the host reads their verdict
        self.computed = 0  # tokens whose KV is in the pages, or will be once scheduled steps end
        self.slot = -1  # its row in the per-request device arrays, while it runs
        self.decoding = False  # whether its slot on the device holds its last token
        self.finished = False
        self.cached_tokens: int | None = None  # the prefix hit at its first admission
        self.queued_at = 0.0  # by the monotonic clock
        self.admitted_at = 0.0

    @property
    def known(self) -> int:
        """How many of its tokens exist, on the host or only on the device."""
        return len(self.token_ids) + self.tokens_in_flight + self.drafts_in_flight

    @property
    def has_earlier_token_in_flight(self) -> bool:
        """Beside the one that the newest step samples."""
        return self.tokens_in_flight > 1

    @property
    def has_output(self) -> bool:
        return len(self.token_ids) > self.prompt_length

    @property
    def is_being_scored(self) -> bool:
        """All scores come before any output."""
        return self.score_tops is not None and not self.has_output

    @property
    def needs_every_token(self) -> bool:
        """Then it can take no prefix hit."""
        return self.is_being_scored or self.is_averaged
