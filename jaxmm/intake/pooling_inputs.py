"""Turns what a caller wants embedded or scored into prompts, as the model's authors would."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from PIL.Image import Image

from jaxmm.chat.messages import Messages, Placed
from jaxmm.errors import RequestError
from jaxmm.intake.truncation import InstructedText
from jaxmm.intake.vllm_prompts import raw_prompts
from jaxmm.model_files.pooling import Pooling
from jaxmm.params import PoolingParams, RawPrompt

_KEYS = ("video", "image", "file", "audio", "text")  # in the order of Qwen's own code


def embedding_prompts(
    pooling: Pooling, inputs: Any, params: PoolingParams, role: str = ""
) -> list[Messages | RawPrompt]:
    """The checkpoint may have an instruction for their `role`, such as query."""
    is_asked = params.instruction is not None or params.prompt_name is not None
    instruction = (not is_asked and pooling.prompts.get(role)) or _instruction(pooling, params)
    return [
        _embedding_prompt(pooling, each, role or "input", instruction, is_asked)
        for each in listed(inputs)
    ]


def scored_pairs(queries: Any, documents: Any) -> list[tuple[Any, Any]]:
    """One query goes with every document, and several go with one each."""
    queries, documents = listed(queries), listed(documents)
    if len(queries) not in (1, len(documents)):
        raise RequestError(
            f"There are {len(queries):,} queries for {len(documents):,} documents. Give one query, "
            "or one for each document."
        )
    return list(zip(queries * len(documents), documents, strict=False))


def pair_prompt(pooling: Pooling, query: Any, document: Any, params: PoolingParams) -> Messages:
    """Its last two messages are the query and the document. The builder gives them their roles."""
    instruction = _system(_instruction(pooling, params))
    return [*instruction, _user("query", query), _user("document", document)]


def listed(inputs: Any) -> list[Any]:
    """One input may stand alone, even if it is itself a list."""
    is_one = not isinstance(inputs, list | tuple) or _is_messages(inputs) or _is_ids(inputs)
    return [inputs] if is_one else list(inputs)


def _embedding_prompt(
    pooling: Pooling, given: Any, where: str, instruction: str, is_asked: bool
) -> Messages | RawPrompt:
    is_vllms = isinstance(given, Mapping) and bool(given.keys() & {"prompt", "prompt_token_ids"})
    if is_vllms or _is_ids(given) or isinstance(given, RawPrompt):
        [raw], options = raw_prompts([given])
        if options:
            raise RequestError(f"Give {min(options)} as a keyword of the call.")
        if is_asked:
            raise RequestError("A raw prompt is taken as it is, so it takes no instruction.")
        return raw
    if isinstance(given, str) and not pooling.uses_template:
        return InstructedText(instruction + given, instruction=instruction)
    messages = given if _is_messages(given) else [_user(where, given)]
    has_own = messages[0].get("role") in ("system", "developer")
    if has_own and is_asked:
        raise RequestError("The system message is the instruction. Give only one of the two.")
    return list(messages) if has_own else [*_system(instruction), *messages]


def _instruction(pooling: Pooling, params: PoolingParams) -> str:
    if params.instruction is not None:
        return params.instruction
    if params.prompt_name is None:
        return pooling.default_instruction
    if params.prompt_name not in pooling.prompts:
        known = ", ".join(pooling.prompts) or "none"
        raise RequestError(f"prompt_name is {params.prompt_name!r:.40}. This model has: {known}.")
    return pooling.prompts[params.prompt_name]


def _system(instruction: str) -> list[Placed]:
    turn = Placed("instruction", {"role": "system", "content": instruction})
    return [turn] if instruction else []


def _user(where: str, given: Any) -> Placed:
    return Placed(where, {"role": "user", "content": _content(where, given)})


def _content(where: str, given: Any) -> Any:
    """A message's content, which is checked when the message is."""
    if isinstance(given, str):
        return given
    if isinstance(given, Image):
        given = {"image": given}
    if isinstance(given, Mapping) and given.keys() == {"content"}:
        return given["content"]
    if not isinstance(given, Mapping) or not given or given.keys() - set(_KEYS):
        raise RequestError(
            f"An input is text, an object with content, or an object with any of "
            f"{', '.join(_KEYS)}. It cannot be {given!r:.60}."
        )
    parts = []
    for kind in _KEYS:
        value = given.get(kind)
        # A video's list is its frames.
        for each in value if isinstance(value, list) and kind != "video" else [value]:
            if each is not None:
                parts.append(Placed(f"{where}.{kind}", {"type": kind, kind: each}))
    return parts


def _is_messages(given: Any) -> bool:
    return isinstance(_first(given), Mapping) and "role" in given[0]


def _is_ids(given: Any) -> bool:
    return isinstance(_first(given), Integral)


def _first(given: Sequence[Any] | Any) -> Any:
    return given[0] if isinstance(given, list | tuple) and given else None
