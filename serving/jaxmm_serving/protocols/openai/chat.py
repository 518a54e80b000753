"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar

from fastapi import APIRouter, Response

from jaxmm.errors import RequestError
from jaxmm.options.parsers import check_number
from jaxmm.params import MAX_TOP_LOGPROBS
from jaxmm.reply import Reply, TokenLogprob, ToolCall
from jaxmm_serving.body import ModelBody, Unsupported
from jaxmm_serving.delivery import Json
from jaxmm_serving.parsing import JsonRoute
from jaxmm_serving.protocols.openai.envelope import Envelope
from jaxmm_serving.protocols.openai.fields import GenerationRequest, PromptFields, prompt_scores
from jaxmm_serving.service import Service, ServiceParameter

router = APIRouter(route_class=JsonRoute)


class ChatFields(ModelBody, PromptFields):
    """The fields that shape a chat's prompt."""

    unsupported: ClassVar[Unsupported] = {
        "add_special_tokens": (False,),
        "function_call": (),
        "functions": ([],),
    }

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None

    def options(self) -> dict[str, Any]:
        """The library's keywords for these fields."""
        names = ChatFields.model_fields.keys() - {"model", "messages"}
        return self.given(*names)


class ChatRequest(GenerationRequest, ChatFields):
    unsupported: ClassVar[Unsupported] = {
        **ChatFields.unsupported,
        "audio": (),
        "echo": (False,),
        "modalities": (["text"],),
        "moderation": (),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    logprobs: bool | None = None
    top_logprobs: int | None = None
    include_reasoning: bool | None = None

    def translate(self, service: Service) -> Envelope:
        service.check(self)
        check_number("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.")
        params = self.sampling(logprobs=(self.top_logprobs or 0) if self.logprobs else None)
        bursts = service.stream(self.messages, params, cache_salt=self.cache_salt, **self.options())
        choices = _Choices(include_reasoning=self.include_reasoning is not False)
        if self.stream:
            return Envelope(
                service, self, bursts, "chatcmpl", "chat.completion.chunk", choices.deltas
            )
        return Envelope(
            service, self, bursts, "chatcmpl", "chat.completion", choices.whole, self._scores
        )

    def _scores(self, reply: Reply) -> Json:
        return {} if self.prompt_logprobs is None else {"prompt_logprobs": prompt_scores(reply)}


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatRequest, service: ServiceParameter) -> Response:
    return await body.translate(service).send()


class _Choices:
    """Writes the choices of one request."""

    def __init__(self, include_reasoning: bool) -> None:
        self._include_reasoning = include_reasoning
        self._calls_sent: dict[int, int] = {}  # for each choice that has begun
        self._held_logprobs: dict[int, list[TokenLogprob]] = {}  # of tokens that may be thought

    def whole(self, reply: Reply) -> Iterator[Json]:
        reply = self._without_hidden_logprobs(reply)
        message: Json = {"role": "assistant", "content": "", **self._texts(reply)}
        if reply.tool_calls:
            message["content"] = reply.text or None
            message["tool_calls"] = [_call(call) for call in reply.tool_calls]
        yield _choice(reply, message=message)

    def deltas(self, piece: Reply) -> Iterator[Json]:
        """One choice, or none if the piece has nothing to show."""
        piece = self._without_hidden_logprobs(piece)
        delta = self._texts(piece)
        if piece.index not in self._calls_sent:
            self._calls_sent[piece.index] = 0
            delta = {"role": "assistant", "content": "", **delta}
        if piece.tool_calls:
            numbered = enumerate(piece.tool_calls, self._calls_sent[piece.index])
            delta["tool_calls"] = [{"index": index, **_call(call)} for index, call in numbered]
            self._calls_sent[piece.index] += len(piece.tool_calls)
        if delta or piece.logprobs or piece.finish_reason:
            yield _choice(piece, delta=delta or {"content": ""})

    def _without_hidden_logprobs(self, reply: Reply) -> Reply:
        """Log-probabilities spell their tokens, so those of a hidden thought are left out."""
        if self._include_reasoning or reply.logprobs is None:
            return reply
        held = self._held_logprobs.setdefault(reply.index, [])
        held += reply.logprobs
        del held[: reply.reasoning_tokens]
        is_past_thought = reply.text or reply.tool_calls or reply.finish_reason
        shown = self._held_logprobs.pop(reply.index) if is_past_thought else []
        return replace(reply, logprobs=shown)

    def _texts(self, reply: Reply) -> Json:
        texts: Json = {}
        if reply.text:
            texts["content"] = reply.text
        if reply.reasoning and self._include_reasoning:
            texts["reasoning"] = reply.reasoning  # vLLM's name
            texts["reasoning_content"] = reply.reasoning  # LightLLM's, and older clients'
        return texts


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _choice(reply: Reply, **content: Json) -> Json:
    logprobs = None
    if reply.logprobs is not None:
        entries = []
        for entry in reply.logprobs:
            top = [_logprob(other) for other in entry.top]
            entries.append({**_logprob(entry), "top_logprobs": top})
        logprobs = {"content": entries}
    ending = {"finish_reason": reply.finish_reason, "stop_reason": reply.stop_reason}
    return {"index": reply.index, **content, "logprobs": logprobs, **ending}


def _logprob(entry: TokenLogprob) -> Json:
    token = entry.utf8.decode(errors="replace")
    return {"token": token, "logprob": entry.logprob, "bytes": list(entry.utf8)}
