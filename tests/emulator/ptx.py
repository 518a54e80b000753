"""Parses the text of a PTX module that has one kernel."""

import re
from typing import NamedTuple

from tests.emulator.faults import UnknownInstruction

_ENTRY = re.compile(r"\.entry\s+(?P<name>\w+)\s*\((?P<parameters>[^)]*)\)[^{]*")
_PARAMETER = re.compile(r"(\w+)(?:\[\d+\])?\s*(?:,|$)")
_DYNAMIC_SHARED = re.compile(r"\.shared\s+\.align\s+\d+\s+\.b8\s+(\w+)(?:\[\])?\s*;")
_TOKEN = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[$\w]+):(?!:)|(?P<statement>[^;]+);)")
_STATEMENT = re.compile(r"(?:@(?P<guard>\S+)\s+)?(?P<name>[\w.:]+)\s*(?P<operands>.*)")
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|[^,\s]+")
_ADDRESS = re.compile(r"\[(?P<base>[^+,\]]+)(?:\+(?P<offset>-?\w+))?(?:,\{(?P<place>.*)\})?\]")


class Address(NamedTuple):
    """`[base + offset]`, or `[base, {coordinates}]` for TMA."""

    base: str
    offset: int
    coordinates: tuple


class Instruction(NamedTuple):
    text: str
    line: int
    guard: str | None  # a predicate, with a leading ! if it is negated
    opcode: str
    modifiers: tuple
    operands: tuple  # each is a string, a tuple of strings or an Address
    scopes: tuple  # the braces around it, outermost first
    used_bytes: int | None  # a bit for each byte that matters, in a load that LLVM has widened


class Kernel:
    def __init__(self, text):
        # Line numbers survive, for the reports.
        text = re.sub(r"//.*|^[ \t]*\.(loc|file)\s.*", "", text, flags=re.MULTILINE)
        (entry,) = _ENTRY.finditer(text)
        self.name = entry["name"]
        self.target = re.search(r"\.target\s+(\w+)", text)[1]
        self.parameters = _PARAMETER.findall(entry["parameters"])
        self.shared_names = _DYNAMIC_SHARED.findall(text)
        self.register_types = {}
        self.instructions = []
        self._labels = {}
        self._read_body(text, entry.end())

    def branch_target(self, instruction, label):
        """The index of the instruction at a label. Inline assembly repeats its labels' names."""
        for scope in reversed(instruction.scopes):
            if (scope, label) in self._labels:
                return self._labels[scope, label]
        raise UnknownInstruction(f"there is no label {label}")

    def _read_body(self, text, position):
        line = 1 + text.count("\n", 0, position)
        scopes = ()
        used_bytes = None
        while True:
            token = _TOKEN.match(text, position)
            line += text.count("\n", position, token.end())
            position = token.end()
            statement = " ".join((token["statement"] or "").split())
            if token["brace"] == "{":
                scopes = (*scopes, position)
            elif token["brace"] == "}":
                scopes = scopes[:-1]
                if not scopes:
                    return
            elif token["label"]:
                self._labels[scopes[-1], token["label"]] = len(self.instructions)
            elif mask := re.fullmatch(r'\.pragma "used_bytes_mask (\w+)"', statement):
                used_bytes = int(mask[1], 0)
            elif statement.startswith("."):
                self._read_directive(statement)
            else:
                self.instructions.append(_instruction(statement, line, scopes, used_bytes))
                used_bytes = None

    def _read_directive(self, statement):
        if declaration := re.fullmatch(r"\.reg \.(\w+) (.*)", statement):
            for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", declaration[2]):
                names = [f"{name}{i}" for i in range(int(count))] if count else [name]
                self.register_types |= dict.fromkeys(names, declaration[1])
        elif statement != '.pragma "nounroll"' and not _DYNAMIC_SHARED.match(statement + ";"):
            raise UnknownInstruction(f"{self.name}: the directive `{statement}` is unknown")


def _instruction(statement, line, scopes, used_bytes):
    parts = _STATEMENT.fullmatch(statement)
    opcode, *modifiers = parts["name"].split(".")
    operands = tuple(map(_operand, _OPERAND.findall(parts["operands"])))
    return Instruction(
        statement, line, parts["guard"], opcode, tuple(modifiers), operands, scopes, used_bytes
    )


def _operand(text):
    text = text.replace(" ", "")
    if text.startswith("{"):
        return tuple(text[1:-1].split(","))
    if address := _ADDRESS.fullmatch(text):
        coordinates = tuple(address["place"].split(",")) if address["place"] else ()
        return Address(address["base"], int(address["offset"] or "0", 0), coordinates)
    return text
