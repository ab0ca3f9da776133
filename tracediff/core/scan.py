"""One quick pass over two tensors, in blocks that stay in the cache."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from tracediff.core.blocks import evenly_spaced, in_row_order
from tracediff.core.dtypes import Array, DType, computable, is_float, is_string
from tracediff.core.masks import SMALLEST_MASK, is_mask, masks_agree
from tracediff.core.report import Difference
from tracediff.core.threads import in_shares

_BLOCK = 1 << 18
_SAMPLE = 1021
# In medians. A few such values are more than the largest 1% of a small tensor.
_OUTLIER = 1e3


class Scan(NamedTuple):
    """How two tensors differ. Equal infinities and NaN against NaN do not."""

    # The largest error in units of |expected| + the expected tensor's typical size.
    peak: float = 0.0
    largest: float = 0.0
    # Sums of error * error, expected * expected and expected * error.
    error_square: float = 0.0
    expected_square: float = 0.0
    product: float = 0.0
    # Deep masks that hold a stand-in. They add no error, but only a narrow type excuses them.
    stand_ins: float = 0.0

    @property
    def identical(self) -> bool:
        return self.largest == 0

    @property
    def relative(self) -> float:
        if not self.largest:
            return 0.0
        if math.isinf(self.largest) or not self.expected_square:
            return math.inf
        return math.sqrt(self.error_square / self.expected_square)

    @property
    def difference(self) -> Difference:
        if not self.largest:
            return _NO_DIFFERENCE
        actual_square = self.expected_square + 2 * self.product + self.error_square
        norms = math.sqrt(self.expected_square) * math.sqrt(max(actual_square, 0.0))
        if math.isinf(self.largest) or not 0 < norms < math.inf:
            return Difference(self.relative, 0.0, self.largest)
        cosine = (self.expected_square + self.product) / norms
        return Difference(self.relative, max(-1.0, min(1.0, cosine)), self.largest)


IDENTICAL = Scan()
_NO_DIFFERENCE = Difference(0.0, 1.0, 0.0)
INCOMPARABLE = Scan(math.inf, math.inf, math.inf)


def scan(expected: Array, actual: Array) -> Scan:
    """Compare two tensors of one shape."""
    is_small = expected.size <= _SAMPLE and expected.dtype == actual.dtype
    if is_small and not expected.dtype.hasobject and expected.tobytes() == actual.tobytes():
        return IDENTICAL
    expected, actual = _flat_pair(expected, actual)
    if not is_float(expected.dtype) and expected.dtype.kind != "c":
        return _scan_discrete(expected, actual)
    if expected.dtype.kind == "c":
        expected, actual = (side.view(side.real.dtype) for side in (expected, actual))
    typical = typical_size(expected)
    return combine(
        in_shares(lambda part: _scan_floats(expected[part], actual[part], typical), expected.size)
    )


def combine(parts: list[Scan]) -> Scan:
    if len(parts) == 1:
        return parts[0]
    peaks, largest, *sums = zip(Scan(), *parts, strict=True)
    return Scan(max(peaks), max(largest), *map(sum, sums))


def typical_size(tensor: Array) -> float:
    """The root mean square of a sample, without the masks and outliers that would hide the rest."""
    sample = evenly_spaced(tensor, _SAMPLE)
    sample = (np.abs(sample) if sample.dtype.kind == "c" else sample).astype(np.float64)
    sizes = np.abs(sample)
    sizes.sort()
    if sizes.size and not sizes[-1] < SMALLEST_MASK:
        sample = sample[np.isfinite(sample)]
        sizes = np.sort(np.abs(sample[~is_mask(sample)]))
        sizes = sizes[sizes < 1e30]
        if (nonzero := sizes[sizes > 0]).size:
            sizes = sizes[sizes <= _OUTLIER * max(nonzero[(nonzero.size - 1) // 2], 1)]
    sizes = sizes[: sizes.size - sizes.size // 100]
    return math.sqrt(sizes.dot(sizes) / sizes.size) if sizes.size else 0.0


def _flat_pair(expected: Array, actual: Array) -> tuple[Array, Array]:
    """Both as vectors, in an order that spares a copy where they are transposed alike."""
    if expected.strides == actual.strides and 0 not in expected.strides:
        return expected.ravel("K"), actual.ravel("K")
    return in_row_order(expected).ravel(), in_row_order(actual).ravel()


def _scan_discrete(expected: Array, actual: Array) -> Scan:
    if np.array_equal(expected, actual):
        return IDENTICAL
    if is_string(expected.dtype):
        return Scan(1.0, 1.0, float(np.sum(expected != actual)), expected.size)
    found = _scan_floats(expected.astype(np.float64), actual.astype(np.float64), 1.0)
    # Integers past 2**53 may differ by less than float64 shows.
    return found._replace(largest=max(found.largest, 1.0), peak=max(found.peak, 1e-19))


@cache
def _working_type(*dtypes: DType) -> tuple[DType, float]:
    """The type in which to subtract, and its smallest normal number."""
    wide = np.result_type(*(computable(np.empty(0, dtype)) for dtype in dtypes))
    return wide, float(np.finfo(wide).tiny)


def _scan_floats(expected: Array, actual: Array, typical: float) -> Scan:
    wide, tiny = _working_type(expected.dtype, actual.dtype)
    buffers = np.empty((2, min(_BLOCK, expected.size)), wide)
    typical = max(typical, tiny)
    peak = largest = error_square = expected_square = product = 0.0
    unusual = []
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, _BLOCK):
            right = expected[start : start + _BLOCK].astype(wide, copy=False)
            got = actual[start : start + _BLOCK].astype(wide, copy=False)
            error, size = buffers[:, : right.size]
            np.subtract(got, right, out=error)
            errors, squares = float(error.dot(error)), float(right.dot(right))
            if not errors + squares < math.inf or 0 < squares < 1e-20:
                unusual.append(_scan_unusual(right, got, typical))
                continue
            error_square += errors
            expected_square += squares
            product += float(right.dot(error))
            worst = float(np.abs(error, out=error).max())
            largest = max(largest, worst)
            if worst > peak * typical:
                np.add(np.abs(right, out=size), typical, out=size)
                peak = max(peak, float(np.divide(error, size, out=error).max()))
    found = Scan(peak, largest, error_square, expected_square, product)
    return combine([found, *unusual]) if unusual else found


def _scan_unusual(expected: Array, actual: Array, typical: float) -> Scan:
    """A block with NaN, infinities, or values whose squares leave float32's range."""
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    same = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    stand_ins = masks_agree(expected, actual)
    left_out = (same & ~(np.abs(expected) < 1e30)) | stand_ins
    expected, actual = expected[~left_out], actual[~left_out]
    error = actual - expected
    if not np.isfinite(error).all():
        return INCOMPARABLE
    sizes = np.abs(error)
    peak = (sizes / (np.abs(expected) + typical)).max(initial=0)
    sums = error.dot(error), expected.dot(expected), expected.dot(error), stand_ins.sum()
    return Scan(float(peak), float(sizes.max(initial=0)), *map(float, sums))
