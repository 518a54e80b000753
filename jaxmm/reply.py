"""What a caller gets back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

if TYPE_CHECKING:
    import numpy as np

type FinishReason = Literal["stop", "length", "tool_calls", "repetition"]


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log-probability under the model, before any penalty, bias or filter."""

    token_id: int
    utf8: bytes  # may be part of a character
    logprob: float
    top: list["TokenLogprob"] = field(default_factory=list)  # the likeliest tokens in its place
    special: bool = False  # whether it is a token that `skip_special_tokens` leaves out
    # Of a sampled token: the character where it starts, in all that the model wrote.
    text_offset: int = 0


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object
    id: str = field(compare=False)


class Timing(NamedTuple):
    """Seconds that a request spent in the engine."""

    queued: float
    prefill: float
    decode: float
    queued_at: float  # when those began, by the monotonic clock


# One is made for every token, and a frozen one would cost five times as much.
@dataclass(slots=True)
class Reply:
    """A whole answer, or a streamed piece of one. Only the last piece has a `finish_reason`."""

    text: str
    token_ids: list[int]
    prompt_tokens: int
    finish_reason: FinishReason | None
    logprobs: list[TokenLogprob] | None = None
    cached_tokens: int = 0  # prompt tokens that the prefix cache supplied
    image_tokens: int = 0  # prompt tokens that are images' embeddings
    reasoning: str = ""  # a thinking model's thought, which `text` leaves out
    # The thought's tokens, which come first. A piece also counts earlier ones that were in doubt.
    reasoning_tokens: int = 0
    tool_calls: Sequence[ToolCall] = ()
    # The one of `stop` or `stop_token_ids` that ended it, or "repetition_detected".
    stop_reason: str | int | None = None
    index: int = 0  # of the choice; a stream numbers the choices of all its prompts in one series
    others: Sequence["Reply"] = ()  # in a whole answer, the choices after this one
    timing: Timing | None = field(default=None, compare=False, repr=False)
    video_tokens: int = 0  # prompt tokens that are embeddings of frames
    audio_tokens: int = 0  # and of sound
    # If they were asked for, in a whole answer or a first piece. The first token has None.
    prompt_logprobs: list[TokenLogprob | None] | None = None
    prompt_token_ids: Sequence[int] = field(default=(), compare=False, repr=False)
    prompt: str | None = field(default=None, compare=False, repr=False)  # as `generate` got it
    request_id: str = field(default="", compare=False, repr=False)  # unique, in a whole answer
    # Of a model that does not generate: what becomes an `Embedding` or a `Score`.
    pooled: "np.ndarray | None" = field(default=None, compare=False, repr=False)

    @property
    def cumulative_logprob(self) -> float | None:
        """None unless `logprobs` were asked for."""
        return None if self.logprobs is None else sum(entry.logprob for entry in self.logprobs)

    @property
    def choices(self) -> list["Reply"]:
        return [replace(self, others=()), *self.others]

    @property
    def outputs(self) -> list["Reply"]:
        """vLLM's name for `choices`."""
        return self.choices


@dataclass(frozen=True, slots=True)
class Embedding:
    embedding: list[float]
    prompt_tokens: int
    cached_tokens: int
    prompt_token_ids: Sequence[int] = field(compare=False, repr=False)

    @property
    def outputs(self) -> Self:
        """Where vLLM has the embedding."""
        return self


@dataclass(frozen=True, slots=True)
class Score:
    """Of one document. An embedder's counts leave out the query."""

    score: float
    prompt_tokens: int
    cached_tokens: int
    prompt_token_ids: Sequence[int] = field(compare=False, repr=False)

    @property
    def outputs(self) -> Self:
        """Where vLLM has the score."""
        return self


# Called on the engine's thread with each piece, or with the error that ends a request.
type Listener = Callable[[Reply | Exception], None]


def join(pieces: Sequence[Reply]) -> list[Reply]:
    """The whole answers that streamed pieces make, in the order of their indices."""
    by_index: dict[int, list[Reply]] = {}
    for piece in pieces:
        by_index.setdefault(piece.index, []).append(piece)
    return [_whole(by_index[index]) for index in sorted(by_index)]


def _whole(pieces: list[Reply]) -> Reply:
    logprobs = [entry for piece in pieces for entry in piece.logprobs or ()]
    return replace(
        pieces[-1],
        text="".join(piece.text for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=None if pieces[-1].logprobs is None else logprobs,
        prompt_logprobs=pieces[0].prompt_logprobs,
        reasoning="".join(piece.reasoning for piece in pieces),
        reasoning_tokens=sum(piece.reasoning_tokens for piece in pieces),
        tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
    )
