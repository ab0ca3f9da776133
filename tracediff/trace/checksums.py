"""What shows that a trace is whole: a checksum for each part, and a seal at the file's end."""

from __future__ import annotations

import struct
from typing import NamedTuple

import xxhash

_MAGIC = b"tracediff seal 2"
# The index's offset, size and checksum, and the magic.
_SEAL = struct.Struct("<QQ16s16s")
SEAL_BYTES = _SEAL.size


class Span(NamedTuple):
    """Where a dataset's bytes lie in the file."""

    offset: int
    size: int
    checksum: str


def checksum(data: bytes | memoryview) -> str:
    """XXH3 with 128 bits: as quick as reading the bytes, and wide enough to stand for them."""
    state = xxhash.xxh3_128()
    state.update(data)  # Unlike the one-call form, this lets other threads run.
    return state.hexdigest()


def make_seal(index: Span) -> bytes:
    return _SEAL.pack(index.offset, index.size, bytes.fromhex(index.checksum), _MAGIC)


def read_seal(data: bytes | memoryview) -> Span | None:
    """The index's place, if the bytes end in a seal."""
    if len(data) < SEAL_BYTES:
        return None
    offset, size, digest, magic = _SEAL.unpack(data[-SEAL_BYTES:])
    return Span(offset, size, digest.hex()) if magic == _MAGIC else None
