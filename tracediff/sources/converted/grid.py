"""The values that a quantised tensor can take, and whether they suit the tensor.

A quantised tensor holds *codes*, each of which stands for (code - zero point) * scale. Those values
are its *grid*, and the distance between two neighbours is a *step*.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, float_limits, integer_limits, is_float
from tracediff.core.masks import is_mask
from tracediff.reference.ops.quantisation import dequantise, spread

# Calibration clips on purpose. A scale is too small only if the values reach this many times past
# its range, and clipping also costs this share of the tensor's norm.
_MOST_OVERSHOOT = 1.5
_MOST_LOST = 0.1
# The share that clipping may cost if so few elements are clipped that they are outliers.
_MOST_LOST_TO_OUTLIERS = 0.3
_OUTLIERS = 0.001
# A scale is not too large while the tensor uses this many codes: an eighth of an 8-bit range.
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
    def of(
        cls,
        shape: tuple[int, ...],
        codes: np.dtype[Any],
        scale: Array,
        zero: Array | None,
        axis: int,
        block: int = 0,
    ) -> Grid:
        """For a tensor of `shape`, from parameters laid out as a QuantizeLinear takes them."""

        def laid_out(values: Array) -> Array:
            return spread(
                (values if block else values.ravel()).astype(np.float32), shape, axis, block
            )

        return cls(laid_out(scale), laid_out(np.zeros(()) if zero is None else zero), codes)

    @property
    def _limits(self) -> Any:
        return (float_limits if is_float(self.codes) else integer_limits)(self.codes)

    @property
    def levels(self) -> int:
        return int(2**self._limits.bits)

    @property
    def _ends(self) -> tuple[Array, Array]:
        """The values of the least and the greatest code. A negative scale exchanges them."""
        least, most = float(self._limits.min), float(self._limits.max)
        return (least - self.zero) * self.scale, (most - self.zero) * self.scale

    @property
    def low(self) -> Array:
        return np.minimum(*self._ends)

    @property
    def high(self) -> Array:
        return np.maximum(*self._ends)

    @property
    def key(self) -> bytes:
        """Bytes that are the same for equal grids."""
        return self.low.tobytes() + self.high.tobytes()

    def rearranged(self, move: Callable[[Array], Array], shape: tuple[int, ...]) -> Grid:
        """The grid of a tensor of `shape`, after `move` has selected or reordered its elements."""
        scale, zero = (
            move(np.broadcast_to(values, shape)) if values.ndim else values
            for values in (self.scale, self.zero)
        )
        return Grid(scale, zero, self.codes)

    def nearest(self, values: Array) -> Array:
        """Each value, rounded to the grid."""
        clipped = np.clip(values, self.low, self.high)
        steps = np.divide(clipped, self.scale, out=np.zeros(clipped.shape), where=self.scale != 0)
        codes = steps + self.zero
        return self.dequantize(codes.astype(self.codes) if is_float(self.codes) else np.rint(codes))

    def dequantize(self, codes: Array) -> Array:
        return dequantise(codes, self.scale, self.zero)

    def rounding(self, values: Array) -> Array:
        """The most that rounding to the grid moves each value."""
        if not is_float(self.codes):
            return np.abs(self.scale) / 2 + _FLOAT32_ROUNDING * np.abs(values)
        smallest = float(self._limits.smallest_subnormal) * self.scale
        return np.maximum(np.abs(values) * float(self._limits.eps), smallest) / 2

    def excess(self, values: Array) -> Array:
        """How far each value lies outside the range."""
        return np.abs(values - np.clip(values, self.low, self.high))

    def share_used(self, values: Array) -> float:
        """How far the values reach towards the nearer end of the range; 1 is all the way."""
        values = np.where(np.isfinite(values) & ~is_mask(values), values, 0)
        ends = np.where(values > 0, self.high, self.low)
        shares = np.divide(values, ends, out=np.zeros(values.shape, np.float32), where=ends != 0)
        return float(shares.max(initial=0))

    def can_show_waste(self, values: Array) -> bool:
        """Whether these values can show that the scale is too large. Float codes never do."""
        return values.size >= _FEWEST_TO_JUDGE and not is_float(self.codes)

    def fault(self, values: Array, least_share: float) -> str | None:
        """The end of a sentence on why the scale is wrong for these activations, if it is.

        They should use at least `least_share` of the range.
        """
        if not values.size or not np.isfinite(values).all():
            return None
        if saturation := self.saturation(values):
            return saturation
        share = self.share_used(values)
        if self.can_show_waste(values) and 0 < share < min(
            least_share, _ENOUGH_LEVELS / self.levels
        ):
            return f"has a scale about {1 / share:.0f} times too large: {self._spans(values)}"
        return None

    def is_exceeded(self, values: Array) -> bool:
        """Whether some value reaches far past the range."""
        reach = np.maximum(np.abs(self.low), np.abs(self.high))
        return bool((self.excess(values) > (_MOST_OVERSHOOT - 1) * reach).any())

    def saturation(self, values: Array) -> str | None:
        """The end of a sentence, if more is clipped than calibration would clip."""
        if not self.is_exceeded(values):
            return None
        excess = self.excess(values).astype(np.float64)
        clipped = int(np.count_nonzero(excess > self.rounding(values)))
        most = _MOST_LOST_TO_OUTLIERS if clipped < _OUTLIERS * values.size else _MOST_LOST
        if np.linalg.norm(excess) <= most * np.linalg.norm(values.astype(np.float64)):
            return None
        count = f"{clipped:,} of {values.size:,} elements"
        return f"saturates {self.codes.name} in {count}: {self._spans(values)}"

    def _spans(self, values: Array) -> str:
        covered = _span(self.low, self.high)
        return f"it spans {_span(values, values)}, and the scale covers {covered}"


def _span(low: Array, high: Array) -> str:
    return f"[{float(np.min(low)):.3g}, {float(np.max(high)):.3g}]"
