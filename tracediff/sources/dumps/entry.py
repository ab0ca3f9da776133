"""One stored tensor: a file, or a member of an archive."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from tracediff.core.dtypes import Value, dtype_named
from tracediff.core.errors import first_line
from tracediff.core.graph import TensorInfo
from tracediff.core.source import Unjudgeable

# Compressed data can claim any size, so what it may expand to is limited.
_ALWAYS_EXPANDED_BYTES = 256 << 20
_MOST_BYTES_AN_ELEMENT = 64
_MOST_BYTES_OF_UNKNOWN_SHAPE = 4 << 30


class Form(NamedTuple):
    """A tensor's type and shape as stored."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Entry:
    """Subclasses raise whatever their library does; `read` and `form` make that a reason."""

    # Of two files with one name, that of the lower rank holds more of the tensor.
    rank = 0
    # Without a header, the values come as a flat array.
    has_header = True
    # Whether reading only maps a file.
    is_mapped = False
    # The tensor's name as the file itself gives it.
    inner_name = ""

    def __init__(self, name: str, label: str, path: str = "") -> None:
        # What pairs: a path with `/` between its parts and no extension, or a member's name.
        self.name = name
        # What messages call it.
        self.label = label
        # The file that it is, or is in. Empty for a value in memory.
        self.path = path

    def read(self, expected: TensorInfo) -> Value:
        try:
            return self._read(expected)
        except Exception as error:
            raise self.damaged(reason_of(error)) from error

    def form(self, expected: TensorInfo) -> Form | None:
        """The type and shape, from the header alone where there is one. None if unknown."""
        try:
            return self._form(expected)
        except Exception:  # Reading the tensor reports it.
            return None

    def damaged(self, reason: str) -> Unjudgeable:
        return Unjudgeable(f"cannot read {self.label}: {reason}", damaged=True)

    def _read(self, expected: TensorInfo) -> Value:
        raise NotImplementedError

    def _form(self, expected: TensorInfo) -> Form:
        value = self._read(expected)
        return Form(value.dtype, value.shape)


class Refused(Entry):
    """An entry that is known to be unreadable, which matters only if it pairs."""

    def __init__(self, name: str, label: str, reason: str) -> None:
        super().__init__(name, label)
        self.reason = reason

    def _read(self, expected: TensorInfo) -> Value:
        raise ValueError(self.reason)


class Items(Entry):
    """A sequence that is stored as one entry an item."""

    def __init__(self, items: list[Entry]) -> None:
        super().__init__(items[0].name, items[0].label, items[0].path)
        self.items = items


def reason_of(error: BaseException) -> str:
    return error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)


def element_type(info: TensorInfo) -> np.dtype[Any]:
    if not info.is_tensor:
        raise ValueError(f"this format cannot hold a {info.dtype}")
    return dtype_named(info.dtype)


def check_expansion(claimed_bytes: int, expected: TensorInfo) -> None:
    limit = _MOST_BYTES_AN_ELEMENT * math.prod(expected.shape)
    if -1 in expected.shape or not expected.is_tensor:
        limit = _MOST_BYTES_OF_UNKNOWN_SHAPE
    if claimed_bytes > max(limit, _ALWAYS_EXPANDED_BYTES):
        raise ValueError(f"it claims {claimed_bytes:,} bytes, far more than {expected} takes")
