"""One recorded value: its statistics, a slice of it, and its elements as text."""

from __future__ import annotations

import math
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, describe, is_extension, is_string
from tracediff.core.errors import TracediffError
from tracediff.core.files import replacing
from tracediff.core.light_dataclass import light_dataclass
from tracediff.reports.text import number, printable

_CHUNK = 1 << 20
# The sizes from which float16 rounds to Inf, and up to which it rounds to zero.
_FP16_OVERFLOW = 65520.0
_FP16_UNDERFLOW = 2.0**-25
_EDGE = 3
_MOST_PREVIEWED = 200
_MOST_PRINTED = 10_000


@light_dataclass
class ValueRange:
    """The range and mean are those of the finite elements, and None where there are none."""

    low: float | None = None
    high: float | None = None
    mean: float | None = None
    nans: int = 0
    infinities: int = 0
    # Finite elements that float16 would turn into Inf, and others that it would turn into zero.
    overflows: int = 0
    underflows: int = 0


def value_range(value: Value) -> ValueRange | None:
    """None for a value with no range. Memory stays small, whatever the size of the tensor."""
    if not isinstance(value, np.ndarray) or is_string(value.dtype) or value.dtype.kind == "c":
        return None
    found, flat, finite_count, mean = ValueRange(), value.reshape(-1), 0, 0.0
    lows, highs = [], []
    for start in range(0, flat.size, _CHUNK):
        chunk = computable(flat[start : start + _CHUNK])
        if chunk.dtype.kind == "f" and not (finite := np.isfinite(chunk)).all():
            found.nans += int(np.count_nonzero(np.isnan(chunk)))
            found.infinities += int(np.count_nonzero(np.isinf(chunk)))
            chunk = chunk[finite]
        if not chunk.size:
            continue
        lows.append(chunk.min().item() + 0)  # Adding turns a bool into an int.
        highs.append(chunk.max().item() + 0)
        finite_count += chunk.size
        with np.errstate(over="ignore", invalid="ignore"):
            mean += (float(chunk.mean(dtype=np.float64)) - mean) * (chunk.size / finite_count)
        sizes = np.abs(chunk if chunk.dtype.kind == "f" else chunk.astype(np.float32))
        found.overflows += int(np.count_nonzero(sizes >= _FP16_OVERFLOW))
        found.underflows += int(np.count_nonzero((sizes <= _FP16_UNDERFLOW) & (sizes > 0)))
    if finite_count:
        found.low, found.high, found.mean = min(lows), max(highs), mean
    return found


def unfit_for_float16(value: Value) -> bool:
    """Whether the value would hold a NaN or an Inf in float16."""
    found = value_range(value)
    return found is not None and bool(found.nans or found.infinities or found.overflows)


def take_slice(value: Value, text: str) -> Value:
    """Index as numpy does, by text such as `0,2:5,...,-1`. A sequence is indexed first."""
    try:
        index = [_index_part(part.strip()) for part in text.strip().strip("[]").split(",")]
    except (ValueError, TypeError):
        raise TracediffError(
            f"cannot read the slice {text!r}. Write it as in numpy, such as '0,3,:4,:4'."
        ) from None
    taken = value
    try:
        while index and isinstance(taken, list):
            taken = taken[index.pop(0)]
        if index and not isinstance(taken, np.ndarray):
            raise IndexError("it has no axes")
        # With an ellipsis, a single element comes back as an array too.
        return taken[(*index, *([] if ... in index else [...]))] if index else taken
    except (IndexError, ValueError, TypeError, OverflowError) as error:
        raise TracediffError(
            f"the slice {text!r} does not fit {describe(value)}: {error}"
        ) from None


def save_npy(value: Value, path: Path, *, replace: bool) -> str:
    """Write a file that numpy alone can read, with no pickle, and describe what it holds."""
    if not isinstance(value, np.ndarray):
        remedy = "Pick one item with --slice N." if isinstance(value, list) else "Use Python."
        raise TracediffError(
            f"a .npy file holds a tensor, and this is a {describe(value)}. {remedy}"
        )
    if os.path.lexists(path) and not replace:
        raise TracediffError(f"{path} exists. Choose another path, or replace it with --force.")
    if os.path.isdir(path):
        raise TracediffError(f"{path} is a folder. Name a file, such as {path / 'tensor.npy'}.")
    if is_string(value.dtype):
        value = value.astype(str)
    elif is_extension(value.dtype):
        value = computable(value)
    with replacing(path) as partial, open(partial, "wb") as file:
        # Given a real file, numpy writes past Python, and misses a full disk at the last block.
        writer: Any = SimpleNamespace(write=file.write)
        np.save(writer, value, allow_pickle=False)
    return describe(value)


def value_lines(value: Value, width: int, *, whole: bool) -> list[str]:
    """The elements. A large tensor shows its corners; `whole` raises the limit for that."""
    most = _MOST_PRINTED if whole else _MOST_PREVIEWED
    if isinstance(value, np.ndarray):
        return _array_lines(value, width, most)
    if value is None:
        return []
    if isinstance(value, dict):
        lines = [printable(f"{key!r}: {item!r}") for key, item in value.items()]
    else:
        lines = [f"[{place}] {describe(item)}" for place, item in enumerate(value)]
    return lines[:most] + ["..."] * (len(lines) > most)


def _array_lines(array: Array, width: int, most: int) -> list[str]:
    start = []
    if array.size > most:
        # numpy would print the corners of every plane, which is thousands of lines.
        leading = max(array.ndim - 2, 0)
        if math.prod(array.shape[:leading]) > 1:
            start = ["[" + "0," * leading + ":,:] ="]
        array = array[(0,) * leading + (...,)]
    if array.size > most:
        # Keep the edges, and one element between them that numpy will replace with dots.
        edges = [np.r_[: _EDGE + 1, -_EDGE:0] if n > 2 * _EDGE else range(n) for n in array.shape]
        array, most = array[np.ix_(*edges)], 0
    cells = [_element(element) for element in array.flat]
    size = 0 if is_string(array.dtype) else max(map(len, cells), default=0)
    aligned = np.array([cell.rjust(size) for cell in cells], object).reshape(array.shape)
    text = np.array2string(aligned, width, threshold=most, edgeitems=_EDGE, formatter={"all": str})
    return start + text.split("\n")


def _element(element: Value) -> str:
    return number(element.item() if isinstance(element, np.generic) else element)


def _index_part(text: str) -> Any:
    if text == "...":
        return ...
    if ":" in text:
        return slice(*(int(bound) if bound.strip() else None for bound in text.split(":")))
    return int(text)
