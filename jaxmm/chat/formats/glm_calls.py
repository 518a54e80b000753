"""Tool calls whose body is a name and pairs of tags, as GLM-4.5V and GLM-4.6V write them.

<tool_call>f
<arg_key>x</arg_key>
<arg_value>1</arg_value>
</tool_call>
"""

import re
from collections.abc import Mapping
from typing import Any

from jaxmm.chat import lark
from jaxmm.chat.formats.calls import (
    CallBody,
    CallFormat,
    UnfinishedCallError,
    after_space,
    read_json,
)
from jaxmm.chat.formats.xml_schemas import (
    bare_values,
    check_enforceable,
    is_bare,
    parameter_schemas,
    read_value,
)
from jaxmm.chat.tools import NAME, ToolUse

TURN_MARKS = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")

_KEY_START = "<arg_key>"
_KEY_END = "</arg_key>"
_VALUE_START = "<arg_value>"
_VALUE_END = "</arg_value>"
_NAME = re.compile(rf"\s*({NAME.pattern})\s*")
# Models sometimes leave out a value's opening tag.
_KEY = re.compile(rf"{_KEY_START}([^<>\n]*){_KEY_END}(?:\s*{_VALUE_START}|\n)?")
_IN_VALUE = re.compile(
    rf"(?P<opens>{CallFormat.opening}\s*{NAME.pattern}\s*(?={_KEY_START}|{CallFormat.closing}))"
    rf"|(?P<closes>{CallFormat.closing})"
    rf"|{_VALUE_END}(?=\s*(?:{_KEY_START}|\Z))"
)


class GlmCalls(CallFormat):
    inner_marks = (_KEY_START, _KEY_END, _VALUE_START, _VALUE_END)
    body_shows_its_end = False

    def may_begin(self, text: str) -> bool:
        name = _NAME.match(text)
        if not name:
            return not text.strip()
        followers = (_KEY_START, self.closing)
        return any(each.startswith(text[name.end() : name.end() + len(each)]) for each in followers)

    def read_body(self, body: str, tools: ToolUse) -> CallBody:
        name = _NAME.match(body)
        if not name:
            raise ValueError("The call has no name.")
        schemas = parameter_schemas(tools.allowed.get(name[1], {}))
        texts: dict[str, str] = {}
        place = name.end()
        while place < len(body):
            tag = _KEY.match(body, place)
            if not tag:
                raise ValueError("The call has text that is no argument.")
            key = tag[1].strip()
            if tools.required or tools.enforced:
                end = _enforced_end(body, tag.end(), schemas.get(key, {}))
                texts[key] = body[tag.end() : end]
            else:
                end = _free_end(body, tag.end())
                texts |= _split_at_unclosed_tags(key, body[tag.end() : end], schemas)
            place = after_space(body, end + len(_VALUE_END))
        if not texts and name[1] not in tools.allowed:
            raise ValueError("One word after the mark is prose, unless it names a tool.")
        arguments = {key: read_value(text, schemas.get(key, {})) for key, text in texts.items()}
        return CallBody([(name[1], arguments)])

    def calls_rules(self, marks: lark.Marks, *, parallel: bool) -> list[str]:
        more = f'("\\n" {marks.rule(self.opening)} call)*' if parallel else ""
        return [f"calls: call {more}", f"call: function {marks.rule(self.closing)}"]

    def body_rules(
        self, rule: str, name: str, schema: Mapping[str, Any], marks: lark.Marks
    ) -> list[str]:
        check_enforceable(name, schema)
        key_start, key_end, value_start = map(marks.rule, (_KEY_START, _KEY_END, _VALUE_START))
        rules = []
        sequence = [lark.literal(f"{name}\n")]
        for index, (key, parameter_schema) in enumerate(parameter_schemas(schema).items()):
            value = f"{rule}_{index}"
            tags = f'{key_start} {lark.literal(key)} {key_end} "\\n" {value_start}'
            optional = "" if key in schema.get("required", ()) else "?"
            sequence.append(f'({tags} {value} "\\n"){optional}')
            rules += _value_rules(value, parameter_schema, marks)
        return [*rules, f"{rule}: {' '.join(sequence)}"]


def _value_rules(rule: str, schema: Mapping[str, Any], marks: lark.Marks) -> list[str]:
    """Lark rules that define `rule` as a value and its closing tag."""
    end = marks.rule(_VALUE_END)
    if not is_bare(schema):
        return [f"{rule}: {lark.json_value(schema)} {end}"]
    # The tag's text would end the value for its reader, even where the tag is a token.
    text = f"({bare_values(schema)}) & ~{lark.regex(f'(?s:.*){_VALUE_END}(?s:.*)')}"
    if marks.is_token(_VALUE_END):
        return [f"{rule}: {rule.upper()} {end}", f"{rule.upper()}: {text}"]
    return [f"{rule}[lazy]: ({text}) {end}"]


def _enforced_end(body: str, start: int, schema: Mapping[str, Any]) -> int:
    """Where the grammar ended a value. A string in JSON may hold the closing tag."""
    end = body.find(_VALUE_END, start if is_bare(schema) else read_json(body, start)[1])
    if end < 0:
        raise UnfinishedCallError
    return end


def _free_end(body: str, start: int) -> int:
    """A closing tag ends a value if a key or the call's end follows, but not in a quoted call."""
    depth = 0
    for mark in _IN_VALUE.finditer(body, start):
        if mark["opens"]:
            depth += 1
        elif mark["closes"]:
            depth = max(depth - 1, 0)
        elif not depth:
            return mark.start()
    raise UnfinishedCallError


def _split_at_unclosed_tags(key: str, text: str, schemas: Mapping[str, Any]) -> dict[str, str]:
    """Recovers each argument that follows a value whose closing tag the model left out.

    A key inside a value begins an argument if the tool has it, and the value does not close it.
    """
    texts: dict[str, str] = {}
    start = 0
    for tag in _KEY.finditer(text, text.rfind(_VALUE_END) + 1):
        if tag[1] in schemas and tag[1] not in (key, *texts) and tag[0].endswith(_VALUE_START):
            texts[key] = text[start : tag.start()].removesuffix("\n")
            key = tag[1]
            start = tag.end()
    return {**texts, key: text[start:]}
