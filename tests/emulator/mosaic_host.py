"""Runs the host function that Mosaic compiles beside a kernel, from its LLVM IR.

That function gets the buffers' addresses. It builds the tensor maps, and hands Mosaic's runtime the
grid and the kernel's parameters. It has no branch, and uses a dozen kinds of instruction.
"""

import itertools
import re

from tests.emulator.block import Launch
from tests.emulator.faults import UnknownInstruction
from tests.emulator.global_memory import GlobalMemory
from tests.emulator.instructions.tma import TENSOR_MAP_BYTES, TensorMap

_FUNCTION = re.compile(
    r"define void @\w+_mosaic_gpu\(ptr %0, ptr %1\) \{\n(.*?)ret void", re.DOTALL
)
_AGGREGATE_TYPE = re.compile(r"\{[^}]*\}|\[[^\]]*\]")
_STRIDES = {"i8": 1, "i32": 4, "i64": 8, "ptr": 8}
# By the codes of `mosaic_gpu_init_tma_desc`. Types of under a byte are not modelled.
_ITEM_BYTES = {1: 1, 2: 2, 3: 4, 4: 8, 5: 2, 6: 4, 7: 2, 9: 4, 10: 8}
_MOST_BUFFERS = 64
_ALLOCATION_BYTES = 2**20


def run_host_code(module, ptx):
    host = _Host(ptx)
    for line in _FUNCTION.search(module)[1].strip().splitlines():
        host.execute(line.strip())
    return host.launch


class _Host:
    def __init__(self, ptx):
        self.ptx = ptx
        self.launch = None
        self.allocations = itertools.count(_ALLOCATION_BYTES, _ALLOCATION_BYTES)
        table = next(self.allocations)
        self.values = {"%0": None, "%1": table, "undef": {}, "poison": {}}
        # A whole value at each address: a number or a TensorMap.
        self.memory = {table + 8 * i: GlobalMemory.address_of(i) for i in range(_MOST_BUFFERS)}

    def execute(self, line):
        result, _, operation = line.rpartition(" = ")
        opcode, text = _AGGREGATE_TYPE.sub("aggregate", operation).split(" ", 1)
        if opcode == "call":
            name, arguments = re.fullmatch(r"void @(\w+)\((.*)\)", text).groups()
            self._call(name, [self._value(each) for each in arguments.split(", ")])
        else:
            self.values[result] = self._compute(opcode, text.split(", "))

    def _value(self, operand):
        word = operand.split()[-1]
        return self.values[word] if word in self.values else int(word)

    def _compute(self, opcode, operands):
        value = self._value
        match opcode, operands:
            case "alloca", _:
                return next(self.allocations)
            case "load", ["ptr", address, _]:
                return self.memory[value(address)]
            case "load", ["aggregate", _, _]:  # a copy of the tensor maps, which nothing uses
                return None
            case "store", [stored, address, _]:
                self.memory[value(address)] = value(stored)
                return None
            case "getelementptr", [type, base, index]:
                return value(base) + _STRIDES[type.split()[-1]] * value(index)
            case "getelementptr", ["aggregate", base, "i32 0", field]:  # in a struct of pointers
                return value(base) + _STRIDES["ptr"] * value(field)
            case "insertvalue", [aggregate, field, *place]:
                return value(aggregate) | {tuple(place): value(field)}
            case "extractvalue", [aggregate, *place]:
                return value(aggregate)[tuple(place)]
            case "ptrtoint" | "inttoptr", [conversion]:
                return value(conversion.partition(" to ")[0])
            case "add", [a, b]:
                return value(a) + value(b)
            case "mul", [a, b]:
                return value(a) * value(b)
        raise UnknownInstruction(f"Mosaic's host code has an unknown {opcode} of {operands}")

    def _call(self, name, arguments):
        if name == "mosaic_gpu_init_tma_desc":
            self._make_tensor_map(*arguments)
        elif name == "mosaic_gpu_build_kernel_spec":
            self._make_launch(*arguments)
        else:
            raise UnknownInstruction(f"Mosaic's host code calls {name}, which is unknown")

    def _array(self, address, length, stride):
        return tuple(self.memory[address + stride * i] for i in range(length))

    def _make_tensor_map(self, target, address, type, rank, sizes, strides, swizzle_bytes, box):
        if type not in _ITEM_BYTES:
            raise UnknownInstruction(f"a tensor map's type {type} is unknown")
        axes = [self._array(each, rank, 8)[::-1] for each in (sizes, strides, box)]
        self.memory[target] = TensorMap(address, _ITEM_BYTES[type], *axes, swizzle_bytes)
        self.memory[target].check()

    def _make_launch(self, _spec, *arguments):
        grid, cluster, block = arguments[0:3], arguments[3:6], arguments[6:9]
        shared_bytes, _overlaps_last_launch, count, places, sizes = arguments[9:]
        if any(cluster) or block[1:] != (1, 1):
            raise UnknownInstruction("clusters and blocks with several axes are not modelled")
        parameters = []
        for place, size in zip(
            self._array(places, count, 8), self._array(sizes, count, 4), strict=True
        ):
            # Only the tensor maps have a size, as they are passed by value.
            maps = self._array(place, size // TENSOR_MAP_BYTES, TENSOR_MAP_BYTES)
            parameters.append(maps or self.memory[place])
        self.launch = Launch(self.ptx, grid, block[0], shared_bytes, tuple(parameters))
