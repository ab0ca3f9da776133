"""The values that a quantised tensor can take, and whether they suit the tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from tracediff.core.dtypes import Array, is_float
from tracediff.core.masks import is_mask

# Calibration clips on purpose. A scale is too small when the values reach this far past its
# range, and clipping also costs this share of the tensor's norm...
_MOST_OVERSHOOT = 1.5
_MOST_LOST = 0.1
# ...or this larger one, if so few elements are clipped that they are outliers.
_MOST_LOST_TO_OUTLIERS = 0.3
_OUTLIERS = 0.001
# A scale is not too large while the tensor has this many levels, whatever it leaves unused.
_ENOUGH_LEVELS = 32
# Quantising and dequantising each round in float32, which shows at a tie.
_FLOAT32_ROUNDING = 2.0**-22
# Fewer elements than this may all be small by chance.
_FEWEST_TO_JUDGE = 8


@dataclass(frozen=True)
class Grid:
    """`scale` and `zero` broadcast against the tensor; `codes` is the quantised type."""

    scale: Array
    zero: Array
    codes: np.dtype[Any]

    @classmethod
    def of(cls, codes: Array, scale: Array, zero: Array | None, axis: int, block: int) -> Grid:
        """From the operands and attributes of a QuantizeLinear or DequantizeLinear."""

        def spread(values: Array) -> Array:
            values = values.astype(np.float32)
            if values.size == 1:
                return values.reshape(())
            if block:
                return np.repeat(values, block, axis).take(range(codes.shape[axis]), axis)
            return values.reshape(-1, *[1] * (codes.ndim - 1 - axis % codes.ndim))

        return cls(spread(scale), spread(np.zeros(()) if zero is None else zero), codes.dtype)

    @property
    def _limits(self) -> Any:
        return (ml_dtypes.finfo if is_float(self.codes) else ml_dtypes.iinfo)(self.codes)

    @property
    def levels(self) -> int:
        return int(2**self._limits.bits)

    @property
    def low(self) -> Array:
        return (float(self._limits.min) - self.zero) * self.scale

    @property
    def high(self) -> Array:
        return (float(self._limits.max) - self.zero) * self.scale

    def coarsest(self) -> Grid:
        """One grid for the whole tensor, for when its axes are not known."""
        index = np.argmax(self.scale)
        scale, zero = np.broadcast_arrays(self.scale, self.zero)
        return Grid(np.asarray(scale.flat[index]), np.asarray(zero.flat[index]), self.codes)

    def dequantize(self, codes: Array) -> Array:
        return np.asarray((codes.astype(np.float32) - self.zero) * self.scale)

    def rounding(self, values: Array) -> Array:
        """The most that rounding to the grid moves each value."""
        if not is_float(self.codes):
            return np.abs(self.scale) / 2 + _FLOAT32_ROUNDING * np.abs(values)
        smallest = float(self._limits.smallest_subnormal) * self.scale
        return np.maximum(np.abs(values) * float(self._limits.eps), smallest) / 2

    def fair_rounding(self, values: Array) -> float:
        """As `rounding`, had the scale been chosen for these values."""
        return 2 * _largest(values) / min(self.levels, 2**16) / 2

    def excess(self, values: Array) -> Array:
        """How far each value lies outside the range."""
        return np.abs(values - np.clip(values, self.low, self.high))

    def share_used(self, values: Array) -> float:
        """How far the values reach towards the nearer end of the range; 1 is all the way."""
        values = np.where(np.isfinite(values) & ~is_mask(values), values, 0)
        ends = np.where(values > 0, self.high, self.low)
        shares = np.divide(values, ends, out=np.zeros(values.shape, np.float32), where=ends != 0)
        return float(shares.max(initial=0))

    def is_judged(self, values: Array) -> bool:
        """Whether a range that these values leave unused says anything of the scale."""
        return values.size >= _FEWEST_TO_JUDGE and not is_float(self.codes)

    def fault(self, values: Array, least_share: float) -> str | None:
        """Why the scale is wrong for these float values, if it is."""
        if not values.size or not np.isfinite(values).all():
            return None
        span = f"it spans {_span(values, values)}, and the scale {_span(self.low, self.high)}"
        if clipped := self._saturated(values):
            return f"saturates {self.codes.name} in {clipped:,} of {values.size:,} elements: {span}"
        share = self.share_used(values)
        if self.is_judged(values) and 0 < share < min(least_share, _ENOUGH_LEVELS / self.levels):
            return f"has a scale about {1 / share:.0f} times too large: {span}"
        return None

    def _saturated(self, values: Array) -> int:
        """The number of elements that are clipped, if that is more than calibration would do."""
        excess = self.excess(values).astype(np.float64)
        reach = np.maximum(np.abs(self.low), np.abs(self.high))
        if not (excess > (_MOST_OVERSHOOT - 1) * reach).any():
            return 0
        clipped = int(np.count_nonzero(excess > self.rounding(values)))
        most = _MOST_LOST_TO_OUTLIERS if clipped < _OUTLIERS * values.size else _MOST_LOST
        lost = np.linalg.norm(excess) / np.linalg.norm(values.astype(np.float64))
        return clipped if lost > most else 0


def _largest(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values) & ~is_mask(values)]).max(initial=0))


def _span(low: Array, high: Array) -> str:
    return f"[{float(np.min(low)):.3g}, {float(np.max(high)):.3g}]"
