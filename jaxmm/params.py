"""What a caller says about one request. Each part is checked once, as it is made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

from jaxmm.errors import RequestError
from jaxmm.options.parsers import check_number

MAX_TOP_LOGPROBS = 20
MAX_BIASES = 1024
MAX_CHOICES = 128
# Stop strings are matched on the thread that all requests share.
_MAX_STOPS = 64
_MAX_STOP_LENGTH = 256
_MAX_STOP_IDS = 1024
_MAX_ALLOWED_IDS = 2**14
_MAX_BAD_WORDS = 256
_INTEGER_RANGES = {
    "max_tokens": (1, 2**31 - 1),
    "min_tokens": (0, 2**31 - 1),
    "thinking_token_budget": (-1, 2**31 - 1),
    "n": (1, MAX_CHOICES),
    "top_k": (-1, 2**31 - 1),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_TOP_LOGPROBS),
    "prompt_logprobs": (0, MAX_TOP_LOGPROBS),
}
_REAL_RANGES = {
    "temperature": (0, 1000),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.001, 1000),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. A number left as None comes from the model's generation config."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    thinking_token_budget: int | None = None  # a thought is closed at this length; -1 is no limit
    n: int | None = None
    temperature: float | None = None  # 0 is greedy
    top_p: float | None = None
    top_k: int | None = None  # 0 or -1 keeps every token
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None = None
    seed: int | None = None
    logprobs: int | None = None  # report each token's, with this many alternatives
    prompt_logprobs: int | None = None  # likewise, for the prompt's tokens
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    keep_stop_token: bool = False  # the text keeps the whole token that completes a stop string
    clip_max_tokens: bool = False  # a max_tokens past the context is lowered, and not refused
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    response_format: Mapping[str, Any] | None = None  # as OpenAI spells it
    structured_outputs: Mapping[str, Any] | None = None  # as vLLM does: json, regex or choice

    def __post_init__(self) -> None:
        for name, (low, high) in _INTEGER_RANGES.items():
            check_number(name, getattr(self, name), low, high)
        for name, bounds in _REAL_RANGES.items():
            check_number(name, getattr(self, name), *bounds, whole=False)
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens is above max_tokens ({self.max_tokens}).")
        self._check_stop_strings()
        self._check_ids("stop_token_ids", _MAX_STOP_IDS)
        self._check_ids("allowed_token_ids", _MAX_ALLOWED_IDS)
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError("allowed_token_ids is empty, so no token could be sampled.")
        self._check_bad_words()
        self._check_biases()

    @property
    def reserved_tokens(self) -> int:
        """The output for which a prompt must leave room in the context."""
        if self.clip_max_tokens:
            return 1
        return self.max_tokens or self.min_tokens or 1

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def biases(self) -> dict[Any, float]:
        """`logit_bias` with its token ids as numbers. JSON can give them only as text."""
        return {_token_id(token): bias for token, bias in (self.logit_bias or {}).items()}

    def _check_stop_strings(self) -> None:
        if not isinstance(self.stop, Sequence | None) or not all(
            isinstance(text, str) and text for text in self.stop_strings
        ):
            raise RequestError("stop must be a string or a list of strings, none of them empty.")
        stops = self.stop_strings
        if len(stops) > _MAX_STOPS or any(len(text) > _MAX_STOP_LENGTH for text in stops):
            raise RequestError(
                f"stop takes up to {_MAX_STOPS} strings of up to {_MAX_STOP_LENGTH} characters."
            )

    def _check_ids(self, name: str, most: int) -> None:
        ids = getattr(self, name)
        if not isinstance(ids, Sequence | None) or len(ids or ()) > most:
            raise RequestError(f"{name} must be a list of up to {most} ids.")
        for token in ids or ():
            check_number(f"Each of {name}", token, 0, required=True)

    def _check_bad_words(self) -> None:
        words = self.bad_words or ()
        is_list = isinstance(words, list | tuple) and len(words) <= _MAX_BAD_WORDS
        if not is_list or not all(map(_is_bad_word, words)):
            raise RequestError(
                f"bad_words takes up to {_MAX_BAD_WORDS} strings of up to {_MAX_STOP_LENGTH} "
                "characters, none of them blank."
            )

    def _check_biases(self) -> None:
        if (
            not isinstance(self.logit_bias, Mapping | None)
            or len(self.logit_bias or ()) > MAX_BIASES
        ):
            raise RequestError(f"logit_bias maps up to {MAX_BIASES} token ids to numbers.")
        for token, bias in self.biases.items():
            check_number("A token id in logit_bias", token, 0, required=True)
            check_number("A logit_bias", bias, -100, 100, whole=False, required=True)


def _is_bad_word(word: Any) -> bool:
    if not isinstance(word, str) or not word.strip() or len(word) > _MAX_STOP_LENGTH:
        return False
    return not any("\ud800" <= character <= "\udfff" for character in word)


def _token_id(key: Any) -> Any:
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) <= 12 else key


@dataclass(frozen=True)
class RawPrompt:
    """Text that has been through a chat template already, or token ids. It stands for messages."""

    text: str | Sequence[int]
    images: Sequence[Any] = ()  # one for each of the model's image tokens in the text
    add_special_tokens: bool = True


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    """The keywords of `chat`, `stream` and `tokenize`."""

    max_image_tokens: int | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    media_io_kwargs: Mapping[str, Any] | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None
    cache_salt: str | None = None  # only prompts with the same one share the prefix cache
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # in place of opening a new turn

    def __post_init__(self) -> None:
        if self.cache_salt == "":  # as an unset variable gives, and it would keep nothing apart
            raise RequestError("cache_salt is empty. Give a secret string, or leave it out.")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        unknown = sorted(given.keys() - known)
        if unknown:
            raise RequestError(f"{unknown[0]} is not an option. They are: {', '.join(known)}.")
        return cls(**{name: value for name, value in given.items() if value is not None})
