"""The tools of a request in Anthropic's shape, as its messages load, add and remove them.

A tool that comes midway is described where it comes, and not in the list at the prompt's start. So
the prefix cache keeps all that came before it.
"""

import json
from typing import Any

from jaxmm.errors import RequestError
from jaxmm_serving.delivery import Json
from jaxmm_serving.options import log_left_out

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class MessagesTools:
    def __init__(self, given: list[Json]) -> None:
        self._functions: dict[str, Json] = {}  # by name
        self._hosted: dict[str, str] = {}  # their types, by name
        self._deferred: set[str] = set()  # not to be listed at the start
        self._described: set[str] = set()  # in the messages
        self._removed: set[str] = set()
        for index, tool in enumerate(given):
            count = len(self._functions)
            name = self._define(tool, f"tools[{index}]")
            if name in self._functions and len(self._functions) == count:
                raise RequestError("Two of the tools have the same name.")

    def text_of(self, block: Json, where: str) -> str:
        """Takes a block that changes the tools, and gives what to tell the model."""
        match block:
            case {"type": "tool_removal", "tool": {"name": str(name)}}:
                self._removed.add(name)
                return f"The tool {name} can no longer be called.\n"
            case {"type": "tool_addition", "tool": {"definition": dict(tool)}}:
                name = self._define({"defer_loading": True, **tool}, where)
                self._described.discard(name)
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                pass
            case {"type": "tool_reference", "tool_name": str(name)}:
                pass
            case _:
                raise RequestError(f"{where} must name or define one tool.")
        if name not in self._functions:  # its client has dropped it since, or it is hosted
            return f"The tool {name} cannot be called.\n"
        self._removed.discard(name)
        if name in self._described:  # or many short references could make a huge prompt
            return f"The tool {name} can be called, as described above.\n"
        self._described.add(name)
        definition = json.dumps(self._functions[name], ensure_ascii=False)
        return f"This tool can now be called: {definition}\n"

    def options(self, choice: Json) -> Json:
        """The library's keywords. Call it once the messages have been read."""
        log_left_out(self._hosted.values())
        # No message could load a deferred tool if the search for it is a hosted tool.
        lacks_search = any(kind.startswith("tool_search") for kind in self._hosted.values())
        tools = []
        for name, function in self._functions.items():
            if name in self._removed:
                continue
            if name in self._deferred and name in self._described:
                tools.append({"type": "function", "function": {**function, "defer_loading": True}})
            elif name not in self._deferred or lacks_search or name == choice.get("name"):
                tools.append({"type": "function", "function": function})
        return {
            "tools": tools,
            "tool_choice": self._choice(choice),
            "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
        }

    def _define(self, tool: Json, where: str) -> str:
        kind = tool.get("type")
        if kind == "function":  # or it would be left out, as a hosted one is
            raise RequestError(
                f"{where} has OpenAI's type, function. Give it a name and an input_schema, and no "
                "type."
            )
        if isinstance(kind, str) and kind != "custom":
            name = str(tool.get("name", kind))
            self._hosted[name] = kind
            return name
        if not isinstance(tool.get("name"), str):
            raise RequestError(f"{where} must have a name.")
        function: Json = {
            key: tool[key] for key in ("name", "description", "strict") if key in tool
        }
        if examples := tool.get("input_examples"):
            more = f"Examples of its input: {json.dumps(examples, ensure_ascii=False)}"
            function["description"] = f"{function.get('description', '')}\n\n{more}".lstrip()
        function["parameters"] = tool.get("input_schema")
        if tool.get("defer_loading"):
            self._deferred.add(tool["name"])
        self._functions[tool["name"]] = function
        return str(tool["name"])

    def _choice(self, given: Json) -> Any:
        match given:
            case {"type": "tool", "name": str(name)} if name in self._hosted:
                raise RequestError(
                    f"tool_choice forces the hosted tool {self._hosted[name]!r:.40}. jaxmm takes "
                    "only your own tools, with an input_schema."
                )
            case {"type": "tool", "name": name}:
                return {"type": "function", "function": {"name": name}}
            case {"type": str(kind)} if kind in _CHOICES:
                return _CHOICES[kind]
        raise RequestError("tool_choice.type is auto, any, none, or tool with a name.")
