"""The instructions that the emulator knows, written from NVIDIA's PTX ISA manual.

Each family is a function from a `Decoder` to the function that executes the instruction.
"""

from tests.emulator.faults import UnknownInstruction
from tests.emulator.instructions import (
    barriers,
    convert,
    floating,
    integer,
    lanes,
    mbarrier,
    memory,
    mma,
    move,
    tma,
    wgmma,
)

_MODULES = barriers, convert, integer, lanes, mbarrier, memory, mma, move, tma, wgmma
# By an instruction's first words. Some names have another family for floating-point types.
_FAMILIES = {name: family for module in _MODULES for name, family in module.FAMILIES.items()}
_LONGEST_NAME = max(name.count(".") + 1 for name in _FAMILIES)


def find_family(op):
    """The family with the longest name that the instruction starts with. Takes that name."""
    if op.opcode in floating.FAMILIES and set(op.modifiers) & set(floating.TYPES):
        return floating.FAMILIES[op.opcode]
    for count in reversed(range(_LONGEST_NAME)):
        name = ".".join([op.opcode, *op.modifiers[:count]])
        if name in _FAMILIES:
            del op.modifiers[:count]
            return _FAMILIES[name]
    raise UnknownInstruction(f"the instruction {'.'.join([op.opcode, *op.modifiers])} is unknown")
