"""Tool calls whose body is tags, as Qwen3.5 writes them. Its chat template has the prompt.

<tool_call>
<function=f>
<parameter=x>
1
</parameter>
</function>
</tool_call>
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxmm.chat import lark
from jaxmm.chat.formats.calls import CallBody, CallFormat, UnfinishedCallError
from jaxmm.chat.formats.xml_schemas import (
    VALUE_END,
    check_enforceable,
    parameter_schemas,
    read_value,
    value_rules,
)
from jaxmm.chat.tools import ToolUse

_FUNCTION_TAG = re.compile(r"\s*<function=([^>\n]+)>\s*")
_FUNCTION_END = "</function>"
_PARAMETER_TAG = re.compile(r"<parameter=([^<>\n]*)>")
_PARAMETER_END = "</parameter>"
_ENFORCED_PARAMETER = re.compile(rf"{_PARAMETER_TAG.pattern}\n(.*?){VALUE_END}", re.DOTALL)
_CALL_MARK = re.compile(rf"{CallFormat.opening}\s*<function=|{CallFormat.closing}")


class _Parameter(NamedTuple):
    key: str
    text: str  # from its opening tag to the next parameter's, with its closing tag if it has one


class XmlCalls(CallFormat):
    body_start = "<function="

    def read_body(self, body: str, tools: ToolUse) -> CallBody:
        function = _FUNCTION_TAG.match(body)
        if not function:
            raise ValueError("The call has no function.")
        name = function[1]
        inside = body[function.end() :].rstrip()
        if inside != _FUNCTION_END and not _PARAMETER_TAG.match(inside):
            raise ValueError("The function begins with text that is no parameter.")
        schemas = parameter_schemas(tools.allowed.get(name, {}))
        if tools.required or tools.enforced:
            return CallBody([(name, _read_as_enforced(inside, schemas))])
        if _ends_in_another_call(inside) or not inside.endswith(_FUNCTION_END):
            raise UnfinishedCallError

        parameters = _split_at_closed_tags(inside.removesuffix(_FUNCTION_END))
        parameters = _split_at_unclosed_tags(parameters, schemas)
        arguments = {}
        for key, text in parameters:
            arguments[key] = read_value(_value_text(text), schemas.get(key, {}))
        mended = bool(parameters) and not _is_closed(parameters[-1].text)
        return CallBody([(name, arguments)], mended)

    def body_rules(
        self, rule: str, name: str, schema: Mapping[str, Any], marks: lark.Marks
    ) -> list[str]:
        check_enforceable(name, schema)
        rules = []
        sequence = [lark.literal(f"<function={name}>\n")]
        for index, (key, parameter_schema) in enumerate(parameter_schemas(schema).items()):
            parameter_rule = f"{rule}_{index}"
            tag = lark.literal(f"<parameter={key}>\n")
            optional = "" if key in schema.get("required", ()) else "?"
            sequence.append(f"({tag} {parameter_rule}){optional}")
            rules += value_rules(parameter_rule, parameter_schema)
        rules.append(f'{rule}: {" ".join(sequence)} "</function>"')
        return rules


def _read_as_enforced(text: str, schemas: Mapping[str, Any]) -> dict[str, Any]:
    """Each value ends exactly where the grammar ended it, whatever other tags it holds."""
    arguments = {}
    end = 0
    while parameter := _ENFORCED_PARAMETER.match(text, end):
        key, value = parameter.groups()
        arguments[key] = read_value(value, schemas.get(key, {}))
        end = parameter.end()
    if text[end:] != _FUNCTION_END:
        raise UnfinishedCallError
    return arguments


def _ends_in_another_call(text: str) -> bool:
    """Whether a later call is still open. A value may quote one, or this call was abandoned.

    It raises ValueError if this call was closed, well or badly, before another began.
    """
    depth = 0
    was_closed = False
    for mark in _CALL_MARK.findall(text):
        if mark != CallFormat.closing:
            if was_closed:
                raise ValueError("Another call follows this one's closing mark.")
            depth += 1
        elif depth:
            depth -= 1
        else:
            was_closed = True
    return depth > 0


def _is_closed(text: str) -> bool:
    return text.rstrip().endswith(_PARAMETER_END)


def _split_at_closed_tags(text: str) -> list[_Parameter]:
    """A closing tag ends a value only if an opening tag follows. Any other is part of the value."""
    tags: list[re.Match[str]] = []
    previous_end = 0
    for tag in _PARAMETER_TAG.finditer(text):
        if not tags or _is_closed(text[previous_end : tag.start()]):
            tags.append(tag)
        previous_end = tag.end()
    ends = [tag.start() for tag in tags[1:]] + [len(text)]
    return [_Parameter(tag[1], text[tag.end() : end]) for tag, end in zip(tags, ends, strict=False)]


def _split_at_unclosed_tags(
    parameters: list[_Parameter], schemas: Mapping[str, Any]
) -> list[_Parameter]:
    """Recovers each parameter that follows a value whose closing tag the model left out.

    An opening tag inside a value begins a parameter if the tool has that parameter, the call does
    not give it elsewhere, the tag stands where one would, and the value does not also close it.
    """
    given = {parameter.key for parameter in parameters}
    found = []
    for key, text in parameters:
        unclosed = text.rstrip().removesuffix(_PARAMETER_END)
        start = 0
        for tag in _PARAMETER_TAG.finditer(text, unclosed.rfind(_PARAMETER_END) + 1):
            is_missing = tag[1] not in given and (tag[1] in schemas or not schemas)
            on_own_lines = text.startswith("\n", start)
            if is_missing and (text[tag.start() - 1] == "\n" or not on_own_lines):
                found.append(_Parameter(key, text[start : tag.start()]))
                key = tag[1]
                start = tag.end()
                given.add(key)
        found.append(_Parameter(key, text[start:]))
    return found


def _value_text(text: str) -> str:
    if _is_closed(text):
        text = text.rstrip().removesuffix(_PARAMETER_END)
    elif f"\n{_PARAMETER_END}" in text:  # either stray text follows it, or the value goes on
        raise UnfinishedCallError
    return text.removeprefix("\n").removesuffix("\n")
