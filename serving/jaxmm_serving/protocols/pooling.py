"""OpenAI's /v1/embeddings, and vLLM's routes that rerank and score."""

import base64
import time
import uuid
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field, NonNegativeInt, SkipValidation

from jaxmm.errors import RequestError
from jaxmm.intake.pooling_call import embedding_call, scoring_call
from jaxmm.intake.pooling_inputs import listed
from jaxmm.params import PoolingParams, PromptOptions
from jaxmm.reply import Reply
from jaxmm_serving.body import ModelBody, Unsupported
from jaxmm_serving.delivery import Json, send_whole
from jaxmm_serving.options import body_fields
from jaxmm_serving.parsing import JsonRoute
from jaxmm_serving.service import Bursts, Service, ServiceParameter

router = APIRouter(route_class=JsonRoute)

_MAX_INPUTS = 2048  # as at OpenAI

PoolingFields: Any = body_fields(PoolingParams)
PromptFields: Any = body_fields(
    PromptOptions,
    only=(
        *("max_image_tokens", "mm_processor_kwargs", "media_io_kwargs"),
        *("chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
    ),
)
# The library checks an input's length first, and then its form.
type TextOrParts = str | dict[str, Any]
type Inputs = SkipValidation[TextOrParts | list[TextOrParts]]


class Translated(NamedTuple):
    """A request that is on its way to the engine, and the way to write its reply."""

    bursts: Bursts
    whole: Callable[[list[Reply]], Json]


class _PoolingRequest(ModelBody, PoolingFields, PromptFields):
    unsupported: ClassVar[Unsupported] = {
        "activation": (True,),
        "normalize": (True,),
        "softmax": (True,),
        "truncation_side": ("right",),
        "max_tokens_per_doc": (0,),
        "max_tokens_per_query": (0,),
    }

    cache_salt: str | None = None

    def params(self) -> PoolingParams:
        return PoolingParams(**self.given(*PoolingFields.model_fields))

    def options(self) -> dict[str, Any]:
        return self.given("cache_salt", *PromptFields.model_fields)


class EmbeddingRequest(_PoolingRequest):
    unsupported: ClassVar[Unsupported] = {
        **_PoolingRequest.unsupported,
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    input: SkipValidation[TextOrParts | list[int] | list[TextOrParts] | list[list[int]] | None] = (
        None
    )
    messages: list[dict[str, Any]] | list[list[dict[str, Any]]] | None = None
    encoding_format: Literal["float", "base64"] | None = None

    def translate(self, service: Service) -> Translated:
        service.check(self)
        if (self.input is None) == (self.messages is None):
            raise RequestError("Give either input or messages.")
        name = "input" if self.messages is None else "messages"
        inputs = _counted(name, getattr(self, name))
        call = embedding_call(service.pooling, inputs, self.params(), self.options())

        def whole(replies: list[Reply]) -> Json:
            data = [
                {"index": index, "object": "embedding", "embedding": self._encoded(each.embedding)}
                for index, each in enumerate(call.results(replies))
            ]
            return _list_of("embd", data, service)

        return Translated(service.pool(call), whole)

    def _encoded(self, values: list[float]) -> list[float] | str:
        if self.encoding_format == "base64":
            return base64.b64encode(np.array(values, "<f4").tobytes()).decode()
        return values


class ScoreRequest(_PoolingRequest):
    queries: Inputs = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Inputs = Field(
        validation_alias=AliasChoices("documents", "text_2", "data_2", "items")
    )
    encoding_format: Literal["float"] | None = None


class RerankRequest(_PoolingRequest):
    query: TextOrParts
    documents: Inputs
    top_n: NonNegativeInt | None = None  # 0 is all
    return_documents: bool | None = None


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingRequest, service: ServiceParameter) -> Response:
    return await send_whole(service, *body.translate(service))


@router.post("/score")
@router.post("/v1/score")
async def score(body: ScoreRequest, service: ServiceParameter) -> Response:
    service.check(body)
    queries = _counted("queries", body.queries)
    documents = _counted("documents", body.documents)
    call = scoring_call(service.pooling, queries, documents, body.params(), body.options())

    def whole(replies: list[Reply]) -> Json:
        scores = enumerate(call.results(replies))
        data = [{"index": at, "object": "score", "score": each.score} for at, each in scores]
        return _list_of("score", data, service)

    return await send_whole(service, service.pool(call), whole)


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(body: RerankRequest, service: ServiceParameter) -> Response:
    service.check(body)
    documents = _counted("documents", body.documents)
    call = scoring_call(service.pooling, [body.query], documents, body.params(), body.options())

    def whole(replies: list[Reply]) -> Json:
        scores = [each.score for each in call.results(replies)]
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
        results = []
        for index in best_first[: body.top_n or None]:
            result: Json = {"index": index, "relevance_score": scores[index]}
            if body.return_documents is not False:
                result["document"] = _document(documents[index])
            results.append(result)
        return {**_about("rerank", service), "results": results}

    return await send_whole(service, service.pool(call), whole)


def _counted(name: str, given: Any) -> list[Any]:
    inputs = listed(given)
    if not 1 <= len(inputs) <= _MAX_INPUTS:
        raise RequestError(f"{name} has {len(inputs):,} items, and takes 1 to {_MAX_INPUTS:,}.")
    return inputs


def _document(given: TextOrParts) -> Json:
    if isinstance(given, str):
        return {"text": given, "multi_modal": None}
    return {"text": None, "multi_modal": given["content"]} if "content" in given else given


def _about(id_prefix: str, service: Service) -> Json:
    usage = service.usage.to_dict()
    del usage["completion_tokens_details"]
    return {"id": f"{id_prefix}-{uuid.uuid4().hex}", "model": service.model_name, "usage": usage}


def _list_of(id_prefix: str, data: list[Json], service: Service) -> Json:
    about = _about(id_prefix, service)
    return {**about, "object": "list", "created": int(time.time()), "data": data}
