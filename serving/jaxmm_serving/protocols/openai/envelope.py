"""What surrounds the choices of an OpenAI reply: its opening fields, its usage and its events."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator

from fastapi import Response

from jaxmm.reply import Reply, join
from jaxmm_serving.delivery import Json, event, send_stream, send_whole
from jaxmm_serving.protocols.openai.fields import GenerationRequest, StreamOptions
from jaxmm_serving.service import Bursts, Service
from jaxmm_serving.usage import Usage


class Envelope:
    """A request that has been translated for the engine, and the way to write its reply."""

    def __init__(
        self,
        service: Service,
        request: GenerationRequest,
        bursts: Bursts,
        id_prefix: str,
        object_name: str,
        choices_of: Callable[[Reply], Iterable[Json]],  # a whole reply, or in a stream a piece
        extras_of: Callable[[Reply], Json] = lambda _: {},  # the first choice of a whole reply
    ) -> None:
        self.bursts = bursts
        self._service = service
        self._request = request
        self._choices_of = choices_of
        self._extras_of = extras_of
        self._head = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": object_name,
            "created": int(time.time()),
            "model": service.model_name,
        }

    def whole(self, replies: list[Reply]) -> Json:
        choices = [choice for reply in replies for choice in self._choices_of(reply)]
        usage = self._service.usage.to_dict()
        return {**self._head, "choices": choices, "usage": usage, **self._extras_of(replies[0])}

    async def send(self) -> Response:
        """In a stream, pieces of one choice that are written together become one event."""
        request = self._request
        if not request.stream:
            return await send_whole(self._service, self.bursts, self.whole)
        wanted = request.stream_options or StreamOptions()
        choices_per_prompt = request.n or 1
        usage = self._service.usage
        usage_sent = Usage()  # it falls behind the other while the reader does

        def write(pieces: list[Reply]) -> Iterator[str]:
            for piece in pieces if len(pieces) == 1 else join(pieces):
                extra: Json = {"usage": None} if wanted.include_usage else {}
                if wanted.include_usage and wanted.continuous_usage_stats:
                    usage_sent.add([piece], choices_per_prompt)
                    extra["usage"] = usage_sent.to_dict()
                for choice in self._choices_of(piece):
                    yield event({**self._head, "choices": [choice], **extra})

        def ending() -> Iterator[str]:
            if wanted.include_usage:
                yield event({**self._head, "choices": [], "usage": usage.to_dict()})

        return await send_stream(self._service, self.bursts, write, ending, "data: [DONE]\n\n")
