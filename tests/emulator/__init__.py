"""Executes the PTX that Triton and Mosaic emit, on the CPU. See docs/internals/emulator.md."""

from tests.emulator.faults import (
    Deadlock,
    Fault,
    OutOfBounds,
    Race,
    UnknownInstruction,
    UnwrittenRead,
)
from tests.emulator.hooks import emulate

__all__ = [
    "Deadlock",
    "Fault",
    "OutOfBounds",
    "Race",
    "UnknownInstruction",
    "UnwrittenRead",
    "emulate",
]
