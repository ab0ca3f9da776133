"""Holding a tensor against the right one: element by element, then as a whole."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tracediff.core.blocks import blocks, evenly_spaced
from tracediff.core.dtypes import Array, Shape, Value, computable, is_float
from tracediff.core.forms import as_array, form_difference
from tracediff.core.masks import is_mask, masks_agree
from tracediff.core.report import Element, Mismatch
from tracediff.verdict.allowance import Allowance, Block, finite_or_zero, part_of

# Elements at a time, so that a huge tensor needs no huge temporaries.
_BLOCK = 1 << 21
# How far a statistic of n independent errors may stray, in units of 1 / sqrt(n).
_CHANCE = 3
# About this many elements are sampled to count a tensor's distinct values.
_SAMPLE = 4093
# The root mean square error of one row or channel may be this share of its bounds. That leaves room
# for one rounding that all its elements share.
_MOST_OF_A_SLICE = 0.4


class _Sums(NamedTuple):
    """Over the elements with noise, each in units of its own allowed error."""

    error_squares: float = 0.0
    error_times_expected: float = 0.0
    expected_squares: float = 0.0
    noise_squares: float = 0.0
    noise_times_expected_squares: float = 0.0
    count_of_elements: float = 0.0


class Residual:
    """True if the allowance leaves some error unexplained. Use it with numpy's warnings off."""

    def __init__(
        self,
        expected: Array,
        actual: Array,
        allowance: Callable[[Block], Allowance],
        exempt: Callable[[Block], Array | bool] = lambda block: False,
        tests_slices: bool = False,
    ) -> None:
        self.expected, self.actual = computable(expected), computable(actual)
        self.is_float = is_float(expected.dtype) or expected.dtype.kind == "c"
        self._allowance = allowance
        self._kept_allowances: dict[str, Allowance] = {}
        self._exempt = exempt
        self._tests_slices = tests_slices
        self._worst_slice = 0.0, ""
        self.wrong = np.zeros(expected.shape, bool)
        # The largest ratio of an error to what is allowed.
        self.excess = 0.0
        # What is wrong with a tensor whose elements are each within their bounds.
        self.overall: str | None = None
        self._worst = -1.0, (0,) * expected.ndim, 0.0
        sums, bias = [], 0.0
        for block in row_blocks(expected.shape):
            if (error := self._error_in(block)).any():
                part = allowance(block)
                self._mark(block, error, part.fixed + part.peak)
                if np.any(part.peak) and self.expected.dtype.kind == "f" and not self.excess > 1:
                    sums.append(self._sum(block, error, part))
                    bias = max(bias, part.bias)
        if sums and not self.excess > 1:
            self._test_as_a_whole(_Sums(*map(sum, zip(*sums, strict=True))), bias)

    def __bool__(self) -> bool:
        return self.excess > 1

    @cached_property
    def error(self) -> Array:
        return distance(self.expected, self.actual)

    @cached_property
    def allowed(self) -> Array:
        """For each element. Like `error`, it takes as much memory as the tensor."""
        whole = self._allowance(())
        return finite_or_zero(np.asarray(whole.fixed + whole.peak))

    def allowed_in(self, block: Block) -> Array:
        part = self._allowance(block)
        return finite_or_zero(np.asarray(part.fixed + part.peak))

    def widened(self, more: Allowance) -> Residual:
        """With more allowed. `more` is for the whole tensor."""
        shape, allowance, kept = self.expected.shape, self._allowance, self._kept_allowances

        def both(block: Block) -> Allowance:
            # A product's allowance costs as much as the product, and is widened many times.
            if (key := str(block)) not in kept:
                kept[key] = allowance(block)
            return kept[key].plus(more.of_block(block, shape))

        return Residual(self.expected, self.actual, both, self._exempt, self._tests_slices)

    def of_other(self, actual: Array) -> Residual:
        """Another tensor against the same bounds."""
        return Residual(self.expected, actual, self._allowance, self._exempt, self._tests_slices)

    def mismatch(self) -> Mismatch:
        _, index, allowed = self._worst
        worst = Element(index, _plain(self.expected[index]), _plain(self.actual[index]))
        count = int(np.count_nonzero(self.wrong))
        return Mismatch(count, self.wrong.size, worst, allowed, overall=self.overall)

    def _error_in(self, block: Block) -> Array:
        error = distance(part_of(self.expected, block), part_of(self.actual, block))
        error[np.broadcast_to(self._exempt(block), error.shape)] = 0
        return error

    def _mark(self, block: Block, error: Array, allowed: Array | float) -> None:
        allowed = np.broadcast_to(finite_or_zero(np.asarray(allowed)), error.shape)
        wrong = error > allowed
        if not wrong.any():
            return
        part_of(self.wrong, block)[...] = wrong
        ratio = float(np.max(error[wrong] / allowed[wrong].astype(np.float64)))
        self.excess = max(self.excess, ratio, math.nextafter(1, 2))
        inner = np.unravel_index(np.argmax(np.where(wrong, error, -1)), error.shape)
        if error[inner] > self._worst[0]:
            starts = [part.start for part in block] + [0] * (error.ndim - len(block))
            index = tuple(int(start + at) for start, at in zip(starts, inner, strict=True))
            self._worst = float(error[inner]), index, float(allowed[inner])

    def _sum(self, block: Block, error: Array, part: Allowance) -> _Sums:
        expected = finite_or_zero(part_of(self.expected, block))
        counts = np.asarray((part.peak > 0) & ~np.asarray(self._exempt(block)) & ~is_mask(expected))
        weights = finite_or_zero(np.asarray(counts / (part.fixed + part.peak), expected.dtype))
        left = np.copysign(
            np.maximum(error - part.fixed, 0), part_of(self.actual, block) - expected
        )
        errors, sizes, noises = (
            finite_or_zero(np.ravel(values * weights)).astype(np.float64)
            for values in (left, expected, part.deviation)
        )
        if self._tests_slices:
            worst = _worst_slice(errors.reshape(error.shape), block)
            self._worst_slice = max(self._worst_slice, worst)
        spread = noises * sizes
        products = (errors, errors), (errors, sizes), (sizes, sizes), (noises, noises)
        dots = (float(one @ other) for one, other in (*products, (spread, spread)))
        return _Sums(*dots, np.count_nonzero(weights))  # type: ignore[call-arg]

    def _test_as_a_whole(self, sums: _Sums, most_bias: float) -> None:
        """Test a tensor whose elements are each within their bounds.

        Rounding is unbiased and small on average, and bugs rarely are. So this tests the bias, then
        the root mean square, then the worst row or channel, and sets `overall` if one fails.
        """
        if not sums.noise_squares or not sums.error_squares:
            return
        # Equal values round alike, so they count once.
        sample = evenly_spaced(self.expected, _SAMPLE)
        independent = min(np.unique(sample).size, sums.count_of_elements)
        bias = most = 0.0
        if sums.expected_squares:
            bias = sums.error_times_expected / sums.expected_squares
            chance = math.sqrt(sums.noise_times_expected_squares) / sums.expected_squares
            most = most_bias + _CHANCE * chance * math.sqrt(sums.count_of_elements / independent)
        taken = min(max(bias, -most_bias), most_bias)
        rest = sums.error_squares - taken * (2 * bias - taken) * sums.expected_squares
        slack = 1 + _CHANCE / math.sqrt(independent)
        ratio = math.sqrt(max(rest, 0) / sums.noise_squares) / slack
        if abs(bias) > most:
            ratio = abs(bias) / most if most else math.inf
            direction = "large" if bias > 0 else "small"
            self.overall = f"they are too {direction} on average, by a relative {abs(bias):.2g}"
        elif ratio > 1:
            self.overall = f"their errors are {ratio:.2g} times what rounding can add up to"
        elif self._worst_slice[0] > 1:
            ratio, place = self._worst_slice
            self.overall = (
                f"at {place}, their errors are {ratio:.2g} times what rounding adds up to"
            )
        if self.overall:
            self._mark_the_noisiest()
            self.excess = ratio

    def _mark_the_noisiest(self) -> None:
        """No element is past its bound, so report those that are past a typical error."""
        for share in (1.0, 0.0):
            for block in row_blocks(self.expected.shape):
                part = self._allowance(block)
                self._mark(block, self._error_in(block), part.fixed + share * part.deviation)
            if self.wrong.any():
                return


def _worst_slice(shares: Array, block: Block) -> tuple[float, str]:
    """How far past its limit the worst row or channel is, from each error's share of its bound."""
    worst, squares = (0.0, ""), np.square(shares)
    for axis in (axis for axis, length in enumerate(shares.shape) if length > 1):
        means = squares.mean(tuple(other for other in range(shares.ndim) if other != axis))
        limit = _MOST_OF_A_SLICE * (1 + math.sqrt(_CHANCE * means.size / shares.size))
        index = int(means.argmax()) + (block[axis].start if axis < len(block) else 0)
        worst = max(worst, (math.sqrt(means.max()) / limit, f"index {index} of axis {axis}"))
    return worst


def row_blocks(shape: Shape) -> Iterator[Block]:
    """Blocks that cover a tensor. Each holds whole rows, unless one row is too large."""
    cut_axes = sum(math.prod(shape[axis:]) > _BLOCK for axis in range(len(shape)))
    return blocks(shape[:cut_axes], math.prod(shape[cut_axes:]), _BLOCK)


def distance(expected: Array, actual: Array) -> Array:
    """|actual - expected|: zero for NaN against NaN, and infinite for NaN against a number."""
    if expected.dtype.kind in "fc":
        error = np.asarray(np.abs(actual - expected))
        if (is_nan := np.isnan(error)).any():
            error[is_nan] = np.inf
            error[(expected == actual) | (np.isnan(expected) & np.isnan(actual))] = 0
        return error
    differs = np.asarray(expected != actual)
    if expected.dtype.kind in "iu":
        # At least 1, since float64 cannot tell large integers apart.
        return np.asarray(np.maximum(np.abs(actual.astype(np.float64) - expected), differs))
    return differs.astype(np.float32)


def new_non_finite(expected: Value, actual: Value) -> str | None:
    """The words "a NaN" or "an infinity", if the tensor has one where the reference has none."""
    if form_difference(expected, actual) or computable(as_array(actual)).dtype.kind not in "fc":
        return None
    right, got, kind = as_array(expected), as_array(actual), None
    for block in row_blocks(right.shape):
        wanted, given = computable(part_of(right, block)), computable(part_of(got, block))
        if np.any(np.isnan(given) & ~np.isnan(wanted)):
            return "a NaN"
        if np.any(np.isinf(given) & np.isfinite(wanted) & ~masks_agree(wanted.real, given.real)):
            kind = "an infinity"
    return kind


def element(expected: Array, actual: Array, flat: int) -> Element:
    index = tuple(map(int, np.unravel_index(flat, expected.shape)))
    return Element(index, _plain(expected[index]), _plain(actual[index]))


def _plain(value: Any) -> float | int | str:
    item = value.item() if isinstance(value, np.generic) else value
    return item if isinstance(item, float | int) else str(item)
