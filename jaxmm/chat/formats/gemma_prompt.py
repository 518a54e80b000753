"""Gets a whole conversation through Gemma 4's chat template, which loses or misplaces some parts.

Those parts go in behind a secret word, which `finished` takes out of the prompt again.
"""

import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from jaxmm.chat.call_ids import with_short_ids
from jaxmm.chat.formats.gemma_marks import CALL_END, CALL_START, QUOTE, RESULT_END, RESULT_START
from jaxmm.chat.ordering import Turn, with_runs_joined
from jaxmm.errors import RequestError

_SECRET = secrets.token_hex(16)
# The template's first version leaves out a parameter that has one of these names.
_HIDDEN_NAMES = {"description", "type", "properties", "required", "nullable"}
_NAME_END = f"\0{_SECRET}"  # a name that ends so keeps its place in the alphabet
_TEXT_CALL = re.compile(
    re.escape(f"{CALL_START}call:{_SECRET}{{text:{QUOTE}")
    + "(.*?)"
    + re.escape(f"{QUOTE}}}{CALL_END}"),
    re.DOTALL,
)


def tool_to_show(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    function = tool["function"]
    if not function.get("parameters"):
        return tool
    return {**tool, "function": {**function, "parameters": _with_names(function["parameters"])}}


def turns_to_show(turns: list[Turn]) -> list[Turn]:
    """The template shows a result only right after calls, and finds its function's name by id."""
    shown: list[Turn] = []
    names: dict[str, str] = {}  # by the id of a call
    # Between two messages of the model it would end the turn, and open no other.
    for turn in with_short_ids(with_runs_joined(turns, "assistant")):
        if "tool_calls" in turn:
            names |= {call["id"]: call["function"]["name"] for call in turn["tool_calls"]}
            turn = _with_text_first(turn)
        elif turn["role"] == "tool":
            if not shown or not (shown[-1]["role"] == "tool" or "tool_calls" in shown[-1]):
                has_opened = shown and shown[-1]["role"] == "assistant"
                before = shown.pop() if has_opened else {"role": "assistant", "content": []}
                shown.append(_with_text_first(before))
            if turn["tool_call_id"] in names:
                turn = {**turn, "name": names[turn["tool_call_id"]]}
        shown.append(turn)
    return shown


def finished(prompt: str, placeholders: Collection[str]) -> str:
    """A result's media go after it, where the newer template puts them."""
    prompt = _TEXT_CALL.sub(r"\1", prompt).replace(_NAME_END, "")
    if not placeholders:
        return prompt
    media = re.compile("|".join(map(re.escape, placeholders)))
    *stretches, rest = prompt.split(RESULT_END)
    pieces = []
    for stretch in stretches:
        before, mark, result = stretch.rpartition(RESULT_START)
        pieces += [before, mark, media.sub("", result), RESULT_END, *media.findall(result)]
    return "".join([*pieces, rest])


def _with_text_first(turn: Turn) -> Turn:
    """The turn with its text as a first call, so that it stands where the model wrote it.

    The template would put it after the results and end the turn, with none open for the reply.
    """
    if any(part["type"] != "text" for part in turn["content"]):
        raise RequestError(
            "This model's chat template cannot show media in a message that has tool calls or "
            "that a tool's result follows. Put them in a user's message or in the result."
        )
    text = "".join(part["text"] for part in turn["content"]).strip()
    function = {"name": _SECRET, "arguments": {"text": text}}
    call = {"id": _SECRET, "type": "function", "function": function}
    return {**turn, "content": [], "tool_calls": [call, *turn.get("tool_calls", ())]}


def _with_names(schema: Any) -> Any:
    """The schema, with no parameter that the template would take for a keyword."""
    if not isinstance(schema, Mapping):
        return schema
    shown = dict(schema)
    if "items" in schema:
        shown["items"] = _with_names(schema["items"])
    if isinstance(schema.get("properties"), Mapping):
        shown["properties"] = {
            name + _NAME_END if name in _HIDDEN_NAMES else name: _with_names(inner)
            for name, inner in schema["properties"].items()
        }
    return shown
