"""Safetensors files."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, dtype_named
from tracediff.core.graph import TensorInfo
from tracediff.sources.dumps.entry import Entry
from tracediff.sources.dumps.formats.disk import file_bytes
from tracediff.sources.dumps.formats.raw import decode

_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}

# The table of tensors, and the bytes that its offsets count from.
Archive = tuple[dict[str, Any], memoryview]


class SafetensorsMember(Entry):
    is_mapped = True

    def __init__(self, label: str, contents: Callable[[], Archive], key: str) -> None:
        super().__init__(key, f"{key} in {label}")
        self._contents = contents
        self._key = key

    def _read(self, expected: TensorInfo) -> Array:
        table, data = self._contents()
        row = table[self._key]
        start, end = row["data_offsets"]
        array = None
        if row["dtype"] in _TYPES:
            stored = np.frombuffer(data[start:end], np.uint8)
            array = decode(stored, dtype_named(_TYPES[row["dtype"]]), math.prod(row["shape"]))
        if array is None:
            raise ValueError(f"its type, {row['dtype']}, is not an ONNX type")
        return array.reshape(row["shape"])


def open_safetensors(path: str) -> Archive:
    from safetensors import safe_open

    # The library checks the table against the file. Its arrays are copies, and lack float8.
    with safe_open(path, "numpy"):
        data = file_bytes(path)
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(bytes(data[8:end])), data[end:]


def safetensors_entries(label: str, contents: Callable[[], Archive]) -> list[Entry]:
    table, _ = contents()
    return [SafetensorsMember(label, contents, key) for key in table if key != "__metadata__"]
