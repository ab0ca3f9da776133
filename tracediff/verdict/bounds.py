"""The error that rounding can explain, for each element of one node's output."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.core.precision import EXACT, FLOAT32, FP16, Precision
from tracediff.core.scan import typical_size
from tracediff.verdict import magnitudes
from tracediff.verdict.magnitudes import Operation
from tracediff.verdict.rules import Rule

# A narrow type errs by rounding operands and results, not by approximation: a few eps in all.
_NARROW_LIMIT = 2
# An fp16 accumulator's error, for each root of the number of terms, at five deviations.
_FP16_ACCUMULATOR = 0.75
# A bound is a worst case, and noise of its full size at every element would be far worse.
_LIKELY_SHARE = 1 / 5


@dataclass(frozen=True)
class Bound:
    rule: Rule
    operation: Operation
    precision: Precision
    # Whether the backend works in less than the model's type, so that even a move rounds.
    narrowed: bool

    @cached_property
    def terms(self) -> float:
        shapes = [getattr(value, "shape", ()) for value in self.operation.inputs]
        return self.rule.count_terms(self.operation.node, shapes, self.operation.result.shape)

    @property
    def _length_limit(self) -> float:
        return self.rule.length_limit(self.terms)

    @cached_property
    def _typical(self) -> float:
        return 0.0 if self.precision is EXACT else typical_size(self.operation.result)

    @property
    def least_peak(self) -> float:
        """A `Scan.peak` that is allowed whatever the magnitudes are."""
        if self.rule.is_exact or self.precision is EXACT:
            return 0.0
        wide = min(self.precision.eps, FLOAT32.eps) * (self.rule.limit + self._length_limit)
        return wide + (self.precision.eps * _NARROW_LIMIT if self.precision.is_narrow else 0)

    def allowed(self) -> Array:
        return self._allowed(self._typical)

    def likely(self) -> Array:
        """Real rounding. The typical size is a margin, and would swamp the small values."""
        return self._allowed(self._typical if self.rule.nudge else 0.0) * _LIKELY_SHARE

    def _allowed(self, typical: float) -> Array:
        result, precision = self.operation.result, self.precision
        if precision is EXACT:
            return np.zeros((), np.float32)
        size = finite_or_zero(np.abs(result))
        if self.rule.is_exact:
            if self.narrowed:
                return precision.eps * size + precision.tiny
            return np.where(size < precision.tiny, size, 0)  # A flushed denormal.
        magnitude = np.maximum(finite_or_zero(self.rule.magnitude(self.operation)), size)
        # Scaled first, since a mask at the type's limit would overflow.
        eps = min(precision.eps, FLOAT32.eps)
        allowed = (eps * self.rule.limit) * magnitude + (eps * self._length_limit) * size
        allowed += eps * (self.rule.limit + self._length_limit) * typical + precision.tiny
        if precision.is_narrow:
            if self.rule.is_product:
                random = finite_or_zero(magnitudes.of_random_terms(self.operation))
                magnitude = np.minimum(magnitude, size + 1.5 * random)
            allowed += (precision.eps * _NARROW_LIMIT) * (magnitude + typical)
        return allowed

    def accumulator_allowance(self) -> Array | None:
        """What summing in fp16 adds, as ARM and some GPUs do. No hardware sums in bf16."""
        if self.precision != FP16 or not self.terms:
            return None
        size = finite_or_zero(np.abs(self.operation.result))
        return FP16.eps * _FP16_ACCUMULATOR * self.terms**0.5 * (size + self._typical)


def finite_or_zero(values: Array) -> Array:
    return np.where(np.isfinite(values), values, values.dtype.type(0))
