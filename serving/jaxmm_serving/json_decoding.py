"""Decodes a body's JSON, and names the cause if it cannot."""

import json
import pickle
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxmm.isolation.server import ask_parent

MAX_DEPTH = 128
PIECE_BYTES = 2**16
TOO_DEEP = f"JSON may nest {MAX_DEPTH} deep at most."

# They only name the cause of a failure. The standard library has no call that tells these apart.
_COMPRESSED_STARTS = {b"\x1f\x8b": "gzip", b"\x78\x9c": "deflate", b"\x28\xb5\x2f\xfd": "zstd"}


class DecodedBody(NamedTuple):
    value: Any = None
    fault: str | None = None


def decode(body: bytes | bytearray, content_encoding: str) -> DecodedBody:
    try:
        return DecodedBody(json.loads(body))
    except RecursionError:
        return DecodedBody(fault=TOO_DEEP)
    except ValueError as error:
        return DecodedBody(fault=_cause(error, body, content_encoding))


def _cause(error: ValueError, body: bytes | bytearray, content_encoding: str) -> str:
    compression = content_encoding
    for start, name in _COMPRESSED_STARTS.items():
        if body.startswith(start):
            compression = name
    if compression not in ("", "identity"):
        return f"The body is compressed with {compression}. Send it uncompressed."
    if isinstance(error, UnicodeDecodeError):
        return (
            f"The body is not valid {error.encoding.upper()}: byte {error.start:,} is "
            f"0x{error.object[error.start]:02x}. Send JSON in UTF-8."
        )
    if isinstance(error, json.JSONDecodeError):
        return "The body: JSON decode error."
    return f"The body has a whole number of over {sys.get_int_max_str_digits():,} digits."


def pickled_pieces(_: object, content_encoding: str) -> Iterator[bytes]:
    """In a child process: the pickle of its parent's body, decoded. The last piece is empty."""
    decoded = decode(ask_parent("the body"), content_encoding)
    try:
        pickled = pickle.dumps(decoded)
    except RecursionError:
        pickled = pickle.dumps(DecodedBody(fault=TOO_DEEP))
    for start in range(0, len(pickled), PIECE_BYTES):
        yield pickled[start : start + PIECE_BYTES]
    yield b""
