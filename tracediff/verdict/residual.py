"""Element by element: which errors the allowances so far leave unexplained."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, computable, is_float
from tracediff.core.masks import is_mask
from tracediff.core.precision import precision_of
from tracediff.core.report import Element, Mismatch
from tracediff.core.scan import scan, typical_size
from tracediff.core.source import Resolution, Unjudgeable
from tracediff.verdict.bounds import finite_or_zero
from tracediff.verdict.tolerance import Tolerance

_FEWEST_PAIRS = 3
_MOST_PAIRS = 16
# A few worlds can all miss one element; the whole tensor's spread does not.
_POOLED_SPREAD = 2
# Flips of quantised values may add up in the backend where they cancel in every world.
_UNSEEN_SPREAD = 1.5
# Past this relative error, noise that explains a tensor would explain a fault too.
_MOST_DOUBT = 0.25


class Residual:
    """Starts with no error allowed. Use it with numpy's warnings off."""

    def __init__(self, expected: Array, actual: Array) -> None:
        self.expected, self.actual = computable(expected), computable(actual)
        self.is_float = is_float(expected.dtype) or expected.dtype.kind == "c"
        self._precision = precision_of(expected.dtype)
        self.error = distance(self.expected, self.actual)
        self.allowed: Array = np.zeros((), np.float32)
        self.wrong: Array = np.asarray(self.error > 0)

    def __bool__(self) -> bool:
        return bool(self.wrong.any())

    def allow(self, error: Array | float) -> None:
        self.allowed = self.allowed + finite_or_zero(np.asarray(error))
        self.excuse(self.error <= self.allowed)

    def allow_resolution(self, resolution: Resolution) -> None:
        if resolution and self.expected.dtype.kind in "fciu":
            self.allow(resolution.at(np.abs(self.expected)))

    def allow_tolerance(self, tolerance: Tolerance) -> None:
        self.allow_resolution(Resolution(tolerance.rtol, tolerance.atol))

    def excuse(self, elements: Array | bool) -> None:
        self.wrong = np.asarray(self.wrong & ~np.asarray(elements))

    def accept(self, alternative: Array) -> None:
        """Excuse the elements that agree with another right result."""
        if alternative.shape == self.actual.shape:
            self.excuse(distance(computable(alternative), self.actual) <= self.allowed)

    def allow_spread(self, exact: Array, worlds: Iterator[Array | None]) -> None:
        """Allow what rounding noise does to `exact`, taking pairs of worlds while that helps.

        Raises Unjudgeable if the noise leaves no way to tell a fault from rounding.
        """
        exact, fixed = computable(exact), self.allowed
        spread: Array = np.zeros((), np.float32)
        for pair in range(1, _MOST_PAIRS + 1):
            results = list(islice(worlds, 2))
            if not results:
                return
            for result in results:
                if result is not None and result.shape == exact.shape:
                    spread = np.maximum(spread, finite_or_zero(distance(exact, computable(result))))
            before = np.count_nonzero(self.wrong)
            self.allowed = fixed
            self.allow(
                spread * (_UNSEEN_SPREAD if self.is_float else 1)
                + _POOLED_SPREAD * self._pooled(spread)
            )
            if self._precision.is_narrow and not self._precision.is_quantised and spread.any():
                # Noise of less than one step may be rounded away in every world.
                self.allow(self._precision.eps * np.abs(exact))
            left = np.count_nonzero(self.wrong)
            if left and self._is_hopeless():
                return
            if self._is_in_doubt(spread):
                raise Unjudgeable("rounding alone could change it as much as a fault would")
            is_stuck = pair >= _FEWEST_PAIRS and left > 0.9 * before
            if not left or (is_stuck and not self._is_a_tail()):
                return

    def _is_a_tail(self) -> bool:
        """A few elements barely past the spread, as any further world would have too."""
        is_barely = not np.any(self.wrong & (self.error > 2 * self.allowed))
        return is_barely and bool(self.wrong.mean() < 1e-3)

    @cached_property
    def _relative_error(self) -> float:
        return scan(self.expected, self.actual).relative

    def _is_in_doubt(self, spread: Array) -> bool:
        if not self.is_float or not _MOST_DOUBT < self._relative_error < np.inf:
            return False
        return not self or self._pooled(spread) > _MOST_DOUBT * typical_size(self.expected)

    def _is_hopeless(self) -> bool:
        """More worlds fill gaps in the spread. They do not widen much of it many times over."""
        far_off = self.wrong & (self.error > 20 * self.allowed)
        return self.is_float and bool(far_off.mean() > 0.05)

    def _pooled(self, spread: Array) -> float:
        if not self.is_float or self.expected.dtype.kind == "c":
            return 0.0
        # The spread at a mask or a pole says nothing of the other elements.
        unmasked = ~is_mask(finite_or_zero(self.expected))
        return typical_size(np.broadcast_to(spread, unmasked.shape)[unmasked])

    def mismatch(self) -> Mismatch:
        flat = int(np.argmax(np.where(self.wrong, self.error, -1)))
        worst = element(self.expected, self.actual, flat)
        allowed = float(np.broadcast_to(self.allowed, self.wrong.shape)[worst.index])
        return Mismatch(int(np.count_nonzero(self.wrong)), self.wrong.size, worst, allowed)


def distance(expected: Array, actual: Array) -> Array:
    """|actual - expected|: zero for NaN against NaN, and infinite for NaN against a number."""
    differs = np.asarray(expected != actual)
    if expected.dtype.kind in "fc":
        error = np.asarray(np.abs(actual - expected))
        if np.isnan(error).any():
            error[np.isnan(error)] = np.inf
            error[~differs | (np.isnan(expected) & np.isnan(actual))] = 0
        return error
    if expected.dtype.kind in "iu":
        # At least 1, since float64 cannot tell large integers apart.
        return np.asarray(np.maximum(np.abs(actual.astype(np.float64) - expected), differs))
    return differs.astype(np.float32)


def element(expected: Array, actual: Array, flat: int) -> Element:
    index = tuple(map(int, np.unravel_index(flat, expected.shape)))
    return Element(index, _plain(expected[index]), _plain(actual[index]))


def _plain(value: Any) -> float | int | str:
    item = value.item() if isinstance(value, np.generic) else value
    return item if isinstance(item, float | int) else str(item)
