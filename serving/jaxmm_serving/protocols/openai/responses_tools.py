"""The tools of /v1/responses as plain functions, which are all that chat templates know.

A tool in a namespace is named NAMESPACE__NAME, as in vLLM. A custom tool is a function whose one
parameter is its text.
"""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxmm.errors import RequestError
from jaxmm.reply import ToolCall
from jaxmm_serving.delivery import Json
from jaxmm_serving.options import log_left_out, log_once

_INPUT = "input"  # a custom tool's parameter
_LONGEST_NAMESPACE = 250  # each of its tools repeats it
_OWN_TYPES = ("function", "custom", "namespace")  # any other is hosted, or built into GPT models


class _Tool(NamedTuple):
    name: str
    namespace: str | None
    is_custom: bool
    function: Json


class ResponsesTools:
    def __init__(self, given: list[Any], added: list[Any]) -> None:
        """`added` are those of `additional_tools` items, which may define a tool anew."""
        listed = list(_each_tool(given, "tools"))
        self._tools = {tool.function["name"]: tool for tool in listed}
        if len(self._tools) < len(listed):
            raise RequestError("Two of the tools have the same name.")
        for tool in _each_tool(added, "additional_tools"):
            self._tools[tool.function["name"]] = tool
        log_left_out(tool["type"] for tool in given + added if tool["type"] not in _OWN_TYPES)

    def functions(self) -> list[Json]:
        return [{"type": "function", "function": tool.function} for tool in self._tools.values()]

    def choice(self, given: str | Json | None) -> Any:
        """`tool_choice` as the library takes it."""
        match given:
            case {"type": "allowed_tools", "mode": mode, "tools": list(listed)}:
                allowed = self._named_by(listed)
                if not allowed and mode == "auto":
                    return "none"
                if not allowed:
                    raise RequestError("tool_choice allows no tool that jaxmm can call.")
                return {"allowed_tools": {"mode": mode, "tools": allowed}}
            case {"type": "function" | "custom"}:
                return self._named_by([given])[0]
            case dict():
                raise RequestError(
                    f"tool_choice forces the tool {given.get('type')!r:.40}, but jaxmm runs no "
                    "hosted or built-in tool. It takes function and custom tools."
                )
        return given

    def item(self, call: ToolCall) -> Json:
        """A call as an item of the output."""
        tool = self._tools.get(call.name)
        item = {"call_id": call.id, "name": tool.name if tool else call.name}
        if tool and tool.namespace:
            item["namespace"] = tool.namespace
        if not (tool and tool.is_custom):
            return {"type": "function_call", **item, "arguments": call.arguments}
        text = json.loads(call.arguments).get(_INPUT, call.arguments)
        as_text = text if isinstance(text, str) else json.dumps(text, ensure_ascii=False)
        return {"type": "custom_tool_call", **item, "input": as_text}

    def _named_by(self, choices: list[Any]) -> list[Json]:
        """A choice may leave out the namespace of a tool whose name is unique."""
        counts = Counter(tool.name for tool in self._tools.values())
        unique = {tool.name: name for name, tool in self._tools.items() if counts[tool.name] == 1}
        names = []
        namespaces = set()
        for choice in choices:
            match choice:
                case {"type": "namespace", "name": str(namespace)}:
                    namespaces.add(namespace)
                case {"type": "function" | "custom", "name": str()}:
                    name = _full_name(choice["name"], choice.get("namespace"))
                    names.append(name if name in self._tools else unique.get(name, name))
                case {"type": str(kind)} if kind not in _OWN_TYPES:
                    pass
                case _:
                    raise RequestError("A tool in tool_choice has a type and a name.")
        names += [name for name, tool in self._tools.items() if tool.namespace in namespaces]
        return [{"type": "function", "function": {"name": name}} for name in names]


def earlier_call(item: Json) -> Json:
    """A `function_call` or `custom_tool_call` item, as a call in a chat's history."""
    is_custom = item["type"] == "custom_tool_call"
    function = {
        "name": _full_name(item["name"], item.get("namespace")),
        "arguments": {_INPUT: item["input"]} if is_custom else item["arguments"],
    }
    return {"id": item["call_id"], "type": "function", "function": function}


def _full_name(name: str, namespace: Any) -> str:
    return f"{namespace}__{name}" if namespace else name


def _each_tool(tools: list[Any], where: str) -> Iterator[_Tool]:
    for index, tool in enumerate(tools):
        place = f"{where}[{index}]"
        match tool:
            case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                if len(namespace) > _LONGEST_NAMESPACE:
                    raise RequestError(f"{place}.name is over {_LONGEST_NAMESPACE} characters.")
                for number, member in enumerate(members):
                    found = _tool(member, namespace, f"{place}.tools[{number}]")
                    if number == 0 and tool.get("description"):
                        about = f"About all the {namespace} tools: {tool['description']}"
                        _describe(found.function, about)
                    yield found
            case {"type": str(kind)} if kind not in _OWN_TYPES:
                pass
            case _:
                yield _tool(tool, None, place)


def _tool(tool: Any, namespace: str | None, where: str) -> _Tool:
    match tool:
        case {"type": "function" | "custom" as kind, "name": str(name)}:
            keys = "description", "parameters", "strict"
            function = {"name": _full_name(name, namespace)}
            function |= {key: tool[key] for key in keys if tool.get(key) is not None}
            if kind == "custom":
                _take_text(function, tool.get("format"), where)
            return _Tool(name, namespace, kind == "custom", function)
    raise RequestError(f"{where} is a function or custom tool with a name, or a namespace of them.")


def _take_text(function: Json, text_format: Any, where: str) -> None:
    """Gives a custom tool's function its parameter."""
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    match text_format:
        case None | {"type": "text"}:
            pass
        case {"type": "grammar", "syntax": "regex", "definition": str(regex)}:
            text["pattern"] = f"^(?:{regex.removeprefix('^')})$"
            function["strict"] = True
        case {"type": "grammar", "syntax": "lark", "definition": str(grammar)}:
            _describe(function, f"Its input must keep to this Lark grammar:\n{grammar}")
            notice = "A custom tool's Lark grammar is shown to the model, but is not enforced"
            log_once(notice, [function["name"]])
        case _:
            raise RequestError(f"{where}.format is text, or a grammar in lark or regex.")
    schema = {"type": "object", "properties": {_INPUT: text}, "required": [_INPUT]}
    function["parameters"] = {**schema, "additionalProperties": False}


def _describe(function: Json, more: str) -> None:
    function["description"] = f"{function.get('description', '')}\n\n{more}".lstrip()
