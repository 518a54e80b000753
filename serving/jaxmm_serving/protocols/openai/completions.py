"""OpenAI's /v1/completions."""

import codecs
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate
from typing import Any, ClassVar

from fastapi import APIRouter, Response
from pydantic import SkipValidation

from jaxmm.errors import RequestError
from jaxmm.params import RawPrompt
from jaxmm.reply import Reply, TokenLogprob
from jaxmm_serving.body import Unsupported
from jaxmm_serving.delivery import Json
from jaxmm_serving.options import OF_TEMPLATE_AND_MEDIA
from jaxmm_serving.parsing import JsonRoute
from jaxmm_serving.protocols.openai.envelope import Envelope
from jaxmm_serving.protocols.openai.fields import GenerationRequest, prompt_scores
from jaxmm_serving.service import Bursts, Service, ServiceParameter

router = APIRouter(route_class=JsonRoute)

_DEFAULT_MAX_TOKENS = 16
_MAX_OUTPUTS = 1024


class CompletionRequest(GenerationRequest):
    unsupported: ClassVar[Unsupported] = {
        "prompt_embeds": (),
        "suffix": ("",),
    }

    # The library checks a prompt's length first, and then its ids, off the event loop.
    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]]
    max_tokens: int | None = _DEFAULT_MAX_TOKENS
    logprobs: int | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None

    def prompts(self) -> list[RawPrompt]:
        given = self.prompt
        if not isinstance(given, str | list):
            raise RequestError("prompt must be text, a list of token ids, or a list of either.")
        is_single = isinstance(given, str) or not given or not isinstance(given[0], str | list)
        texts: Sequence[Any] = [given] if is_single else given
        if len(texts) * (self.n or 1) > _MAX_OUTPUTS:
            raise RequestError(f"The count of prompts times n is over the limit of {_MAX_OUTPUTS}.")
        return [RawPrompt(text, (), self.add_special_tokens is not False) for text in texts]

    def translate(self, service: Service) -> Envelope:
        service.check(self, needless=OF_TEMPLATE_AND_MEDIA)
        only_echoes = bool(self.echo) and self.max_tokens == 0
        scores_echo = self.logprobs if self.echo and self.prompt_logprobs is None else None
        params = self.sampling(
            logprobs=self.logprobs,
            prompt_logprobs=scores_echo,
            max_tokens=1 if only_echoes else None,
        )
        prompts = self.prompts()
        given = prompts if len(prompts) > 1 else prompts[0]
        bursts = service.stream(given, params, cache_salt=self.cache_salt)
        if only_echoes:
            bursts = _without_output(bursts, service)
        if self.echo:
            service.reply_memory.add(sum(len(prompt.text) for prompt in prompts) * (self.n or 1))

        @cache
        def echo(number: int) -> str:
            """Called only once the prompt has been accepted, so it fits the context."""
            if not self.echo:
                return ""
            text = prompts[number].text
            return text if isinstance(text, str) else service.detokenize(text)

        choices = _Choices(self, echo, service)
        return Envelope(service, self, bursts, "cmpl", "text_completion", choices.write)


@router.post("/v1/completions")
async def completions(body: CompletionRequest, service: ServiceParameter) -> Response:
    return await body.translate(service).send()


async def _without_output(bursts: Bursts, service: Service) -> Bursts:
    """The engine always writes a token. This takes it away again."""
    async with aclosing(bursts):
        async for pieces in bursts:
            service.usage.completion = 0
            yield [
                replace(
                    piece,
                    text="",
                    token_ids=[],
                    logprobs=None if piece.logprobs is None else [],
                    finish_reason="length",
                    stop_reason=None,
                )
                for piece in pieces
            ]


@dataclass
class _Progress:
    """How far one choice has been written."""

    echoed: int  # characters
    characters: int = 0  # after those
    # The log-probabilities of tokens whose text is held back, since it may begin a stop string.
    waiting: deque[TokenLogprob] = field(default_factory=deque)


class _Choices:
    """Writes the choices of one request, from whole replies or from pieces."""

    def __init__(
        self, body: CompletionRequest, echo: Callable[[int], str], service: Service
    ) -> None:
        self._body = body
        self._service = service
        self._echo = echo  # the text to put before the replies to the prompt with this number
        self._progress: dict[int, _Progress] = {}  # for each choice that has begun

    def write(self, reply: Reply) -> Iterator[Json]:
        is_first = reply.index not in self._progress
        echoed = self._echo(reply.index // (self._body.n or 1)) if is_first else ""
        if is_first:
            self._progress[reply.index] = _Progress(len(echoed))
        logprobs = None if reply.logprobs is None else self._logprobs(reply)
        if logprobs is not None and is_first and self._body.echo:
            of_prompt = self._echoed_logprobs(reply, len(echoed))
            logprobs = {key: of_prompt[key] + values for key, values in logprobs.items()}
        choice = {
            "index": reply.index,
            "text": echoed + reply.text,
            "logprobs": logprobs,
            "finish_reason": reply.finish_reason,
            "stop_reason": reply.stop_reason,
        }
        if self._body.prompt_logprobs is not None:
            choice["prompt_logprobs"] = prompt_scores(reply)
        yield choice

    def _echoed_logprobs(self, reply: Reply, characters: int) -> Json:
        """Nothing comes before the first token, so it has no probability."""
        first = self._service.detokenize(reply.prompt_token_ids[:1])
        entries = [entry for entry in reply.prompt_logprobs or () if entry]
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        lengths = [len(decoder.decode(entry.utf8)) for entry in entries]
        # From the end, since the tokenizer may have put a token before the text.
        offsets = [max(0, characters - after) for after in accumulate(reversed(lengths))]
        return {
            "tokens": [first, *map(_token, entries)],
            "text_offset": [0, *reversed(offsets)],
            "token_logprobs": [None, *(entry.logprob for entry in entries)],
            "top_logprobs": [None, *map(_top, entries)],
        }

    def _logprobs(self, reply: Reply) -> Json:
        """A token that a stop string cuts from the text has the text's end as its offset."""
        progress = self._progress[reply.index]
        progress.characters += len(reply.text)
        waiting = progress.waiting
        waiting.extend(reply.logprobs or ())
        entries = []
        while waiting and (reply.finish_reason or waiting[0].text_offset <= progress.characters):
            entries.append(waiting.popleft())
        return {
            "tokens": [_token(entry) for entry in entries],
            "text_offset": [
                progress.echoed + min(entry.text_offset, progress.characters) for entry in entries
            ],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [_top(entry) for entry in entries],
        }


def _top(entry: TokenLogprob) -> dict[str, float]:
    return {_token(each): each.logprob for each in (*entry.top, entry)}


def _token(entry: TokenLogprob) -> str:
    """Part of a character is spelled as OpenAI does, so that two such tokens stay two keys."""
    try:
        return entry.utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.utf8)
