"""Checks the tools that a request offers."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxmm.errors import RequestError
from jaxmm.params import PromptOptions

NAME = re.compile(r"[^\s<>\"\\]{1,256}")  # it must stand unescaped in every call format
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


class ToolUse(NamedTuple):
    declared: Sequence[Mapping[str, Any]]  # the tools that the chat template lists
    allowed: Mapping[str, Mapping[str, Any]]  # by name, the schema of each that may be called
    required: bool
    enforced: bool  # whether a grammar must hold calls to `allowed`
    parallel: bool


def parse_tools(options: PromptOptions) -> ToolUse | None:
    """How the request may use its tools, or None if no tool may be called."""
    declared = options.tools or []
    if not isinstance(declared, list | tuple):
        raise RequestError("tools must be a list.")
    functions = [_function(tool, f"tools[{index}]") for index, tool in enumerate(declared)]
    schemas = {}
    for function in functions:
        if function["name"] in schemas:
            raise RequestError("Two of the tools have the same name.")
        parameters = function.get("parameters") or _NO_PARAMETERS
        schemas[function["name"]] = {"type": "object", **parameters}

    choice = options.tool_choice or "auto"
    parallel = options.parallel_tool_calls
    match choice:
        case "none" | "auto" | "required":
            mode = choice
            names = list(schemas)
        case {"type": "function"}:
            mode = "required"
            names = [_function(choice, "tool_choice")["name"]]
            parallel = False
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as listed}}:
            names = [_function(tool, "Each of allowed_tools")["name"] for tool in listed]
        case _:
            raise RequestError("tool_choice is none, auto, required, a function or allowed_tools.")
    for name in names:
        if name not in schemas:
            raise RequestError(f"tool_choice names {name!r}, which is not among the tools.")
    if mode == "required" and not names:
        raise RequestError("tool_choice is required, but there are no tools.")
    if mode == "none" or not names:
        return None
    any_strict = any(function.get("strict") for function in functions)
    return ToolUse(
        declared=_listed(declared),
        allowed={name: schemas[name] for name in names},
        required=mode == "required",
        enforced=any_strict or len(names) < len(schemas),
        parallel=parallel,
    )


def _listed(tools: Sequence[Mapping[str, Any]]) -> Sequence[Mapping[str, Any]]:
    """A deferred tool is described in the messages. A template must list one, to explain calls."""
    return [tool for tool in tools if not tool["function"].get("defer_loading")] or tools


def _function(tool: Any, where: str) -> Mapping[str, Any]:
    match tool:
        case {"function": {"name": str(name)} as function} if NAME.fullmatch(name):
            if not isinstance(function.get("parameters"), Mapping | None):
                raise RequestError(f"{where}.function.parameters must be a JSON schema.")
            return function
    raise RequestError(
        f'{where} must be like {{"type": "function", "function": {{"name": "get_weather"}}}}, '
        "with no space, quote or angle bracket in the name."
    )
