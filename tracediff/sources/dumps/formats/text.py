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
_COMMENT = r"(?<!1\.)#[^\n\r]*"
# Microsoft's C library writes `-nan(ind)`, and its old one `1.#INF00`, `-1.#IND` or `1.#QNAN0`.
_NAN = r"nan\(\w*\)|1\.#(?:ind|[qs]nan)0*(?:e\+0+)?"
_OLD_INFINITY = r"1\.#inf0*(?:e\+0+)?"
# What numpy, PyTorch, Rust's ndarray and candle print before and after the numbers.
_OPENING = r"\A\s*(?:array|tensor)\("
_CLOSING = r"(?:\b(?:shape|dtype|device|grad_fn|requires_grad)=|\btensor\[).*|\)\s*\Z"
_QUOTED_DECIMAL_COMMA = r'"([-+]?\d+),(\d+(?:e[-+]?\d+)?)"'
_NUMBER = r"[-+.\0]*(\d|nan$|inf(inity)?$)"
_NO_INTEGER = rb"[.ein]"
_WITHOUT_PLAIN_NUMBERS = str.maketrans(dict.fromkeys("0123456789.e+- \t\r\n,;[]{}"))
_SEPARATORS = str.maketrans(dict.fromkeys(' \t\r,;[]{}"', "\n"))
_BRACKETS_AND_SPACE = str.maketrans(dict.fromkeys(' \t\r;[]{}"', "\n"))


class TextFile(Entry):
    """Reads as a flat array of float64, or of int64 where integers are expected and written."""

    rank = 3
    has_header = False

    def sample(self, expected: TensorInfo) -> list[str]:
        """The first numbers as they are spelled."""
        with suppress(OSError):
            data = first_bytes(self.path, _SAMPLE_BYTES)
            words = _one_a_line(data.decode("utf-8-sig", "replace"), expected).split()
            return words[:-1] if len(data) == _SAMPLE_BYTES else words
        return []

    def ends_in_a_digit(self) -> bool:
        """Whether the file could have been cut inside its last number."""
        with suppress(OSError), open(self.path, "rb") as file:
            file.seek(-1, io.SEEK_END)
            return file.read(1) in b"0123456789."
        return False

    def is_prose(self) -> bool:
        """Whether it is a log, as opposed to numbers, however badly those are written."""
        words = [word for word in self.sample(TensorInfo("float32", (-1,)))[:256] if word != "\0"]
        numbers = sum(bool(re.match(_NUMBER, word.lstrip("\0\ufffd"))) for word in words)
        return bool(words) and 2 * numbers <= len(words)

    def _read(self, expected: TensorInfo) -> Array:
        dtype = element_type(expected)
        try:
            text = Path(self.path).read_text("utf-8-sig")
        except UnicodeDecodeError as error:
            raise ValueError(
                "it is not UTF-8 text. Save it as UTF-8, or binary data as .bin or .raw"
            ) from error
        if expected.dtype == "string":
            return np.array(text.removesuffix("\n").split("\n") if text else [], object)
        lines = _one_a_line(text, expected).encode()
        if not lines or lines.isspace():
            return np.empty(0)
        # Before 2.3, numpy would read 3.5 as the integer 3.
        if not is_float(dtype) and not re.search(_NO_INTEGER, lines):
            with suppress(ValueError, OverflowError):
                return _load(lines, np.uint64 if dtype == np.uint64 else np.int64)
        try:
            return _load(lines, np.float64)
        except ValueError as error:
            if b"..." in lines or "…".encode() in lines:
                raise ValueError(
                    "`...` stands for values that it leaves out. Print them all"
                ) from error
            word = re.search(r"string (.*) to float", str(error))
            raise ValueError(f"{word[1] if word else 'some of it'} is no number") from error


def _load(lines: bytes, dtype: type) -> Array:
    return np.loadtxt(io.BytesIO(lines), dtype, comments=None, ndmin=1, encoding="utf-8")


def _one_a_line(text: str, expected: TensorInfo) -> str:
    # Searching a large file for each kind of decoration takes longer than parsing its numbers.
    if text.translate(_WITHOUT_PLAIN_NUMBERS):
        text = _undecorated(text, expected)
    text = _without_table_labels(text, expected)
    if "," in text and "." not in text and _has_decimal_commas(text, expected):
        text = text.replace(",", ".")
    return text.translate(_SEPARATORS)


def _undecorated(text: str, expected: TensorInfo) -> str:
    """Without comments and what libraries print around numbers, and with one spelling a word."""
    if "#" in text:
        text = re.sub(_COMMENT, "", text)
    text = text.lower().replace("true", "1").replace("false", "0")
    if "nan(" in text or "#" in text:
        text = re.sub(_OLD_INFINITY, "inf", re.sub(_NAN, "nan", text))
    if "=" in text or "tensor" in text or ")" in text:
        text = re.sub(_CLOSING, "", re.sub(_OPENING, "", text))
    if '"' in text and "." not in text and is_float(element_type(expected)):
        text = re.sub(_QUOTED_DECIMAL_COMMA, r"\1.\2", text)
    return text


def _without_table_labels(text: str, expected: TensorInfo) -> str:
    """pandas numbers the columns in a first row, and the rows in a first column."""
    first, _, rest = text.partition("\n")
    if first.lstrip(",;\t")[:1] != "0":
        return text
    labels = first.translate(_SEPARATORS).split()
    if labels != [str(column) for column in range(len(labels))]:
        return text
    if first[0] != "0":
        rows = enumerate(rest.splitlines())
        return "\n".join(row.removeprefix(f"{index}{first[0]}") for index, row in rows)
    count = len(rest.translate(_SEPARATORS).split())
    # Where a size is open, any count fits, and only the spelling sets the row apart.
    is_open = -1 in expected.shape
    is_header = "." in rest and len(labels) > 1 if is_open else count == math.prod(expected.shape)
    return rest if is_header else text


def _has_decimal_commas(text: str, expected: TensorInfo) -> bool:
    """`1,5` is one number or two; in a float tensor it is one, unless two make the count."""
    if not is_float(element_type(expected)):
        return False
    words = text.translate(_BRACKETS_AND_SPACE).split()
    if any(word.count(",") > 1 or word.endswith(",") for word in words):
        return False
    return len(words) + text.count(",") != math.prod(expected.shape)
