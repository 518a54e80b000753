"""Reads a program's launches from the text of its optimised HLO."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxmm.errors import PlanError

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NO_LAUNCH = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element", "partition-id")
_LOOPS = ("while", "conditional")
_COLLECTIVES = ("all-reduce", "all-gather")
_READ_A_PART = ("slice", "dynamic-slice", "gather")
_UPDATE_AT = {"dynamic-update-slice": 1, "scatter": 2}  # the operand that is written in place
_OUR_TARGETS = ("triton_kernel_call", "mosaic_gpu")


class HloLaunch(NamedTuple):
    kind: str  # product, fusion, collective, or kernel for one of ours, which declares its own work
    scopes: Sequence[str]  # of `jax.named_scope`
    rows: int  # of its result
    bytes: float = 0
    flops: float = 0
    weight_bytes: float = 0  # the part of a product's bytes that does not grow with its rows


class _Array(NamedTuple):
    shape: tuple[int, ...]
    bits: int  # of an element

    @property
    def bytes(self) -> float:
        return math.prod(self.shape) * self.bits / 8


class _Instruction(NamedTuple):
    name: str
    results: list[_Array]
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> float:
        return sum(array.bytes for array in self.results)

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


type _Computation = dict[str, _Instruction]  # in order, so the root is the last


def launches_of(hlo_text: str) -> list[HloLaunch]:
    entry, computations = _parse(hlo_text)
    return list(_launches(entry, computations))


def _parse(text: str) -> tuple[_Computation, dict[str, _Computation]]:
    computations: dict[str, _Computation] = {}
    entry: _Computation = {}
    current: _Computation = {}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations.setdefault(header[2], {})
            if header[1]:
                entry = current
        elif found := _INSTRUCTION.match(line):
            name, results, opcode, operands, attributes = found.groups()
            names = re.findall(r"%([^\s,]+)", operands)
            current[name] = _Instruction(name, _arrays(results), opcode, names, attributes)
    return entry, computations


def _arrays(text: str) -> list[_Array]:
    arrays = []
    for _, bits, sizes in _ARRAY.findall(text):
        shape = tuple(int(size) for size in sizes.split(",") if size)
        arrays.append(_Array(shape, int(bits or 8)))
    return arrays


def _launches(body: _Computation, computations: dict[str, _Computation]) -> Iterator[HloLaunch]:
    for instruction in body.values():
        opcode = instruction.opcode
        target = instruction.attribute(r'custom_call_target="([^"]*)"')
        if opcode in _NO_LAUNCH or opcode.endswith("-done") or target == "AllocateBuffer":
            continue
        scopes = instruction.attribute(r'op_name="([^"]*)"').split("/")
        if opcode in _LOOPS:
            raise PlanError(
                "The program has a loop or a branch, whose cost only a run would show. "
                "XLA's own versions of the operations have them, so leave out --kernels xla."
            )
        called = computations.get(instruction.attribute(r"calls=%([^\s,]+)"), {})
        operands = [body[name] for name in instruction.operands]
        rows = math.prod(instruction.results[0].shape[:1])
        if opcode == "async-start":
            yield from _launches(called, computations)
        elif target.startswith(_OUR_TARGETS):
            yield HloLaunch("kernel", scopes, rows)
        elif target.startswith("__cublas"):
            yield _product(instruction, operands, scopes)
        elif opcode.startswith(_COLLECTIVES):
            yield HloLaunch("collective", scopes, rows, max(x.bytes for x in instruction.results))
        elif opcode == "fusion" and _multiplies(called):
            yield _one_row_product(called, scopes)
        elif opcode == "fusion":
            yield HloLaunch("fusion", scopes, rows, _fusion_bytes(called))
        else:
            moved = sum(operand.bytes for operand in operands) + instruction.bytes
            yield HloLaunch("fusion", scopes, rows, moved)


def _product(call: _Instruction, operands: list[_Instruction], scopes: Sequence[str]) -> HloLaunch:
    config = json.loads(call.attribute(r"backend_config=(\{.*\})"))["gemm_backend_config"]
    axes = config["dot_dimension_numbers"]["lhs_contracting_dimensions"]
    depth = math.prod(operands[0].results[0].shape[int(axis)] for axis in axes)
    result = call.results[0]  # the other is cuBLAS's workspace
    moved = sum(operand.bytes for operand in operands) + result.bytes
    flops = 2 * math.prod(result.shape) * depth
    return HloLaunch("product", scopes, result.shape[0], moved, flops, operands[1].bytes)


def _multiplies(body: _Computation) -> bool:
    """Whether a fusion holds a product that XLA has rewritten as a sum."""
    sums = (instruction for instruction in body.values() if instruction.opcode == "reduce")
    return any(each.attribute(r'op_name="([^"]*)"').endswith("dot_general") for each in sums)


def _one_row_product(body: _Computation, scopes: Sequence[str]) -> HloLaunch:
    """XLA may multiply one row in a fusion of its own, rather than through cuBLAS.

    Its matrix is what it reads most of. A larger operand may be a table that gives it one row.
    """
    reads = _bytes_read(body)
    matrix = body[max(reads, key=lambda name: reads[name])].results[0]
    flops = 2 * math.prod(matrix.shape)
    return HloLaunch("product", scopes, 1, _fusion_bytes(body), flops, matrix.bytes)


def _bytes_read(body: _Computation) -> dict[str, float]:
    """Of each of a fusion's parameters. It may touch only a part of an array."""
    users: dict[str, list[_Instruction]] = {name: [] for name in body}
    for instruction in body.values():
        for name in set(instruction.operands):
            users[name].append(instruction)

    def read(array: _Instruction) -> float:
        total = 0.0
        for user in users[array.name]:
            is_first = user.operands[0] == array.name
            if user.opcode == "bitcast":
                total += read(user)
            elif is_first and user.opcode in _READ_A_PART:
                total += read(user) if user.opcode == "slice" else user.bytes
            elif not (is_first and user.opcode in _UPDATE_AT):
                total += array.bytes
        return min(total, array.bytes) if users[array.name] else array.bytes

    return {name: read(x) for name, x in body.items() if x.opcode == "parameter"}


def _fusion_bytes(body: _Computation) -> float:
    """What a fusion reads and writes."""

    def written(result: _Instruction) -> float:
        if result.opcode in ("tuple", "bitcast"):
            return sum(written(body[name]) for name in result.operands)
        if result.opcode in _UPDATE_AT:
            return body[result.operands[_UPDATE_AT[result.opcode]]].bytes
        return result.bytes

    *_, root = body.values()
    return sum(_bytes_read(body).values()) + written(root)
