"""What the emulator reports. Each message gets the kernel, the block and the instruction."""


class Fault(Exception):
    """The kernel did something that PTX leaves undefined, or that the emulator does not know."""


class OutOfBounds(Fault):
    """An access is misaligned, lies outside its buffer, or writes to one of the kernel's inputs."""


class Race(Fault):
    """Nothing orders two accesses, and one of them is a write."""


class UnwrittenRead(Fault):
    """A thread, a product or a TMA store reads memory that nothing has written."""


class Deadlock(Fault):
    """The block can never finish."""


class UnknownInstruction(Fault):
    """The emulator does not model this instruction, modifier, operand or directive."""
