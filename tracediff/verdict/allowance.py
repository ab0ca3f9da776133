"""The error that a tensor may have."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, computable
from tracediff.core.source import Resolution

# A block of a tensor: a slice for each of its leading axes. () is the whole tensor.
Block = tuple[slice, ...]


def part_of(values: Array, block: Block) -> Array:
    """A view, and an array even where the tensor is a scalar."""
    return values[block] if block else values


class Allowance(NamedTuple):
    """An element may be off by `fixed + peak`.

    `fixed` is a worst case that every element may reach at once. `peak` is for noise, which only
    a few elements take that far: so what is left past `fixed` must also be small over the whole
    tensor, in its root mean square and in its bias.
    """

    fixed: Array | float = 0.0
    peak: Array | float = 0.0
    # The noise's root mean square: about twice what right kernels show.
    deviation: Array | float = 0.0
    # The relative error that all elements may share, as when a kernel rounds toward zero.
    bias: float = 0.0

    @classmethod
    def of_resolution(cls, resolution: Resolution, expected: Array, block: Block) -> Allowance:
        """For values that are stored with few digits, or on a grid."""
        if not resolution or computable(expected.flat[:0]).dtype.kind not in "fciu":
            return cls()
        absolute = cls(resolution.absolute).of_block(block, expected.shape).fixed
        size = np.abs(computable(part_of(expected, block)))
        return cls(resolution.relative * size + absolute)

    def plus(self, other: Allowance) -> Allowance:
        """Both allowances at once. Worst cases add up, and independent noises add in squares."""
        if not (np.ndim(other.peak) or other.peak):
            return self._replace(fixed=self.fixed + other.fixed)
        return Allowance(
            self.fixed + other.fixed,
            self.peak + other.peak,
            np.hypot(self.deviation, other.deviation),
            float(np.hypot(self.bias, other.bias)),
        )

    def of_block(self, block: Block, shape: tuple[int, ...]) -> Allowance:
        """A part of an allowance that is for a whole tensor of this shape."""
        if not block:
            return self
        fixed, peak, deviation = (
            np.broadcast_to(values, shape)[block] if np.ndim(values) else values
            for values in (self.fixed, self.peak, self.deviation)
        )
        return Allowance(fixed, peak, deviation, self.bias)


def noise(deviation: Array | float, peak: float, bias: float = 0.0) -> Allowance:
    """An allowance for noise whose worst element may reach `peak` times `deviation`."""
    return Allowance(0.0, peak * deviation, deviation, bias)


def finite_or_zero(values: Array) -> Array:
    is_finite = np.isfinite(values)
    if is_finite.all():  # A plain copy is several times quicker.
        return np.array(values)
    return np.where(is_finite, values, values.dtype.type(0))
