"""Files of bare bytes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.core.graph import TensorInfo
from tracediff.sources.dumps.entry import Entry
from tracediff.sources.dumps.formats.disk import file_bytes

_PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}


class RawFile(Entry):
    """Reads as bytes, which `decode` makes numbers once the type is settled."""

    rank = 2
    has_header = False

    def _read(self, expected: TensorInfo) -> Array:
        return np.frombuffer(file_bytes(self.path), np.uint8)


def decode(data: Array, dtype: np.dtype[Any], count: int) -> Array | None:
    """The bytes as `count` elements, or None if they are not that many.

    Types of under a byte come one to a byte, or packed as ONNX does, lowest bits first.
    """
    if data.size == count * dtype.itemsize:
        return data.view(dtype)
    bits = _PACKED_BITS.get(dtype.name)
    if bits is None or data.size != math.ceil(count * bits / 8):
        return None
    unpacked = data[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & np.uint8(2**bits - 1)
    return unpacked.reshape(-1)[:count].view(dtype)
