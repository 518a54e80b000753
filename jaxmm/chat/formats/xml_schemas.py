"""What a tool's JSON schema means for calls in tags, where a string is written with no quotes.

llguidance enforces a schema only on JSON. So a parameter is bare only if it is a string, or null,
whose every rule can be said here in Lark. Any other is JSON, and its strings have quotes.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxmm.chat import lark
from jaxmm.chat.nesting import levels
from jaxmm.errors import RequestError

type Schema = Mapping[str, Any]

VALUE_END = "\n</parameter>\n"

DEFINITIONS = ("$defs", "definitions")
_DEFINITION_PATHS = tuple(f"#/{section}/" for section in DEFINITIONS)
_COMBINING = {"allOf", "anyOf", "oneOf", "not", "if", "$ref", "$dynamicRef", "$recursiveRef"}
_BARE_RULES = {"type", "enum", "const", "minLength", "maxLength", "pattern"}
_QUOTED_RULES = {*_COMBINING, "format"}
# A call is a row of the declared parameters, which can keep none of these rules.
_WHOLE_CALL_RULES = {
    *_COMBINING,
    *("const", "enum", "minProperties", "maxProperties", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_ESCAPE_OR_CLASS = re.compile(r"\[\^?(?:\\.|[^\]\\])*\]|\\[^AbBzZ]", re.DOTALL)
_ANCHOR = re.compile(r"[$^\\]")  # in a pattern that has lost its classes and its other escapes
_ANY_TEXT = "(?s:.*)"
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as Qwen3.5's template writes them
# A call is read on the thread that all requests share. Past these, a parameter is JSON.
_MOST_ALTERNATIVES = 256
_LONGEST_PATTERN = 1024


def parameter_schemas(schema: Schema) -> dict[str, dict[str, Any]]:
    """By name, in the schema's order. One that is only required keeps `additionalProperties`."""
    properties = schema.get("properties")
    declared = dict(properties) if isinstance(properties, Mapping) else {}
    required = schema.get("required")
    for name in required if isinstance(required, list) else ():
        declared.setdefault(str(name), schema.get("additionalProperties"))
    return {
        name: _with_definitions(inner, schema)
        for name, inner in declared.items()
        if inner is not False
    }


def check_enforceable(name: str, schema: Schema) -> None:
    """Refuses a tool's schema if its parameters' own rules would not add up to it."""
    lark.check_schema_size(schema)
    parameters = parameter_schemas(schema)
    faults = [f"{keyword} beside its properties" for keyword in schema.keys() & _WHOLE_CALL_RULES]
    if not parameters.keys() >= set(schema.get("required") or ()):
        faults.append("a required parameter that it forbids")
    if any(character in key for key in parameters for character in "<>\n"):
        faults.append("an angle bracket or a newline in a parameter's name")
    if not refers_only_to_definitions(schema):
        faults.append("a $ref that does not point into $defs")
    if faults:
        raise RequestError(
            f"The schema of the tool {name!r} has {min(faults)}, which cannot be enforced in this "
            "model's call format. Change it, or use tool_choice auto with no strict tool."
        )


def refers_only_to_definitions(schema: Schema) -> bool:
    """Whether a part of the schema means the same on its own, if it is given the definitions."""
    for level in levels(schema):
        for node in level:
            target = node.get("$ref") if isinstance(node, Mapping) else None
            if isinstance(target, str) and not target.startswith(_DEFINITION_PATHS):
                return False
    return True


def types_of(schema: Schema) -> set[str]:
    return {str(alternative.get("type")) for alternative in _alternatives(schema)}


def is_bare(schema: Schema) -> bool:
    """Bare text could not be told from a number or a list, so a union with those is JSON."""
    return types_of(schema) <= {"string", "null"} and all(map(_is_plain, _alternatives(schema)))


def read_value(text: str, schema: Schema) -> Any:
    """Most strings are written bare, so only the schema can tell "12" from 12."""
    types = types_of(schema)
    if "null" in types and text in ("null", "None"):
        return None
    may_be_quoted = text.startswith('"') and not is_bare(schema)
    if types - {"null"} == {"string"} and not may_be_quoted:
        return text
    try:
        return json.loads(text)
    except ValueError:
        return _PYTHON_WORDS.get(text, text)


def value_rules(rule: str, schema: Schema) -> list[str]:
    """Lark rules that define `rule` as a parameter's value and its closing tag."""
    end = lark.literal(VALUE_END)
    if not is_bare(schema):
        return [f"{rule}: {lark.json_value(schema)} {end}"]
    # The closing tag must not pass for a part of a value that is unfinished.
    values = bare_values(schema, unless=f"{_ANY_TEXT}{VALUE_END.rstrip()}(?s:\n.*)?")
    return [f"{rule}[lazy]: ({values}) {end}"]


def bare_values(schema: Schema, unless: str | None = None) -> str:
    """Lark that matches the bare values. One that has rules may not match the regex `unless`."""
    return " | ".join(_bare_value(alternative, unless) for alternative in _alternatives(schema))


def bare_strings(schema: Schema) -> str:
    """Lark that matches those of the bare values that are strings."""
    strings = (each for each in _alternatives(schema) if each["type"] == "string")
    return " | ".join(_bare_value(each, None) for each in strings)


def _bare_value(schema: Schema, unless: str | None) -> str:
    if schema["type"] == "null":
        return '"null"'
    rules = []
    if "enum" in schema:
        rules.append(lark.one_of(value for value in schema["enum"] if isinstance(value, str)))
    if "pattern" in schema:
        rules.append(lark.regex(_as_whole_match(schema["pattern"]), ascii_classes="dw"))
    shortest = int(schema.get("minLength", 0))
    if unless and (rules or shortest):
        rules.append(f"~{lark.regex(unless)}")
    longest = int(schema["maxLength"]) if "maxLength" in schema else ""
    rules.append(f"/(?s:.{{{shortest},{longest}}})/")
    return f"({' & '.join(rules)})"


def _is_plain(schema: Schema) -> bool:
    if schema.keys() & _QUOTED_RULES:
        return False
    pattern = schema.get("pattern", "")
    if not isinstance(pattern, str) or len(pattern) > _LONGEST_PATTERN:
        return False
    return not _ANCHOR.search(_outline(pattern).removeprefix("^").removesuffix("$"))


def _outline(pattern: str) -> str:
    """The pattern with a dot for each class and escape, so that a `^` or a `$` is an anchor."""
    return _ESCAPE_OR_CLASS.sub(".", pattern)


def _as_whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in the string, unless it has anchors."""
    before = "" if pattern.startswith("^") else _ANY_TEXT
    after = "" if _outline(pattern).endswith("$") else _ANY_TEXT
    inner = (pattern if after else pattern.removesuffix("$")).removeprefix("^")
    return f"{before}(?:{inner}){after}"


def _alternatives(
    schema: Schema, depth: int = 2, room: int = _MOST_ALTERNATIVES
) -> list[dict[str, Any]]:
    """Splits a schema into alternatives of one type each, through `depth` levels of unions."""
    section, _, name = str(schema.get("$ref")).removeprefix("#/").partition("/")
    if isinstance(schema.get(section), Mapping) and name in schema[section]:
        schema = _merged(schema[section][name], schema, "$ref")
    keyword = "anyOf" if "anyOf" in schema else "oneOf"
    members = schema.get(keyword)
    if depth > 0 and isinstance(members, list) and 0 < len(members) <= room:
        found = []
        for member in members:
            found += _alternatives(
                _merged(member, schema, keyword), depth - 1, room // len(members)
            )
        if keyword == "oneOf" and _may_overlap(found):
            return [{**alternative, "oneOf": members} for alternative in found]
        return found
    return _by_type(schema)


def _by_type(schema: Schema) -> list[dict[str, Any]]:
    """A `const` becomes an `enum`. A type that has none of an enum's values is left out."""
    if "const" in schema:
        schema = _merged({"enum": [schema["const"]]}, schema, "const")
    kinds = schema.get("type")
    values = schema.get("enum")
    if isinstance(values, list) and all(isinstance(value, str | None) for value in values):
        of_values = sorted({"null" if value is None else "string" for value in values})
        allowed = kinds if isinstance(kinds, list) else [kinds]
        kinds = [kind for kind in of_values if kinds is None or kind in allowed]
    elif "enum" in schema:  # only JSON can spell its values
        schema = {**schema, "allOf": [{"enum": values}]}
    if isinstance(kinds, list):
        return [{**schema, "type": kind} for kind in kinds or [None]]
    return [dict(schema)]


def _may_overlap(alternatives: list[dict[str, Any]]) -> bool:
    strings = [each for each in alternatives if each.get("type") != "null"]
    if len(alternatives) - len(strings) > 1:
        return True
    if not all(isinstance(each.get("enum"), list) for each in strings):
        return len(strings) > 1
    values = [repr(value) for each in strings for value in each["enum"]]
    return len(set(values)) < len(values)


def _merged(inner: Any, outer: Schema, keyword: str) -> dict[str, Any]:
    """The schema that `keyword` leads to, with the rules that stand beside that keyword."""
    beside = {key: value for key, value in outer.items() if key != keyword}
    if not isinstance(inner, Mapping):
        return {**beside, "allOf": [inner]}
    merged = {**beside, **inner}
    if any(merged[key] != beside[key] for key in beside.keys() & (_BARE_RULES | _QUOTED_RULES)):
        merged["allOf"] = [beside]  # one object cannot hold both values of that keyword
    return merged


def _with_definitions(inner: Any, outer: Schema) -> dict[str, Any]:
    """An inner schema with the outer one's definitions, so that its references still resolve."""
    if not isinstance(inner, Mapping):
        return {}
    definitions = {key: outer[key] for key in DEFINITIONS if key in outer}
    return {**inner, **definitions}
