"""LightLLM's /generate, /generate_stream and /tokens."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field, SkipValidation, model_validator

from jaxmm.errors import RequestError
from jaxmm.media.fetch import is_url
from jaxmm.media.picture import SizeOnly
from jaxmm.media.sources import is_data_url
from jaxmm.params import RawPrompt, SamplingParams
from jaxmm.reply import Reply, TokenLogprob
from jaxmm_serving.body import Body, ModelBody, Unsupported
from jaxmm_serving.delivery import Json, event, send_result, send_stream, send_whole
from jaxmm_serving.options import NOT_OF_THE_PROMPT, body_fields
from jaxmm_serving.parsing import JsonRoute
from jaxmm_serving.service import Bursts, Service, ServiceParameter

router = APIRouter(route_class=JsonRoute)

type Side = Annotated[int, Field(ge=1, le=2**31 - 1)]

_MAX_NEW_TOKENS = 2**31 - 1  # the most that `SamplingParams` takes
# The parameters that `SamplingParams` takes under the same name.
_SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "thinking_token_budget",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "repetition_detection",
    "no_repeat_ngram_size",
    "vllm_xargs",
    "ignore_eos",
    "skip_special_tokens",
)
_SharedFields: Any = body_fields(SamplingParams, only=_SAMPLING_FIELDS)


class NullableBody(Body):
    """A field that is null takes its default."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class Parameters(NullableBody, _SharedFields):
    unsupported: ClassVar[Unsupported] = {
        "allowed_token_ids": ([],),
        "disable_prompt_cache": (False,),
        "exponential_decay_length_penalty": ([1, 1],),
        "input_penalty": (False,),
        "move_kv_to_decode_node": (),
        "print_eos_token": (False,),
        "prompt_logprobs": (-1,),
        "return_routed_experts": (False,),
    }

    max_new_tokens: int | None = None
    min_new_tokens: int = 1  # it counts the end token
    do_sample: bool | None = None
    cache_salt: str | None = None
    logit_bias: dict[str, float] | None = None
    n: int | None = None
    best_of: int | None = None
    seed: int | None = None
    stop_sequences: str | list[str] | None = None
    skip_special_tokens: bool = False
    add_special_tokens: bool = True
    regular_constraint: str | None = None
    guided_json: str | dict[str, Any] | None = None
    image_max_patch_num: int = -1
    return_details: bool = False

    def sampling(self, samples_by_default: bool) -> SamplingParams:
        if self.n and self.best_of and self.n != self.best_of:
            raise RequestError("best_of must equal n.")
        fields = self.given(*_SAMPLING_FIELDS)
        samples = samples_by_default if self.do_sample is None else self.do_sample
        if not samples:
            fields["temperature"] = 0
        formats = {"regex": self.regular_constraint or None, "json": self.guided_json or None}
        return SamplingParams(
            **fields,
            max_tokens=self.max_new_tokens and min(self.max_new_tokens, _MAX_NEW_TOKENS),
            clip_max_tokens=True,
            min_tokens=max(0, self.min_new_tokens - 1),
            n=self.best_of if self.n is None else self.n,
            seed=None if self.seed == -1 else self.seed,
            stop=self.stop_sequences or None,
            keep_stop_token=True,
            logit_bias=dict.fromkeys(self.logit_bias or (), -100),  # LightLLM bans them all
            logprobs=0,
            structured_outputs=formats,
        )


class Image(BaseModel):
    type: Literal["url", "base64", "image_size"]
    data: str | tuple[Side, Side]

    def source(self) -> str | SizeOnly:
        match self.type, self.data:
            case "image_size", (width, height):
                return SizeOnly(int(width), int(height))
            case "url" | "base64", str(text) if is_data_url(text):
                return text
            case "url", str(text) if is_url(text):
                return text
            case "base64", str(text):
                return f"data:;base64,{text}"
        raise RequestError("An image's data is a URL, base64, or for image_size [width, height].")


class Media(NullableBody):
    unsupported: ClassVar[Unsupported] = {"audios": ([],), "videos": ([],)}

    images: list[Image] = Field(default_factory=list)


class PromptBody(NullableBody, ModelBody):
    parameters: Parameters = Parameters()
    multimodal_params: Media = Media()

    def prompt(self, text: str | list[int]) -> RawPrompt:
        tiles = self.parameters.image_max_patch_num
        sizing = {"max_dynamic_patch": tiles} if tiles > 0 else {}
        images = [{"url": image.source(), **sizing} for image in self.multimodal_params.images]
        return RawPrompt(text, images, self.parameters.add_special_tokens)


class GenerateRequest(PromptBody):
    # The library checks a prompt's length first, and then its ids, off the event loop.
    inputs: SkipValidation[str | list[int]]

    def start(self, service: Service) -> Bursts:
        service.check(self)
        samples_by_default = bool(service.generation_config.get("do_sample"))
        params = self.parameters.sampling(samples_by_default)
        return service.stream(
            self.prompt(self.inputs), params, **self.parameters.given("cache_salt")
        )


class TokensRequest(PromptBody):
    text: str


@router.post("/generate")
async def generate(body: GenerateRequest, service: ServiceParameter) -> Response:
    def write(replies: list[Reply]) -> Json:
        outputs = [_output(reply, body.parameters.return_details) for reply in replies]
        content: Json = {"generated_text": [reply.text for reply in replies]}
        for name in outputs[0]:
            values = [output[name] for output in outputs]
            content[name] = values if len(values) > 1 else values[0]  # one output's is not a list
        content["prompt_tokens"] = replies[0].prompt_tokens
        content["input_usage"] = _input_usage(replies[0])
        return content

    return await send_whole(service, body.start(service), write)


@router.post("/generate_stream")
async def generate_stream(body: GenerateRequest, service: ServiceParameter) -> Response:
    if (body.parameters.n or body.parameters.best_of or 1) > 1:
        raise RequestError("A stream has one output, so n and best_of must be 1.")

    counts = itertools.count(1)

    def write(pieces: list[Reply]) -> Iterator[str]:
        """In this protocol every token has an event of its own."""
        for piece in pieces:
            token: Json = {"id": None, "text": piece.text}  # if every token was banned
            if piece.logprobs:
                (entry,) = piece.logprobs
                token = _token(piece, next(counts), entry, piece.text)
                token["logprobs"] = _logprobs(entry)
            content = {
                "token": token,
                "generated_text": None,
                "finished": piece.finish_reason is not None,
                "finish_reason": piece.finish_reason,
                "details": None,
                "input_usage": _input_usage(piece),
            }
            yield event(content, prefix="data:")

    return await send_stream(service, body.start(service), write)


@router.post("/tokens")
@router.get("/tokens", include_in_schema=False)
async def tokens(body: TokensRequest, service: ServiceParameter) -> Response:
    service.check(body, needless=NOT_OF_THE_PROMPT)

    async def count() -> Json:
        token_ids = await service.tokenize(body.prompt(body.text))
        return {"ntokens": len(token_ids)}

    return await send_result(service, count())


def _output(reply: Reply, details: bool) -> Json:
    entries = reply.logprobs or ()
    output: Json = {
        "count_output_tokens": len(reply.token_ids),
        "finish_reason": reply.finish_reason,
        "logprobs": [_logprobs(entry) for entry in entries],
    }
    if details:
        output["tokens"] = _tokens(reply)
    return output


def _tokens(reply: Reply) -> list[Json]:
    """As in a stream, a character is the text of the token that completes it."""
    entries = reply.logprobs or []
    ends = [*(entry.text_offset for entry in entries), len(reply.text)][1:]
    found = []
    for count, (entry, end) in enumerate(zip(entries, ends, strict=True), 1):
        found.append(_token(reply, count, entry, reply.text[entry.text_offset : end]))
    return found


def _token(reply: Reply, count: int, entry: TokenLogprob, text: str) -> Json:
    return {
        "id": entry.token_id,
        "text": text,
        "logprob": entry.logprob,
        "special": entry.special,
        "count_output_tokens": count,
        "prompt_tokens": reply.prompt_tokens,
    }


def _logprobs(entry: TokenLogprob) -> Json:
    text = entry.utf8.decode(errors="replace")
    return {str(entry.token_id): {"logprob": entry.logprob, "rank": None, "decoded_token": text}}


def _input_usage(reply: Reply) -> Json:
    return {
        "input_text_tokens": reply.prompt_tokens - reply.image_tokens,
        "input_audio_tokens": 0,
        "input_image_tokens": reply.image_tokens,
    }
