"""OpenAI's request and reply shapes."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from jaxmm.config import MAX_TOP_LOGPROBS, SamplingParams, check_number
from jaxmm.errors import RequestError
from jaxmm.inputs.messages import parse_messages
from jaxmm.inputs.picture import is_data_url
from jaxmm.reply import Reply, TokenLogprob

# Options that would change the answer but are not implemented, with their values that do nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "logit_bias": ({},),
    "stop_token_ids": ([],),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "modalities": (["text"],),
    "echo": (False,),
    "prompt_logprobs": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="allow")

    messages: list[dict[str, Any]]
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    max_image_tokens: int | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    def check(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value is not None and value not in _UNSUPPORTED[name]:
                raise RequestError(f"jaxmm does not support the option {name}.")
        # The library would read anything else as a path on this machine.
        for image in parse_messages(self.messages).images:
            if not (isinstance(image.source, str) and is_data_url(image.source)):
                raise RequestError(
                    f"{image.where}: the server takes images as data URLs (data:image/png;base64,"
                    "...), and neither fetches URLs nor reads files."
                )

    def sampling(self) -> SamplingParams:
        check_number("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.")
        newer = self.max_completion_tokens
        return SamplingParams(
            max_tokens=self.max_tokens if newer is None else newer,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            stop=self.stop,
            ignore_eos=bool(self.ignore_eos),
        )


def choice(reply: Reply, **content: Any) -> dict[str, Any]:
    logprobs = None
    if reply.logprobs is not None:
        entries = [
            {**_logprob(entry), "top_logprobs": [*map(_logprob, entry.top)]}
            for entry in reply.logprobs
        ]
        logprobs = {"content": entries}
    return {"index": 0, **content, "logprobs": logprobs, "finish_reason": reply.finish_reason}


def _logprob(entry: TokenLogprob) -> dict[str, Any]:
    token = entry.utf8.decode(errors="replace")
    return {"token": token, "logprob": entry.logprob, "bytes": list(entry.utf8)}


def usage(reply: Reply, completion_tokens: int) -> dict[str, Any]:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": reply.prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
    }


def error_body(status: int, message: str) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": status}}
