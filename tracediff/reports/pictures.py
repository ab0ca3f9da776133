"""A cause's evidence, reduced to what a page can draw: heatmaps, a histogram, worst elements.

The tensors are read in blocks, so that drawing a huge one takes little memory.
"""

from __future__ import annotations

import base64
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, computable, format_shape, is_string
from tracediff.core.report import Element, Evidence
from tracediff.reports.text import number, told_apart

_BLOCK = 1 << 18
_LONGEST_SIDE = 160
# To make room for more channels, a plane shrinks down to this many cells. Then channels are
# dropped.
_SMALLEST_PLANE = 1024
_MOST_CHANNELS = 2048
_WORST_ELEMENTS = 8
# A close-up has at least this many rows or columns, and is made only if it enlarges this much.
_SMALLEST_CLOSE_UP = 16
_LEAST_ZOOM = 4
_HISTOGRAM_BINS = 36
# Errors are counted in twelfths of a decade, over all of float64's range.
_STEPS, _LOWEST_POWER, _HIGHEST_POWER = 12, -324, 309
_RIGHT, _WRONG, _PADDING = range(3)


def pictures_of(evidence: Evidence, cells: int) -> dict[str, Any] | None:
    """None if there are no numbers to draw. The heatmaps take about `cells` cells of 9 bytes."""
    if not _has_numbers(evidence) or not evidence.wrong.any():
        return None
    planes = _Planes(evidence)
    whole = range(planes.rows), range(planes.columns)
    windows = dict.fromkeys([planes.close_up(), whole])
    return {
        "views": [planes.heatmaps(*window, cells // len(windows)) for window in windows],
        "histogram": _histogram(evidence),
    }


def worst_elements(evidence: Evidence) -> list[Element]:
    if not _has_numbers(evidence):
        return []
    places, errors = np.zeros(0, int), np.zeros(0)
    for more_places, more_errors in _wrong_elements(evidence):
        places, errors = np.append(places, more_places), np.append(errors, more_errors)
        least = np.partition(errors, -min(_WORST_ELEMENTS, errors.size))[-_WORST_ELEMENTS:][0]
        places, errors = places[errors >= least], errors[errors >= least]
        kept = np.argsort(-errors, kind="stable")[:_WORST_ELEMENTS]
        places, errors = places[kept], errors[kept]
    indices = np.array(np.unravel_index(places, evidence.wrong.shape or 1)).T.tolist()
    expected, actual = (side.tolist() for side in _values(evidence, places))
    return [
        Element(tuple(index[: evidence.wrong.ndim]), *values)
        for index, *values in zip(indices, expected, actual, strict=True)
    ]


def element_row(element: Element) -> list[str]:
    """Its index, both values and the error."""
    right, given = element.expected, element.actual
    error = "" if isinstance(right, str) or isinstance(given, str) else number(given - right, 3)
    return [format_shape(element.index), *told_apart(right, given), error]


def _has_numbers(evidence: Evidence) -> bool:
    kinds = evidence.expected.dtype, evidence.actual.dtype
    return not any(is_string(kind) or kind.kind == "c" for kind in kinds)


def _values(evidence: Evidence, places: Array | slice) -> tuple[Array, Array]:
    return computable(_at(evidence.expected, places)), computable(_at(evidence.actual, places))


def _at(tensor: Array, places: Array | slice) -> Array:
    """Elements by their flat index, with no copy of the whole."""
    return np.asarray((tensor.reshape(-1) if tensor.flags.c_contiguous else tensor.flat)[places])


def _blocks(evidence: Evidence) -> Iterator[slice]:
    return (slice(start, start + _BLOCK) for start in range(0, evidence.wrong.size, _BLOCK))


def _wrong_elements(evidence: Evidence) -> Iterator[tuple[Array, Array]]:
    """Their flat indices and their errors."""
    for block in _blocks(evidence):
        if (places := block.start + np.flatnonzero(_at(evidence.wrong, block))).size:
            yield places, _absolute_error(*_values(evidence, places))


def _absolute_error(expected: Array, actual: Array) -> Array:
    """Zero where both hold the same NaN or Inf, and infinite where only one does."""
    if expected.dtype.kind in "iu" and expected.dtype == actual.dtype:
        # In integers, since float64 cannot tell large ones apart.
        high, low = (pick(expected, actual).astype(np.uint64) for pick in (np.maximum, np.minimum))
        return (high - low).astype(np.float64)
    with np.errstate(all="ignore"):
        error = np.abs(np.subtract(actual, expected, dtype=np.float64))
    error[np.isnan(error)] = np.inf
    error[(expected == actual) | ((expected != expected) & (actual != actual))] = 0
    return error


class _Planes:
    """A tensor as a stack of pictures.

    Its last two axes that are longer than 1 are the rows and columns. Those before are the
    channels.
    """

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        shape, size = evidence.wrong.shape, evidence.wrong.size
        self.axes = [axis for axis, length in enumerate(shape) if length > 1][-2:]
        if len(self.axes) == 2:
            self.rows, self.columns = (shape[axis] for axis in self.axes)
        else:
            # A vector is folded into rows, as text is.
            self.columns = min(size, max(16, 2 ** math.ceil(math.log2(size) / 2)))
            self.rows = -(-size // self.columns)
        self.count = -(-size // (self.rows * self.columns))
        self.wrong_counts, self.worst = np.zeros(self.count, int), np.zeros(self.count)
        self.hit = np.zeros(self.rows, bool), np.zeros(self.columns, bool)
        for places, errors in _wrong_elements(evidence):
            plane, row, column = np.unravel_index(places, (self.count, self.rows, self.columns))
            np.add.at(self.wrong_counts, plane, 1)
            np.maximum.at(self.worst, plane, errors)
            self.hit[0][row] = self.hit[1][column] = True

    def close_up(self) -> tuple[range, range]:
        """The rows and columns around the wrong ones, where those would be hard to see."""
        windows = []
        for hit in self.hit:
            first, end = int(hit.argmax()), hit.size - int(hit[::-1].argmax())
            size = max(2 * (end - first), _SMALLEST_CLOSE_UP)
            start = min(max((first + end - size) // 2, 0), hit.size - size)
            is_small = size * _LEAST_ZOOM <= hit.size and len(self.axes) == 2
            windows.append(range(start, start + size) if is_small else range(hit.size))
        return windows[0], windows[1]

    def heatmaps(self, rows: range, columns: range, cells: int) -> dict[str, Any]:
        """Where one cell stands for several elements, all three maps show the worst of them."""
        evidence, kind = self.evidence, _page_type(self.evidence)
        cells = cells * 4 // kind.itemsize
        wrong = np.flatnonzero(self.wrong_counts)
        wrong = wrong[np.argsort(-self.worst[wrong], kind="stable")]
        plane_cells = max(
            cells // (wrong.size + (wrong.size > 1)), min(_SMALLEST_PLANE, cells // 2)
        )
        height, width = _block_size(len(rows), len(columns), plane_cells)
        rows, columns = rows[::height], columns[::width]
        room = min(max(cells // (len(rows) * len(columns)) - 1, 1), _MOST_CHANNELS)
        channels = np.sort(wrong[:room])
        picks, state = self._picks(channels, int(wrong[0]), rows, columns)
        if wrong.size == 1:
            picks, state = picks[1:], state[1:]
        state[picks >= evidence.wrong.size] = _PADDING
        expected, actual = _values(evidence, np.minimum(picks, evidence.wrong.size - 1))
        return {
            "shape": evidence.wrong.shape,
            "axes": self.axes,
            "whole": [self.rows, self.columns],
            "start": [rows.start, columns.start],
            "size": [rows.stop - rows.start, columns.stop - columns.start],
            "block": [height, width],
            "channelCount": self.count,
            "wrongChannelCount": wrong.size,
            "channels": channels.tolist(),
            "wrongCounts": self.wrong_counts[channels].tolist(),
            "worstChannel": int(wrong[0]),
            "type": kind.name,
            "expected": _encoded(expected.astype(kind)),
            "actual": _encoded(actual.astype(kind)),
            "state": _encoded(state),
        }

    def _picks(
        self, channels: Array, worst: int, rows: range, columns: range
    ) -> tuple[Array, Array]:
        """The flat index of the element that each cell shows, and the cell's state.

        The first plane has the worst of all channels at each place.
        """
        corners = np.add.outer(np.array(rows) * self.columns, np.array(columns)).ravel()
        picks = np.add.outer(np.append(worst, channels) * self.rows * self.columns, corners).ravel()
        largest = np.full(picks.size, -1.0)
        slots = np.zeros(self.count, int)
        slots[channels] = np.arange(1, channels.size + 1)
        for places, errors in _wrong_elements(self.evidence):
            plane, row, column = np.unravel_index(places, (self.count, self.rows, self.columns))
            cell = (row - rows.start) // rows.step * len(columns)
            cell += (column - columns.start) // columns.step
            for cells in (cell, slots[plane] * corners.size + cell):
                np.maximum.at(largest, cells, errors)
                is_worst = errors == largest[cells]
                picks[cells[is_worst]] = places[is_worst]
        state = np.where(largest < 0, _RIGHT, _WRONG).astype(np.uint8)
        return picks.reshape(-1, corners.size), state.reshape(-1, corners.size)


def _page_type(evidence: Evidence) -> np.dtype[Any]:
    """One of the page's typed arrays that holds both tensors exactly."""
    kind = np.result_type(*_values(evidence, slice(0)))
    if kind.kind in "iub":
        return np.dtype("<u8" if kind == np.uint64 else "<i8")
    return kind.newbyteorder("<")


def _block_size(rows: int, columns: int, cells: int) -> tuple[int, int]:
    """How many rows and columns one cell covers, so that a plane has at most `cells` cells."""
    for side in range(_LONGEST_SIDE, 0, -1):
        height, width = -(-rows // side), -(-columns // side)
        if -(-rows // height) * -(-columns // width) <= cells:
            break
    return height, width


def _histogram(evidence: Evidence) -> dict[str, Any]:
    """Counts of right and of wrong elements: the exact ones, the bins, then infinite errors."""
    last = (_HIGHEST_POWER - _LOWEST_POWER) * _STEPS + 1
    counts = np.zeros((2, last + 1), int)
    for block in _blocks(evidence):
        with np.errstate(divide="ignore"):
            powers = np.log10(_absolute_error(*_values(evidence, block)))
        steps = np.clip((powers - _LOWEST_POWER) * _STEPS + 1, 0, last).astype(int)
        steps += _at(evidence.wrong, block) * (last + 1)
        counts += np.bincount(steps, minlength=counts.size).reshape(counts.shape)
    decades = counts[:, 1:-1].reshape(2, -1, _STEPS)
    used = np.flatnonzero(decades.any((0, 2)))
    low, high = (int(used[0]), int(used[-1]) + 1) if used.size else (0, 1 - _LOWEST_POWER)
    high = max(high, 3)
    low = min(max(low, high - 12), high - 3)
    per_decade = next(n for n in (12, 6, 4, 3) if n * (high - low) <= _HISTOGRAM_BINS)
    bins = decades[:, low:high].reshape(2, -1, _STEPS // per_decade).sum(2)
    bins[:, 0] += decades[:, :low].sum((1, 2))
    right, wrong = np.column_stack([counts[:, 0], bins, counts[:, -1]]).tolist()
    return {
        "low": low + _LOWEST_POWER,
        "high": high + _LOWEST_POWER,
        "right": right,
        "wrong": wrong,
    }


def _encoded(array: Array) -> str:
    return base64.b64encode(array.tobytes()).decode()
