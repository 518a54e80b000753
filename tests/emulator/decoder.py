"""What an instruction's family uses to read its modifiers and operands.

A family takes each modifier that it models. Whatever it leaves makes the instruction unknown.
"""

import numpy as np

from tests.emulator.faults import UnknownInstruction
from tests.emulator.ptx import Address
from tests.emulator.scalars import DTYPES, constant, reinterpret

_SPECIAL_REGISTERS = {"%laneid"} | {
    f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"
}


class Decoder:
    def __init__(self, kernel, instruction, size):
        self.kernel = kernel
        self.instruction = instruction
        self.size = size  # of a warpgroup
        self.opcode = instruction.opcode
        self.modifiers = list(instruction.modifiers)  # those not yet taken
        self.together = 1  # see `Step`

    def take(self, *names):
        """Removes and returns the first modifier that is one of these, if there is one."""
        for modifier in self.modifiers:
            if modifier in names:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def require(self, *names):
        if modifier := self.take(*names):
            return modifier
        left = "".join(f".{modifier}" for modifier in self.modifiers)
        raise UnknownInstruction(f"it has {left or 'nothing'} where one of {names} is known")

    def operands(self, *counts):
        operands = self.instruction.operands
        if len(operands) not in counts:
            raise UnknownInstruction(f"the form with {len(operands)} operands is unknown")
        return operands

    def number(self, operand):
        """The value of an operand that must be an immediate."""
        if not _is_immediate(operand):
            raise UnknownInstruction(f"only a constant is modelled in place of {operand}")
        return int(constant(operand, DTYPES["s32"])[0])

    def register_size(self, name):
        """In bytes. A load or a conversion extends its result to fill the register."""
        if name not in self.kernel.register_types:
            raise UnknownInstruction(f"the register {name} is unknown")
        return DTYPES[self.kernel.register_types[name]].itemsize

    def source(self, operand, type):
        """A function from a warpgroup to the operand's value in each of its threads."""
        dtype = DTYPES[type]
        if _is_immediate(operand):
            values = constant(operand, dtype).repeat(self.size)
            return lambda warpgroup: values
        if operand[0] == "!":
            predicate = self.source(operand[1:], type)
            return lambda warpgroup: ~predicate(warpgroup)
        kernel = self.kernel
        names = kernel.register_types, _SPECIAL_REGISTERS, kernel.parameters, kernel.shared_names
        if not any(operand in each for each in names):
            raise UnknownInstruction(f"the operand {operand} is unknown")

        def read(warpgroup):
            values = warpgroup.registers[operand]
            return values if values.dtype is dtype else reinterpret(values, dtype)

        return read

    def address(self, operand, *, shared):
        """The same for an address, but in the active threads only. A shared one has 32 bits."""
        if not isinstance(operand, Address):
            raise UnknownInstruction(f"{operand} is not an address")
        base = self.source(operand.base, "s32" if shared else "s64")
        offset = np.int64(operand.offset)
        return lambda warpgroup: warpgroup.of_active(base(warpgroup)) + offset

    def computes(self, function, *types):
        """The step of `opcode d, a, b, ...` that sets d to a function of such operands."""
        target, *operands = self.operands(1 + len(types))
        self.register_size(target)
        sources = [self.source(*pair) for pair in zip(operands, types, strict=True)]

        def execute(warpgroup):
            warpgroup.set(target, function(*[source(warpgroup) for source in sources]))

        return execute


def _is_immediate(operand):
    return operand[0].isdigit() or operand[0] == "-"
