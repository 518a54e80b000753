"""Turns a kernel's instructions into steps. One that is unknown is refused before anything runs."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from tests.emulator.decoder import Decoder
from tests.emulator.faults import UnknownInstruction
from tests.emulator.instructions import find_family
from tests.emulator.ptx import Kernel


class Step(NamedTuple):
    place: str  # for reports
    guard: Callable | None
    # It takes the warpgroup, and may return a mask of the threads that must wait and try again.
    execute: Callable | None  # None for a jump
    target: int | None = None  # of a jump; None for an exit
    together: int = 1  # how many threads must reach the step before any of them executes it


class Program(NamedTuple):
    kernel: Kernel
    steps: list


@lru_cache(maxsize=64)
def load_program(ptx, size):
    """For warpgroups of `size` threads."""
    kernel = Kernel(ptx)
    steps = []
    for instruction in kernel.instructions:
        place = f"line {instruction.line}, `{_shortened(instruction.text)}`"
        try:
            steps.append(_decode(Decoder(kernel, instruction, size), place))
        except UnknownInstruction as fault:
            raise UnknownInstruction(f"{kernel.name}: {fault}, at {place}") from None
    return Program(kernel, [*steps, Step("the kernel's end", None, None)])


def _decode(op, place):
    instruction = op.instruction
    guard = op.source(instruction.guard, "pred") if instruction.guard else None
    if op.opcode == "bra":
        op.take("uni")
        (label,) = op.operands(1)
        step = Step(place, guard, None, op.kernel.branch_target(instruction, label))
    elif op.opcode in ("ret", "exit"):
        step = Step(place, guard, None)
    else:
        execute = find_family(op)(op)
        step = Step(place, guard, execute, together=op.together)
    if op.modifiers:
        raise UnknownInstruction(f"the modifier .{op.modifiers[0]} is unknown")
    return step


def _shortened(text):
    """A product lists up to 128 registers."""
    return text if len(text) <= 160 else f"{text[:100]} ... {text[-50:]}"
