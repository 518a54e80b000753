"""What a caller says about one request. Each part is checked once, as it is made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, Self

from jaxmm.errors import RequestError
from jaxmm.options.declaration import declared, option, parse_fields
from jaxmm.options.loop_control import DETECTION, MAX_NGRAM_SIZE, XARGS, NgramRule, ngram_rules_of
from jaxmm.options.parsers import SWITCH, TEXT, Parser, check_number, integer, real

MAX_TOP_LOGPROBS = 20
MAX_BIASES = 1024
MAX_CHOICES = 128
# Stop strings are matched on the thread that all requests share.
_MAX_STOPS = 64
_MAX_STOP_LENGTH = 256
_MAX_STOP_IDS = 1024
_MAX_ALLOWED_IDS = 2**14
_MAX_BAD_WORDS = 256
_MAX_INT32 = 2**31 - 1
_OBJECT = Parser(dict[str, Any])  # whose keys are checked by the code that knows the model


def _read_stop(name: str, stop: Any) -> Any:
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, Sequence) or not all(isinstance(text, str) and text for text in stops):
        raise RequestError(f"{name} must be a string or a list of strings, none of them empty.")
    if len(stops) > _MAX_STOPS or any(len(text) > _MAX_STOP_LENGTH for text in stops):
        raise RequestError(
            f"{name} takes up to {_MAX_STOPS} strings of up to {_MAX_STOP_LENGTH} characters."
        )
    return stop


def _read_ids(name: str, ids: Any, most: int) -> Any:
    if not isinstance(ids, Sequence) or len(ids) > most:
        raise RequestError(f"{name} must be a list of up to {most} ids.")
    for token in ids:
        check_number(f"Each of {name}", token, 0, required=True)
    return ids


def _read_bad_words(name: str, words: Any) -> Any:
    is_list = isinstance(words, list | tuple) and len(words) <= _MAX_BAD_WORDS
    if words and not (is_list and all(map(_is_bad_word, words))):
        raise RequestError(
            f"{name} takes up to {_MAX_BAD_WORDS} strings of up to {_MAX_STOP_LENGTH} "
            "characters, none of them blank."
        )
    return words


def _is_bad_word(word: Any) -> bool:
    if not isinstance(word, str) or not word.strip() or len(word) > _MAX_STOP_LENGTH:
        return False
    return not any("\ud800" <= character <= "\udfff" for character in word)


def _read_biases(name: str, biases: Any) -> Any:
    if not isinstance(biases, Mapping) or len(biases) > MAX_BIASES:
        raise RequestError(f"{name} maps up to {MAX_BIASES} token ids to numbers.")
    for token, bias in biases.items():
        check_number(f"A token id in {name}", _token_id(token), 0, required=True)
        check_number(f"A {name}", bias, -100, 100, whole=False, required=True)
    return biases


def _refuse_unknown(given: Mapping[str, Any], options: type) -> None:
    known = declared(options)
    if unknown := given.keys() - known:
        raise RequestError(f"{min(unknown)} is not an option. They are: {', '.join(known)}.")


def _token_id(key: Any) -> Any:
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) <= 12 else key


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. A number left as None comes from the model's generation config."""

    max_tokens: int | None = option("The longest reply.", integer(1, _MAX_INT32))
    min_tokens: int | None = option("Nothing stops a shorter reply.", integer(0, _MAX_INT32))
    thinking_token_budget: int | None = option(
        "A thought is closed at this length. -1 is no limit.", integer(-1, _MAX_INT32)
    )
    n: int | None = option("How many choices to generate.", integer(1, MAX_CHOICES))
    temperature: float | None = option("Divides the logits. 0 is greedy.", real(0, 1000))
    top_p: float | None = option("Keep this much probability.", real(0, 1))
    top_k: int | None = option("Keep this many tokens. 0 or -1 keeps all.", integer(-1, _MAX_INT32))
    min_p: float | None = option("Drop tokens below this share of the likeliest.", real(0, 1))
    presence_penalty: float | None = option("Lowers each token that is in the output.", real(-2, 2))
    frequency_penalty: float | None = option("Lowers a token for each time it came.", real(-2, 2))
    repetition_penalty: float | None = option(
        "Scales the logits of tokens in the prompt or the output.", real(0.001, 1000)
    )
    repetition_detection: Mapping[str, int] | None = option(
        "Ends a reply that loops: min_pattern_size, max_pattern_size and min_count.", DETECTION
    )
    no_repeat_ngram_size: int | None = option(
        "No run of so many tokens comes twice. 0 is off.", integer(0, MAX_NGRAM_SIZE)
    )
    vllm_xargs: Mapping[str, Any] | None = option(
        "The bans on repeated n-grams that MinerU and DeepSeek-OCR ask for.", XARGS
    )
    logit_bias: Mapping[int, float] | Mapping[str, float] | None = option(
        "By token id, a number to add to its logit.", Parser(dict[str, float], _read_biases)
    )
    seed: int | None = option("Makes sampling repeatable.", integer(-(2**63), 2**64 - 1))
    logprobs: int | None = option(
        "Report each token's log-probability, with this many alternatives.",
        integer(0, MAX_TOP_LOGPROBS),
        in_bodies=False,
    )
    prompt_logprobs: int | None = option(
        "Score the prompt's tokens, with this many alternatives.", integer(0, MAX_TOP_LOGPROBS)
    )
    allowed_token_ids: Sequence[int] | None = option(
        "Sample only these tokens.", Parser(list[int], partial(_read_ids, most=_MAX_ALLOWED_IDS))
    )
    bad_words: Sequence[str] | None = option(
        "The output never holds the tokens of one of these.", Parser(list[str], _read_bad_words)
    )
    stop: str | Sequence[str] | None = option(
        "Strings that end the reply.", Parser(str | list[str], _read_stop)
    )
    stop_token_ids: Sequence[int] | None = option(
        "More tokens that end the reply.", Parser(list[int], partial(_read_ids, most=_MAX_STOP_IDS))
    )
    include_stop_str_in_output: bool = option("Keep the stop string.", SWITCH, default=False)
    keep_stop_token: bool = option(
        "Keep the whole token that completes a stop string.", SWITCH, default=False, in_bodies=False
    )
    clip_max_tokens: bool = option(
        "Lower a max_tokens that passes the context.", SWITCH, default=False, in_bodies=False
    )
    ignore_eos: bool = option("Go on past the model's own end tokens.", SWITCH, default=False)
    skip_special_tokens: bool | None = option(
        "The text has no special tokens. Default: true, unless they are the model's markup.", SWITCH
    )
    spaces_between_special_tokens: bool = option(
        "vLLM's option, which changes nothing.", SWITCH, default=True, in_bodies=False
    )
    response_format: Mapping[str, Any] | None = option("A format, as OpenAI spells it.", _OBJECT)
    structured_outputs: Mapping[str, Any] | None = option("A format, as vLLM spells it.", _OBJECT)

    def __new__(cls, **given: Any) -> Self:
        _refuse_unknown(given, SamplingParams)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        parse_fields(self)
        if self.min_tokens and self.max_tokens and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens is above max_tokens ({self.max_tokens}).")
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError("allowed_token_ids is empty, so no token could be sampled.")

    def reserved_tokens(self, context: int) -> int:
        """The output for which a prompt must leave room in the context."""
        if self.clip_max_tokens:
            return 1
        if self.max_tokens and self.max_tokens < context:  # more means "as many as fit"
            return self.max_tokens
        return self.min_tokens or 1

    @property
    def ngram_rules(self) -> list[NgramRule]:
        rules = ngram_rules_of(self.vllm_xargs) if self.vllm_xargs else []
        if self.no_repeat_ngram_size:
            rules.append(NgramRule(int(self.no_repeat_ngram_size), in_prompt=True))
        return rules

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def biases(self) -> dict[Any, float]:
        """`logit_bias` with its token ids as numbers. JSON can give them only as text."""
        return {_token_id(token): bias for token, bias in (self.logit_bias or {}).items()}


# `help` and `inspect.signature` follow this to the options. They would show only `**given`.
update_wrapper(SamplingParams.__new__, SamplingParams.__init__)


def _read_text(name: str, text: Any) -> str:
    if not isinstance(text, str):
        raise RequestError(f"{name} must be a string.")
    return text


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """How to embed or score. An option left as None follows the checkpoint's files."""

    instruction: str | None = option("Says what to search for.", Parser(str, _read_text))
    prompt_name: str | None = option(
        "Chooses one of the checkpoint's own instructions, such as query.", Parser(str, _read_text)
    )
    dimensions: int | None = option("Keep only so many of an embedding's values.", integer(1))
    use_activation: bool | None = option(
        "Normalise an embedding, or give a score from 0 to 1.", SWITCH
    )
    truncate_prompt_tokens: int | None = option(
        "Cut the end of the text, to leave so many tokens. -1 is the context.", integer(-1)
    )
    add_special_tokens: bool | None = option("Add the tokenizer's start and end tokens.", SWITCH)

    def __new__(cls, **given: Any) -> Self:
        _refuse_unknown(given, PoolingParams)
        return super().__new__(cls)

    def __post_init__(self) -> None:
        parse_fields(self)
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens is -1 or at least 1, not 0.")
        if None not in (self.instruction, self.prompt_name):
            raise RequestError("Give instruction or prompt_name, and not both.")


update_wrapper(PoolingParams.__new__, PoolingParams.__init__)


@dataclass(frozen=True)
class RawPrompt:
    """Text that has been through a chat template already, or token ids. It stands for messages."""

    text: str | Sequence[int]
    images: Sequence[Any] = ()  # one for each of the model's image tokens in the text
    add_special_tokens: bool = True
    videos: Sequence[Any] = ()  # each as in a part: `{"video": ...}`, with any settings


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    """The keywords of `chat`, `stream` and `tokenize`."""

    max_image_tokens: int | None = option("The most embeddings for one image.", Parser(int))
    mm_processor_kwargs: Mapping[str, Any] | None = option("The image settings.", _OBJECT)
    media_io_kwargs: Mapping[str, Any] | None = option("How to sample videos.", _OBJECT)
    tools: Sequence[Mapping[str, Any]] | None = option(
        "The functions that the model may call.", Parser(list[dict[str, Any]]), in_bodies=False
    )
    tool_choice: str | Mapping[str, Any] | None = option(
        "auto, required, none or a named function.", Parser(str | dict[str, Any]), in_bodies=False
    )
    parallel_tool_calls: bool = option(
        "A reply may hold several calls.", SWITCH, default=True, in_bodies=False
    )
    chat_template_kwargs: Mapping[str, Any] | None = option("The template's variables.", _OBJECT)
    reasoning_effort: str | None = option("How much to think, from none to max.", TEXT)
    cache_salt: str | None = option(
        "Only prompts with the same string share the caches.", TEXT, in_bodies=False
    )
    add_generation_prompt: bool = option("Open the assistant's turn.", SWITCH, default=True)
    continue_final_message: bool = option("Go on from the last message.", SWITCH, default=False)

    def __post_init__(self) -> None:
        parse_fields(self)
        if not isinstance(self.cache_salt, str | None):
            raise RequestError("cache_salt must be a string.")
        if self.cache_salt == "":  # as an unset variable gives, and it would keep nothing apart
            raise RequestError("cache_salt is empty. Give a secret string, or leave it out.")

    @property
    def salt(self) -> bytes:
        return (self.cache_salt or "").encode(errors="surrogatepass")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        _refuse_unknown(given, PromptOptions)
        return cls(**{name: value for name, value in given.items() if value is not None})
