"""The request fields that OpenAI's routes share, with vLLM's additions. Messages takes them too."""

from typing import Any

from jaxmm.errors import RequestError
from jaxmm.params import PromptOptions, SamplingParams
from jaxmm.reply import Reply, TokenLogprob
from jaxmm_serving.body import Body, ModelBody
from jaxmm_serving.options import body_fields

PromptFields: Any = body_fields(PromptOptions)
SamplingFields: Any = body_fields(SamplingParams)


def prompt_scores(reply: Reply) -> list[dict[str, Any] | None] | None:
    """As vLLM has them. A token's rank is known only if it is among the likeliest."""
    if reply.prompt_logprobs is None:
        return None
    return [_by_token_id(entry) if entry else None for entry in reply.prompt_logprobs]


def _by_token_id(entry: TokenLogprob) -> dict[str, Any]:
    ranked = [(None, entry), *enumerate(entry.top, 1)]
    return {
        str(each.token_id): {
            "logprob": each.logprob,
            "rank": rank,
            "decoded_token": each.utf8.decode(errors="replace"),
        }
        for rank, each in ranked
    }


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(ModelBody, SamplingFields):
    cache_salt: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    max_completion_tokens: int | None = None  # it overrides max_tokens
    do_sample: bool | None = None  # as in transformers and LightLLM: false is greedy
    # vLLM's older names for structured_outputs.
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    def sampling(self, **overrides: Any) -> SamplingParams:
        """`overrides` are the fields that a route spells its own way. None overrides nothing."""
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed.")
        fields = self.given(*SamplingFields.model_fields)
        guided = self.given("guided_json", "guided_regex", "guided_choice")
        formats = {name.removeprefix("guided_"): value for name, value in guided.items()}
        fields["structured_outputs"] = formats | (self.structured_outputs or {})
        fields["stop"] = self.stop or None  # some clients send "" for none
        fields["seed"] = None if self.seed == -1 else self.seed  # as in vLLM
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        if self.do_sample is False:
            fields["temperature"] = 0
        for name, value in overrides.items():
            if value is not None:
                fields[name] = value
        return SamplingParams(**fields)


class OneReplyRequest(GenerationRequest):
    """For the protocols whose reply is a row of blocks, with no choices and no logprobs."""

    include_reasoning: bool | None = None

    def sampling(self, **overrides: Any) -> SamplingParams:
        if self.n not in (None, 1):
            raise RequestError("This API gives one choice, so n is 1. Use /v1/chat/completions.")
        if self.prompt_logprobs is not None:
            raise RequestError("This API has no prompt_logprobs. Use /v1/chat/completions.")
        return super().sampling(**overrides)
