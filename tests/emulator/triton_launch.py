"""Reads the launch that jax-triton would give a card, from its custom call."""

import zlib
from collections import defaultdict

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

from tests.emulator.block import Launch
from tests.emulator.faults import UnknownInstruction
from tests.emulator.global_memory import GlobalMemory
from tests.emulator.warpgroup import WARP

# The numbers of fields in jaxlib/gpu/triton.proto, which has no Python module.
_CALL = 1
_KERNEL, _GRID, _PARAMETERS = 1, (2, 3, 4), 5
_WARPS, _SHARED_BYTES, _PTX = 2, 3, 4
_ARRAY = 1
_BYTES_TO_ZERO = 1
# Triton gives each kernel two more pointers, to scratch memory that ours do not use.
_NO_SCRATCH = 0, 0


def read_launch(opaque):
    """The kernel's arrays are the call's operands and then its results, in order."""
    call = _fields(_fields(zlib.decompress(opaque))[_CALL][0])
    kernel = _fields(call[_KERNEL][0])
    for parameter in map(_fields, call[_PARAMETERS]):
        if not parameter[_ARRAY] or _fields(parameter[_ARRAY][0])[_BYTES_TO_ZERO]:
            raise UnknownInstruction("a Triton kernel's parameters must be plain arrays")
    addresses = map(GlobalMemory.address_of, range(len(call[_PARAMETERS])))
    return Launch(
        ptx=kernel[_PTX][0].decode(),
        grid=tuple(_number(call[axis]) for axis in _GRID),
        threads=WARP * _number(kernel[_WARPS]),
        shared_bytes=_number(kernel[_SHARED_BYTES]),
        parameters=(*addresses, *_NO_SCRATCH),
    )


def _fields(message):
    """The values of each field of a serialised message, by the field's number."""
    fields = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(message)):
        fields[field.field_number].append(field.data)
    return fields


def _number(values):
    return values[0] if values else 0  # a zero is not stored
