"""What is known of one HTTP request, for the log, the counts and its trace."""

import time
from dataclasses import dataclass, field
from typing import Literal

from jaxmm.common.stages import Stage
from jaxmm.reply import Reply
from jaxmm_serving.errors import CLIENT_LEFT
from jaxmm_serving.usage import Usage

_MOST_STAGES = 256  # a request may have thousands of prompts


@dataclass
class RequestRecord:
    """It holds nothing that the client wrote but the id, the method and the start of the path."""

    id: str
    client: str
    method: str
    path: str
    arrived: float = field(default_factory=time.monotonic)
    status: int = 500  # unless a response begins
    usage: Usage | None = None
    finish_reasons: set[str] = field(default_factory=set)  # of its choices
    cut_short_by: Literal["abort", "error"] | None = None  # of a stream, whose status stays 200
    is_logged: bool = False  # by a replica, which knows its tokens
    # Both are None unless it is traced.
    trace_id: str | None = None
    stages: list[Stage] | None = None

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
        if self.stages is not None and len(self.stages) < _MOST_STAGES:
            self.stages.append(stage)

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
