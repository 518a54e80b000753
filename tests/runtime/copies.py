"""Finds where an optimised HLO program writes out the contents of chosen arguments again.

It follows their elements through whatever moves or converts them, into fusions and loops. A
product, a reduction, a kernel or a look-up by index consumes them. An update in place passes its
array on and writes only a part, for XLA adds an explicit copy wherever it cannot update in place.
"""

import re
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_CONSUMERS = ("dot", "reduce", "gather", "dynamic-slice", "custom-call")
_IN_PLACE = ("dynamic-update-slice", "scatter")
_VIEWS = ("bitcast", "opt-barrier")


class _Instruction(NamedTuple):
    name: str
    type: str
    opcode: str
    operands: str
    attributes: str

    def attribute(self, name):
        found = re.search(rf'\b{name}=[%"]?([^\s,"]+)', self.attributes)
        return found and found[1]


class _Array(NamedTuple):
    holds: frozenset = frozenset()  # the names of the watched arguments whose elements it has
    is_new: bool = False  # false if it lies in the argument's own memory


def find_copies(hlo_text, watched):
    """Lines that name each copy. `watched` gives names to some of the arguments' `op_name`s."""
    entry, computations = _parse(hlo_text)
    arguments = {}
    for each in computations[entry]:
        if each.opcode == "parameter":
            name = watched.get(each.attribute("op_name"))
            arguments[int(each.operands)] = _Array(frozenset([name] if name else []))
    assert any(array.holds for array in arguments.values()), "it takes no watched argument"
    walk = _Walk(computations)
    walk.through(entry, arguments, fused=False)
    return walk.copies


def _parse(text):
    entry, computations, current = None, {}, None
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations[header[2]] = []
            entry = header[2] if header[1] else entry
        elif found := _INSTRUCTION.match(line):
            current.append(_Instruction(*found.groups()))
    return entry, computations


class _Walk:
    """A value is an `_Array`, or for a tuple a dict of values by their places."""

    def __init__(self, computations):
        self._computations = computations
        self.copies = []

    def through(self, computation, arguments, fused):
        """The value of its root. Inside a fusion nothing is written."""
        values = {}
        for each in self._computations[computation]:
            names = re.findall(r"%([^\s,]+)", each.operands)
            if each.opcode == "parameter":
                value = arguments.get(int(each.operands), _Array())
            else:
                value = self._result(each, [values[name] for name in names])
            values[each.name] = value if fused else self._written(each, value)
        return values[each.name]

    def _result(self, instruction, operands):
        opcode = instruction.opcode
        if opcode == "tuple":
            return dict(enumerate(operands))
        if opcode == "get-tuple-element":
            return _element(operands[0], int(instruction.attribute("index")))
        if opcode in _VIEWS or opcode in _IN_PLACE or opcode.endswith("-done"):
            return operands[0]
        if opcode in ("fusion", "call", "async-start"):
            called = instruction.attribute("calls") or instruction.attribute("to_apply")
            return self.through(called, dict(enumerate(operands)), fused=opcode == "fusion")
        if opcode == "while":
            self.through(instruction.attribute("body"), {0: operands[0]}, fused=False)
            return operands[0]
        if opcode == "conditional":
            branches = re.findall(r"%([^\s,}]+)", instruction.attributes)
            pairs = zip(branches, operands[1:], strict=True)
            return [self.through(name, {0: x}, fused=False) for name, x in pairs][-1]
        if opcode in _CONSUMERS:
            aliases = re.findall(r"\{(\d*)\}: \((\d+), \{\}\)", instruction.attributes)
            kept = {int(place or 0): operands[int(operand)] for place, operand in aliases}
            return kept if instruction.type.startswith("(") else kept.get(0, _Array())
        holds = frozenset().union(*(x.holds for x in operands if isinstance(x, _Array)))
        return _Array(holds, is_new=True)

    def _written(self, instruction, value):
        """Records a new array that holds watched elements, and follows it no further."""
        if isinstance(value, dict):
            return {place: self._written(instruction, each) for place, each in value.items()}
        if not value.is_new:
            return value
        if value.holds:
            where = instruction.attribute("op_name") or instruction.name
            self.copies.append(f"{', '.join(sorted(value.holds))} -> {instruction.type} at {where}")
        return _Array()


def _element(value, place):
    return value.get(place, _Array()) if isinstance(value, dict) else value
