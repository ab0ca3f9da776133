"""The backend's output, and the test of whether a hypothesis reproduces it."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, is_float
from tracediff.core.forms import as_array, form_difference
from tracediff.core.precision import FLOAT32
from tracediff.core.scan import typical_size
from tracediff.verdict.bounds import finite_or_zero
from tracediff.verdict.case import Case
from tracediff.verdict.residual import distance

_PROBES = 512
# In eps: what a variant may round by, even where the node itself is exact.
_WIDE_LIMIT = 16
_NARROW_LIMIT = 1
# How many times closer than the right output a hypothesis must come, and a fitted one.
_LEAST_GAIN = 5
_LEAST_FITTED_GAIN = 10
_DECISIVE_GAIN = 200
# The agreement must be as unlikely by chance as this many coin tosses.
_LEAST_BITS = 8
_FEWEST_FITTED = 3
# In units of the tolerance. Misfits below the first are all just rounding.
ROUNDING_FLOOR = 0.02
_NOTABLE_CHANGE = 0.15
_FARTHEST = 1e6


class Fit(NamedTuple):
    # The rms distance left at the wrong elements, in units of the tolerance.
    misfit: float
    # Whether no other hypothesis could fit much better.
    is_decisive: bool


class Target:
    def __init__(self, case: Case) -> None:
        self.case, self.residual = case, case.residual
        self.expected = computable(as_array(case.run.outputs[case.output]))
        self.actual = computable(as_array(case.actual))
        self.is_float = is_float(self.actual.dtype) or self.actual.dtype.kind == "c"
        size = self.actual.size
        self.wrong = (
            np.arange(size) if case.residual is None else np.flatnonzero(case.residual.wrong)
        )
        # A few elements, wrong ones among them, that turn most hypotheses down quickly.
        anywhere = np.random.default_rng(0).integers(size, size=_PROBES)
        self.probes = np.union1d(self.wrong[:: self.wrong.size // _PROBES + 1], anywhere)
        self._probed = self.actual.flat[self.probes]
        self._probed_tolerance = self._tolerance_at(self.probes)

    @cached_property
    def tolerance(self) -> Array:
        """How far each element of a variant may lie from the backend's, in memory order."""
        return self._tolerance_at(None)

    @cached_property
    def relative_error(self) -> float:
        if self.residual is None or not self.is_float:
            return math.inf
        error = np.linalg.norm(self.residual.error.flat[self.probes].astype(np.float64))
        return float(error / np.linalg.norm(finite_or_zero(self.expected.flat[self.probes])))

    @cached_property
    def can_be_fitted(self) -> bool:
        """Many constants fit a tensor that holds only a value or two."""
        if self.residual is None or self.actual.dtype.kind != "f":
            return False
        return np.unique(self.expected.flat[self.probes]).size >= _FEWEST_FITTED

    def may_be(self, variant: Array) -> bool:
        """Whether the probed elements agree. `variant` has the output's size, in any shape."""
        gap = distance(computable(variant.flat[self.probes]), self._probed)
        return bool(np.all(gap <= self._probed_tolerance))

    def gaps(self, variant: Value) -> Array | None:
        """Actual less variant at the probed elements, in units of the tolerance."""
        if not isinstance(variant, np.ndarray) or variant.shape != self.actual.shape:
            return None
        probed = computable(variant.flat[self.probes]).astype(np.float64)
        gaps = np.where(distance(probed, self._probed) == 0, 0, self._probed - probed)
        gaps /= self._probed_tolerance
        return gaps if np.isfinite(gaps).all() else None

    def fit(self, variant: Value, is_fitted: bool) -> Fit | None:
        """None unless the variant is the backend's whole output, and not by chance."""
        if variant is None or form_difference(variant, self.case.actual):
            return None
        if not self.may_be(as_array(variant)):
            return None
        values = computable(as_array(variant)).ravel()
        left = self._in_units(distance(values, self.actual.ravel()))
        if left.max() > 1:
            return None
        misfit = _rms(left[self.wrong])
        if self.residual is None:
            return Fit(misfit, True)
        before = self._error
        # Where the hypothesis changes something, it must be right about that too.
        at_stake = self._in_units(distance(values, self.expected.ravel())) > _NOTABLE_CHANGE
        at_stake[self.wrong] = True
        if is_fitted and np.count_nonzero(at_stake) < _FEWEST_FITTED:
            return None
        gain = _rms(before[at_stake]) / max(_rms(left[at_stake]), ROUNDING_FLOOR)
        if gain < (_LEAST_FITTED_GAIN if is_fitted else _LEAST_GAIN):
            return None
        if self._bits(before[at_stake], left[at_stake]) < _LEAST_BITS:
            return None
        return Fit(misfit, gain > _DECISIVE_GAIN or not self.is_float)

    @cached_property
    def _error(self) -> Array:
        assert self.residual is not None
        return self._in_units(self.residual.error.ravel())

    def _bits(self, before: Array, left: Array) -> float:
        """How much a hypothesis predicted: the digits of floats, the places of other values."""
        if self.is_float:
            return float(np.log2(np.maximum(before / np.maximum(left, ROUNDING_FLOOR), 1)).sum())
        places = before.size * math.log2(self.actual.size / before.size)
        return places + float(np.log2(np.maximum(before, 1)).sum())

    def _in_units(self, error: Array) -> Array:
        # An infinite error where any is tolerated gives NaN, which counts as none.
        return np.minimum(np.fmax(error / self.tolerance, 0), _FARTHEST)

    def _tolerance_at(self, places: Array | None) -> Array:
        def picked(values: Array | float) -> Array:
            spread = np.broadcast_to(values, self.actual.shape)
            return spread.ravel() if places is None else spread.flat[places]

        residual = self.residual
        if not self.is_float:
            return picked(0.5 if residual is None else residual.allowed + 0.5)
        # A variant's rounding follows its own size, which is the backend's.
        case, precision = self.case, self.case.bound.precision
        resolution = case.replay.backend.source.resolution(case.run.node.outputs[case.output])
        eps = min(precision.eps, FLOAT32.eps) or FLOAT32.eps
        relative = eps * _WIDE_LIMIT + precision.is_narrow * precision.eps * _NARROW_LIMIT
        size = finite_or_zero(np.abs(picked(self.actual)))
        typical, right_typical = self._typical_sizes
        if residual is None:
            relative += 2 * case.bound.least_peak
            absolute = float(np.max(resolution.absolute)) + FLOAT32.tiny
            return (relative + resolution.relative) * size + relative * typical + absolute
        allowed = picked(residual.allowed)
        tolerance = (relative + resolution.relative) * size + (relative * typical + FLOAT32.tiny)
        tolerance += picked(resolution.absolute)
        tolerance += allowed * (typical / right_typical if right_typical else 1)
        # What the verdict excused, such as a NaN that came in, says nothing either way.
        tolerance[(picked(residual.error) > allowed) & ~picked(residual.wrong)] = np.inf
        return tolerance

    @cached_property
    def _typical_sizes(self) -> tuple[float, float]:
        is_comparable = self.residual is not None
        return typical_size(self.actual), typical_size(self.expected) if is_comparable else 0.0


def _rms(values: Array) -> float:
    return math.sqrt(np.square(values).mean(dtype=np.float64))
