"""Numbers as text."""

from __future__ import annotations

import io
import math
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from tracediff.core.dtypes import Array, is_float
from tracediff.core.graph import TensorInfo
from tracediff.sources.dumps.entry import Entry, element_type
from tracediff.sources.dumps.formats.disk import first_bytes

_SAMPLE_BYTES = 16 << 10
_COMMENT = re.compile(r"#[^\n\r]*")
# Microsoft's C library writes `-nan(ind)`.
_NAN_PAYLOAD = re.compile(r"nan\(\w*\)")
_SEPARATORS = str.maketrans(dict.fromkeys(' \t\r,;[]{}"', "\n"))
_BRACKETS_AND_SPACE = str.maketrans(dict.fromkeys(' \t\r;[]{}"', "\n"))


class TextFile(Entry):
    """Reads as a flat array of float64, or of int64 where integers are expected and written."""

    rank = 3
    has_header = False

    def __init__(self, name: str, label: str, path: str) -> None:
        super().__init__(name, label)
        self._path = path

    def sample(self, expected: TensorInfo) -> list[str]:
        """The first numbers as they are spelled."""
        with suppress(OSError):
            data = first_bytes(self._path, _SAMPLE_BYTES)
            words = _one_a_line(data.decode("utf-8-sig", "replace"), expected).split()
            return words[:-1] if len(data) == _SAMPLE_BYTES else words
        return []

    def ends_in_a_digit(self) -> bool:
        """Whether the file could have been cut inside its last number."""
        with suppress(OSError), open(self._path, "rb") as file:
            file.seek(-1, io.SEEK_END)
            return file.read(1) in b"0123456789."
        return False

    def is_prose(self) -> bool:
        try:
            [float(word) for word in self.sample(TensorInfo("float32", (-1,)))[:16]]
        except ValueError:
            return True
        return False

    def _read(self, expected: TensorInfo) -> Array:
        dtype = element_type(expected)
        try:
            text = Path(self._path).read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError("it is not UTF-8 text. Binary data needs .bin or .raw") from error
        if expected.dtype == "string":
            return np.array(text.removesuffix("\n").split("\n") if text else [], object)
        lines = _one_a_line(text, expected).encode()
        if not lines.strip():
            return np.empty(0)
        if not is_float(dtype):
            with suppress(ValueError, OverflowError):
                return _load(lines, np.uint64 if dtype == np.uint64 else np.int64)
        try:
            return _load(lines, np.float64)
        except ValueError as error:
            word = re.search(r"string (.*) to float", str(error))
            raise ValueError(f"{word[1] if word else 'some of it'} is no number") from error


def _load(lines: bytes, dtype: type) -> Array:
    return np.loadtxt(io.BytesIO(lines), dtype, comments=None, ndmin=1, encoding="utf-8")


def _one_a_line(text: str, expected: TensorInfo) -> str:
    text = _COMMENT.sub("", text).lower().replace("true", "1").replace("false", "0")
    text = _NAN_PAYLOAD.sub("nan", text)
    if "," in text and "." not in text and _has_decimal_commas(text, expected):
        text = text.replace(",", ".")
    return text.translate(_SEPARATORS)


def _has_decimal_commas(text: str, expected: TensorInfo) -> bool:
    """`1,5` is one number or two; in a float tensor it is one, unless two make the count."""
    if not is_float(element_type(expected)):
        return False
    words = text.translate(_BRACKETS_AND_SPACE).split()
    if any(word.count(",") > 1 or word.endswith(",") for word in words):
        return False
    return len(words) + text.count(",") != math.prod(expected.shape)
