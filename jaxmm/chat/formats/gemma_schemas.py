"""Turns a tool's JSON schema into Lark for Gemma 4's way of writing values.

llguidance enforces a schema only on JSON. So a value with a rule that cannot be said here is
written as JSON, which the reader takes too. Numbers, booleans and null look the same in both.
"""

import json
import re
from collections import deque
from collections.abc import Collection, Mapping
from typing import Any

from jaxmm.chat import lark
from jaxmm.chat.formats.gemma_marks import QUOTE
from jaxmm.chat.formats.xml_schemas import (
    DEFINITIONS,
    Schema,
    bare_strings,
    is_bare,
    parameter_schemas,
    refers_only_to_definitions,
    types_of,
)

_OBJECT_RULES = {"type", "properties", "required", "additionalProperties"}
_ARRAY_RULES = {"type", "items", "minItems", "maxItems"}
_STRING_RULES = {"minLength", "maxLength", "pattern", "format"}
_NUMBER_RULES = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# Every keyword that restricts a value. Any other only describes it.
_RULES = {
    *(*_OBJECT_RULES, *_ARRAY_RULES, *_STRING_RULES, *_NUMBER_RULES, "enum", "const"),
    *("allOf", "anyOf", "oneOf", "not", "if", "$ref", "$dynamicRef", "$recursiveRef"),
    *("minProperties", "maxProperties", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("prefixItems", "additionalItems", "contains", "uniqueItems", "unevaluatedItems"),
    *("then", "else", "minContains", "maxContains"),
}
_ANY_TYPE = ["string", "number", "boolean", "null", "array", "object"]
_KEY_WORD = r"""[^\s\x00-\x1f,:{}\[\]()<>"']+"""
_BARE_KEY = re.compile(f"{_KEY_WORD}(?: {_KEY_WORD})*")
_MOST_CHARACTERS = 200_000  # of one tool's rules. Past that, its arguments are JSON.


def argument_rules(rule: str, schema: Schema, marks: lark.Marks) -> list[str]:
    """Lark rules that define `rule` as a call's arguments, with their braces."""
    lark.check_schema_size(schema)
    if marks.is_token(QUOTE) and refers_only_to_definitions(schema):
        rules = _Writer(rule, schema, marks.rule(QUOTE)).rules()
        if rules:
            return rules
    return [f"{rule}: {lark.json_value(schema)}"]


class _Writer:
    """Each distinct schema has one rule, so a schema that refers to itself gives finitely many."""

    def __init__(self, rule: str, root: Schema, quote: str) -> None:
        self._rule = rule
        self._quote = quote
        self._definitions = {key: root[key] for key in DEFINITIONS if key in root}
        self._names: dict[str, str] = {}  # by a schema's JSON
        self._unwritten = deque([(rule, root)])
        self._lines: list[str] = []
        self._characters = 0

    def rules(self) -> list[str] | None:
        """None if they grow too long."""
        while self._unwritten:
            name, schema = self._unwritten.popleft()
            self._write(name, self._body({**schema, **self._definitions}))
            if self._characters > _MOST_CHARACTERS:
                return None
        return self._lines

    def _name_of(self, schema: Schema) -> str:
        own = {key: value for key, value in schema.items() if key in _RULES}
        text = json.dumps(own)
        if text not in self._names:
            self._names[text] = f"{self._rule}_{len(self._names)}"
            self._unwritten.append((self._names[text], own))
        return self._names[text]

    def _write(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body}")
        self._characters += len(self._lines[-1])
        return name

    def _part(self, body: str) -> str:
        return self._write(f"{self._rule}_part{len(self._lines)}", body)

    def _terminal(self, body: str) -> str:
        return self._write(f"{self._rule.upper()}_TEXT{len(self._lines)}", body)

    def _quoted(self, texts: str) -> str:
        return f"{self._quote} {self._terminal(texts)} {self._quote}"

    def _body(self, schema: Schema) -> str:
        if is_bare(schema):
            types = types_of(schema)
            strings = [self._quoted(bare_strings(schema))] if "string" in types else []
            return " | ".join([*strings, '"null"'] if "null" in types else strings)
        if members := self._members(schema):
            return " | ".join(map(self._name_of, members))
        if _is_plain_object(schema):
            return self._object(schema)
        if _is_plain_array(schema):
            return self._array(schema)
        own = {key: value for key, value in schema.items() if key in _RULES}
        return lark.json_value(schema if '"$ref"' in json.dumps(own) else own)

    def _members(self, schema: Schema) -> list[Schema]:
        """The schemas of which this one is just the union, if it is that."""
        keywords = schema.keys() & _RULES
        members: Any = None
        if not keywords:
            members = [{"type": kind} for kind in _ANY_TYPE]
        elif keywords == {"$ref"}:
            section, _, name = str(schema["$ref"]).removeprefix("#/").partition("/")
            defined = self._definitions.get(section)
            members = [defined.get(name)] if isinstance(defined, Mapping) else None
        elif keywords == {"anyOf"}:
            members = schema["anyOf"]
        elif keywords == {"allOf"} and isinstance(schema["allOf"], list):
            members = schema["allOf"] if len(schema["allOf"]) == 1 else None
        elif "properties" in keywords and "type" not in keywords:  # it means an object
            members = [{**schema, "type": "object"}]
        elif isinstance(schema.get("type"), list) and not keywords & {"enum", "const"}:
            members = [{**schema, "type": kind} for kind in schema["type"]]
        are_schemas = isinstance(members, list) and all(isinstance(m, Mapping) for m in members)
        return members if are_schemas else []

    def _object(self, schema: Schema) -> str:
        """Keys are in the order of the alphabet, as the template shows them to the model."""
        properties = parameter_schemas(schema)
        required = set(schema.get("required", ()))
        rest = self._other_members(schema, [*schema.get("properties", ()), *properties])
        may_end = True  # whether every member in `rest` may be left out
        for key in sorted(properties, key=str.lower, reverse=True):
            member = f"{self._key(key)} {self._name_of(properties[key])}"
            if rest:
                member += f' ("," {rest})?' if may_end else f' "," {rest}'
            if rest and key not in required:
                member += f" | {rest}"
            rest = self._part(member)
            may_end = may_end and key not in required
        return f'"{{" {rest}{"?" if rest and may_end else ""} "}}"'

    def _key(self, key: str) -> str:
        if _BARE_KEY.fullmatch(key):
            return lark.literal(f"{key}:")
        return f'{self._quoted(lark.literal(key))} ":"'

    def _other_members(self, schema: Schema, declared: Collection[str]) -> str:
        """The rule for members of other names, or "". Beside declared ones they must be invited."""
        values = schema.get("additionalProperties", not declared)
        if values is False:
            return ""
        unless = f" & ~{lark.one_of(declared)}" if declared else ""
        bare = self._terminal(f'({lark.regex(_BARE_KEY.pattern)}{unless}) ":"')
        quoted = self._quoted(f"/(?s:.*)/{unless}")
        value = self._name_of({} if values is True else values)
        member = self._part(f'({bare} | {quoted} ":") {value}')
        return self._part(f'{member} ("," {member})*')

    def _array(self, schema: Schema) -> str:
        item = self._name_of(schema.get("items", {}))
        fewest = schema.get("minItems", 0)
        most = schema.get("maxItems")
        more = f'("," {item}){{{max(fewest - 1, 0)},{"" if most is None else most - 1}}}'
        items = item if most == 1 else f"{item} {more}"
        return f'"[" ({items}){"" if fewest else "?"} "]"'


def _has_only(schema: Schema, kind: str, keywords: set[str]) -> bool:
    """The rules for strings and numbers say nothing of an array or an object."""
    others = schema.keys() & _RULES - keywords - _STRING_RULES - _NUMBER_RULES
    return schema.get("type") == kind and not others


def _is_plain_object(schema: Schema) -> bool:
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if not (isinstance(properties, Mapping) and isinstance(required, list)):
        return False
    inner = [*properties.values(), schema.get("additionalProperties", True)]
    return (
        _has_only(schema, "object", _OBJECT_RULES)
        and all(isinstance(each, Mapping | bool) for each in inner)
        and all(isinstance(key, str) for key in required)
        and parameter_schemas(schema).keys() >= set(required)
    )


def _is_plain_array(schema: Schema) -> bool:
    fewest = schema.get("minItems", 0)
    if not _has_only(schema, "array", _ARRAY_RULES) or type(fewest) is not int:
        return False
    most = schema.get("maxItems", fewest + 1)
    has_room = type(most) is int and 0 <= fewest <= most and most > 0
    return has_room and isinstance(schema.get("items", {}), Mapping)
