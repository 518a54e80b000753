"""What is known of one HTTP request, for the log, the counts and its trace."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from jaxmm.common.stages import Stage
from jaxmm.reply import Reply
from jaxmm_serving.errors import CLIENT_LEFT
from jaxmm_serving.usage import Usage

_MOST_OF_A_STAGE = 64  # a request may have thousands of prompts


@dataclass
class RequestRecord:
    """It holds nothing that the client wrote but the id, the path and a loaded adapter's name."""

    id: str
    client: str
    method: str
    path: str
    arrived: float = field(default_factory=time.monotonic)
    status: int = 500  # unless a response begins
    adapter: str | None = None
    usage: Usage | None = None
    first_token_at: float | None = None
    finish_reasons: set[str] = field(default_factory=set)  # of its choices
    cut_short_by: Literal["abort", "error"] | None = None  # of a stream, whose status stays 200
    is_logged: bool = False  # by a replica, which knows its tokens
    # Both are None unless it is traced.
    trace_id: str | None = None
    stages: list[Stage] | None = None
    _stage_counts: Counter[str] = field(default_factory=Counter)

    @property
    def finish_reason(self) -> str | None:
        """Like `stop`, or `length,stop` if its choices ended in different ways."""
        if self.status >= 400:
            return "abort" if self.status == CLIENT_LEFT else "error"
        return self.cut_short_by or ",".join(sorted(self.finish_reasons)) or None

    @property
    def has_failed(self) -> bool:
        """Through the server's fault."""
        return self.status >= 500 or self.cut_short_by == "error"

    def add_stage(self, stage: Stage) -> None:
        if self.stages is not None and self._stage_counts[stage.name] < _MOST_OF_A_STAGE:
            self._stage_counts[stage.name] += 1
            self.stages.append(stage)

    def unfinished_stages(self) -> list[Stage]:
        """For a request that was given up before any choice could report the engine's timing."""
        is_given_up = self.finish_reason == "abort" or self.has_failed
        if not is_given_up or self.finish_reasons or not self.stages:
            return []
        now = time.monotonic()
        first_token_at = self.first_token_at or now
        prepared = (stage.ended for stage in self.stages if stage.ended <= first_token_at)
        wait = Stage("wait", max(prepared, default=first_token_at), first_token_at)
        return [wait, Stage("generate", first_token_at, now)] if self.first_token_at else [wait]

    def add_last_piece(self, piece: Reply) -> None:
        self.finish_reasons.add(str(piece.finish_reason))
        if self.stages is None or not (timing := piece.timing):
            return
        admitted_at = timing.queued_at + timing.queued
        first_token_at = admitted_at + timing.prefill
        self.add_stage(Stage("queue", timing.queued_at, admitted_at))
        self.add_stage(Stage("prefill", admitted_at, first_token_at))
        if timing.decode:  # a model that does not generate has none
            self.add_stage(Stage("generate", first_token_at, first_token_at + timing.decode))
