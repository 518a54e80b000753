"""A call of `embed` or `score`: its prompts, and the results that their replies make."""

from collections.abc import Callable, Mapping, Sized
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxmm.chat.messages import Messages
from jaxmm.errors import RequestError
from jaxmm.intake.pooling_inputs import embedding_prompts, listed, pair_prompt, scored_pairs
from jaxmm.model_files.pooling import Pooling
from jaxmm.params import PoolingParams, RawPrompt
from jaxmm.reply import Embedding, Reply, Score


class PoolingCall[Result](NamedTuple):
    prompts: list[Messages | RawPrompt]
    names: list[str]  # of the prompts, for errors
    params: PoolingParams
    options: Mapping[str, Any]  # the keywords of `PromptOptions`
    results: Callable[[list[Reply]], list[Result]]


def embedding_call(
    pooling: Pooling | None, inputs: Any, params: PoolingParams, options: Mapping[str, Any]
) -> PoolingCall[Embedding]:
    pooling = _required(pooling)
    if pooling.task == "score":
        raise RequestError("This model is a reranker. It scores pairs, and gives no embeddings.")

    def results(replies: list[Reply]) -> list[Embedding]:
        return [Embedding(_values(each).tolist(), *_usage(each)) for each in replies]

    prompts = embedding_prompts(pooling, inputs, _with_instruction(params, options))
    names = _names("input", prompts)
    return PoolingCall(prompts, names, params, _with_defaults(pooling, options), results)


def scoring_call(
    pooling: Pooling | None,
    queries: Any,
    documents: Any,
    params: PoolingParams,
    options: Mapping[str, Any],
) -> PoolingCall[Score]:
    pooling = _required(pooling)
    pairs = scored_pairs(queries, documents)
    params = _with_instruction(params, options)
    options = _with_defaults(pooling, options)
    if pooling.task == "embed":
        return _by_cosine(pooling, listed(queries), listed(documents), params, options)

    def results(replies: list[Reply]) -> list[Score]:
        return [Score(float(_values(each)[0]), *_usage(each)) for each in replies]

    prompts = [pair_prompt(pooling, query, document, params) for query, document in pairs]
    return PoolingCall(list(prompts), _names("pair", pairs), params, options, results)


def _by_cosine(
    pooling: Pooling,
    queries: list[Any],
    documents: list[Any],
    params: PoolingParams,
    options: Mapping[str, Any],
) -> PoolingCall[Score]:
    """An embedder's scores. An instruction is for the queries."""

    def results(replies: list[Reply]) -> list[Score]:
        pairs = scored_pairs(replies[: len(queries)], replies[len(queries) :])
        return [Score(float(_values(one) @ _values(other)), *_usage(other)) for one, other in pairs]

    both = embedding_prompts(pooling, queries, params, "query")
    both += embedding_prompts(pooling, documents, PoolingParams(), "document")
    normalised = replace(params, use_activation=True)
    names = _names("query", queries) + _names("document", documents)
    return PoolingCall(both if documents else [], names, normalised, options, results)


def _names(noun: str, items: Sized) -> list[str]:
    return [f"{noun} {number}" for number in range(len(items))]


def _required(pooling: Pooling | None) -> Pooling:
    if pooling is None:
        raise RequestError(
            "This model generates text, so it neither embeds nor reranks. Use a model that was "
            "trained for that, or start this one with --runner pooling."
        )
    return pooling


def _with_instruction(params: PoolingParams, options: Mapping[str, Any]) -> PoolingParams:
    """vLLM's users give it as a variable of the template."""
    variables = options.get("chat_template_kwargs")
    if isinstance(variables, Mapping) and params.instruction is None:
        return replace(params, instruction=variables.get("instruction"))
    return params


def _with_defaults(pooling: Pooling, options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    return {"add_generation_prompt": pooling.opens_reply, **given}


def _values(reply: Reply) -> np.ndarray:
    assert reply.pooled is not None
    return reply.pooled


def _usage(reply: Reply) -> tuple[int, int, Any]:
    return reply.prompt_tokens, reply.cached_tokens, reply.prompt_token_ids
