"""A cause's evidence, reduced to what a page can draw: heatmaps, a histogram, worst elements."""

from __future__ import annotations

import base64
import math
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, computable, format_shape, is_string
from tracediff.core.report import Evidence
from tracediff.reports.text import number, told_apart

_LONGEST_SIDE = 160
# Planes shrink to about this many cells, so that every channel fits, before channels are dropped.
_SMALLEST_PLANE = 1024
_MOST_CHANNELS = 2048
_WORST_ELEMENTS = 8
_HISTOGRAM_BINS = 36


def pictures_of(evidence: Evidence, cells: int) -> dict[str, Any] | None:
    """None if there are no numbers to draw. The heatmaps take about `cells` cells of 9 bytes."""
    kinds = [evidence.expected.dtype, evidence.actual.dtype]
    if not evidence.wrong.size or any(is_string(kind) or kind.kind == "c" for kind in kinds):
        return None
    expected, actual = computable(evidence.expected), computable(evidence.actual)
    wrong = np.asarray(evidence.wrong, bool).reshape(-1)
    error = _absolute_error(expected.reshape(-1), actual.reshape(-1))
    # Any wrong element outranks every right one.
    badness = np.where(wrong, error, -1)
    return {
        "maps": _heatmaps(expected, actual, badness, cells),
        "histogram": _histogram(error, wrong),
        "worst": _worst_elements(expected, actual, badness),
    }


def _absolute_error(expected: Array, actual: Array) -> Array:
    """Zero where both hold the same NaN or Inf, and infinite where only one does."""
    with np.errstate(all="ignore"):
        error = np.abs(np.subtract(actual, expected, dtype=_float_type(expected, actual)))
    error[np.isnan(error)] = np.inf
    error[(expected == actual) | ((expected != expected) & (actual != actual))] = 0
    return error


def _float_type(expected: Array, actual: Array) -> np.dtype[Any]:
    return np.result_type(expected.dtype, actual.dtype, np.float32)


def _heatmaps(expected: Array, actual: Array, badness: Array, cells: int) -> dict[str, Any]:
    """The last two axes longer than 1 are the picture, and those before them its channels.

    Where one cell stands for several elements, all three maps show the worst of them.
    """
    shape, kind = expected.shape, _float_type(expected, actual).newbyteorder("<")
    cells = cells * 4 // kind.itemsize
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    if len(axes) >= 2:
        rows, columns = shape[axes[-2]], shape[axes[-1]]
    else:
        # A vector is folded into rows, as text is.
        columns = min(badness.size, max(16, 2 ** math.ceil(math.log2(badness.size) / 2)))
        rows = -(-badness.size // columns)
        badness = np.pad(badness, (0, rows * columns - badness.size), constant_values=-2)
    planes = badness.reshape(-1, rows, columns)
    wrong_counts = np.count_nonzero(planes >= 0, axis=(1, 2))
    plane_cells = max(cells // (len(planes) + (len(planes) > 1)), min(_SMALLEST_PLANE, cells // 2))
    block = _block_size(rows, columns, plane_cells)
    # For each cell of each channel, the flat index of the element that it shows.
    picks = _worst_in_blocks(planes, *block)
    room = min(max(cells // picks[0].size - 1, 1), _MOST_CHANNELS)
    by_badness = np.argsort(-planes.max(axis=(1, 2)), kind="stable")
    channels = np.sort(by_badness[:room])
    shown = picks[channels]
    if len(planes) > 1:
        overview = np.take_along_axis(picks, badness[picks].argmax(axis=0)[None], axis=0)
        shown = np.concatenate([overview, shown])
    return {
        "shape": shape,
        "axes": axes[-2:],
        "size": [rows, columns],
        "block": block,
        "channelCount": len(planes),
        "wrongChannelCount": int(np.count_nonzero(wrong_counts)),
        "channels": channels.tolist(),
        "wrongCounts": wrong_counts[channels].tolist(),
        "worstChannel": int(by_badness[0]),
        "bytes": kind.itemsize,
        "expected": _encoded(expected.take(shown, mode="clip").astype(kind)),
        "actual": _encoded(actual.take(shown, mode="clip").astype(kind)),
        # 1 is wrong, 0 is right, and 2 is past the end of a folded vector.
        "state": _encoded(np.where(badness[shown] == -2, 2, badness[shown] >= 0).astype(np.uint8)),
    }


def _block_size(rows: int, columns: int, cells: int) -> tuple[int, int]:
    """The rows and columns that one cell covers. The longer side gives way first."""
    for side in range(_LONGEST_SIDE, 0, -1):
        height, width = -(-rows // side), -(-columns // side)
        if -(-rows // height) * -(-columns // width) <= cells:
            break
    return height, width


def _worst_in_blocks(planes: Array, height: int, width: int) -> Array:
    count, rows, columns = planes.shape
    starts = np.arange(0, columns, width)
    first = np.arange(count)[:, None] * (rows * columns)
    bands = []
    for top in range(0, rows, height):
        band = planes[:, top : top + height]
        worst = np.pad(band.max(axis=1), ((0, 0), (0, -columns % width)), constant_values=-3)
        column = starts + worst.reshape(count, -1, width).argmax(axis=2)
        row = top + np.take_along_axis(band, column[:, None], axis=2).argmax(axis=1)
        bands.append(first + row * columns + column)
    return np.stack(bands, axis=1)


def _histogram(error: Array, wrong: Array) -> dict[str, Any]:
    """Counts of right and of wrong elements, by the logarithm of their error."""
    measured = (error > 0) & np.isfinite(error)
    exponents = np.log10(error[measured])
    low, high = 0, 1
    if exponents.size:
        low, high = math.floor(exponents.min()), math.floor(exponents.max()) + 1
        low = min(max(low, high - 12), high - 3)
    bins = (high - low) * (_HISTOGRAM_BINS // (high - low))
    exponents = np.maximum(exponents, low)

    def counts(chosen: Array) -> list[int]:
        """The exact elements, the bins, then the infinite errors."""
        middle = np.histogram(exponents[chosen[measured]], bins, (low, high))[0]
        exact, infinite = (int(np.count_nonzero(chosen & (error == at))) for at in (0, np.inf))
        return [exact, *middle.tolist(), infinite]

    return {"low": low, "high": high, "right": counts(~wrong), "wrong": counts(wrong)}


def _worst_elements(expected: Array, actual: Array, badness: Array) -> list[list[str]]:
    rows, left = [], badness.copy()
    for _ in range(_WORST_ELEMENTS):
        place = int(left.argmax())
        if left[place] < 0:
            break
        left[place] = -1
        right, given = expected.item(place), actual.item(place)
        index = format_shape(np.unravel_index(place, expected.shape))
        rows.append([index, *told_apart(right, given), number(given - right, 3)])
    return rows


def _encoded(array: Array) -> str:
    return base64.b64encode(array.tobytes()).decode()
