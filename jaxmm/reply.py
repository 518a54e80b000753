"""What a caller gets back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

type FinishReason = Literal["stop", "length"]


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log-probability under the model, before temperature, top_k and top_p."""

    token_id: int
    utf8: bytes  # may be part of a character
    logprob: float
    top: list["TokenLogprob"] = field(default_factory=list)  # the likeliest tokens in its place


@dataclass(frozen=True, slots=True)
class Reply:
    """A whole answer, or a streamed piece of one. Only the last piece has a `finish_reason`."""

    text: str
    token_ids: list[int]
    prompt_tokens: int
    finish_reason: FinishReason | None
    logprobs: list[TokenLogprob] | None = None
    cached_tokens: int = 0  # prompt tokens that the prefix cache supplied


def join(pieces: Sequence[Reply]) -> Reply:
    logprobs = [entry for piece in pieces for entry in piece.logprobs or ()]
    return replace(
        pieces[-1],
        text="".join(piece.text for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=None if pieces[-1].logprobs is None else logprobs,
    )
