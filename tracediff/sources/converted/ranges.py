"""Whether a tensor fits the range that a conversion gave it.

That is judged on the original's values, so a fault upstream cannot make a good range look bad.
"""

from __future__ import annotations

import statistics
from functools import cached_property
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, Value, is_floats
from tracediff.core.masks import is_mask_at_limit
from tracediff.core.precision import precision_of
from tracediff.sources.converted.grid import Grid
from tracediff.sources.converted.pairing import TensorPairing
from tracediff.sources.converted.tensors import as_float32
from tracediff.trace.reader import Trace

# Calibration data covers more than one input does, so some of each range goes unused. A scale is
# too large if its tensor uses this much less of it than the model's typical tensor does...
LESS_THAN_TYPICAL = 6
# ...or less than this in any case.
_LEAST_SHARE = 1 / 32
# From this much less than the typical tensor, a scale is worth a note.
_DOUBTFUL = 3
# Quantisers give these their whole range, however little of it an input uses.
_BOUNDED = ("Softmax", "Sigmoid", "Tanh", "HardSigmoid")


class Ranges:
    def __init__(self, trace: Trace, pairing: TensorPairing) -> None:
        self._trace, self._pairing = trace, pairing
        # What is wrong with each tensor, weight or input that was asked about, as a predicate.
        self.faults: dict[str, str] = {}
        # The narrow float type that a tensor overflowed, if one did.
        self.overflowed: np.dtype[Any] | None = None
        # The share of its range that each activation uses, where that could be too little.
        self._shares: dict[str, float] = {}
        self._judged: dict[tuple[str, bytes], bool] = {}

    def original(self, name: str) -> Value:
        value = self._trace[name] if name in self._trace else self._trace.model.weights[name]
        return as_float32(value) if is_floats(value) else value

    def unclipped(self, name: str) -> Array:
        """The original's values, less what a Relu or Clip after them drops anyway."""
        return self.original(self._pairing.clipped_into(name) or name)

    def is_faulty(self, name: str, grid: Grid, values: Array | None = None) -> bool:
        """`values` stand in for the original's, for a weight that a fusion has rescaled."""
        key = name, grid.low.tobytes() + grid.high.tobytes()
        if key not in self._judged:
            values = self.unclipped(name) if values is None else values
            least = self._least_share(name, grid)
            if fault := grid.fault(values, least):
                self.faults[name] = fault
            elif least and name in self._trace and grid.levels <= 256 and grid.is_judged(values):
                self._shares[name] = grid.share_used(values)
            self._judged[key] = fault is not None
        return self._judged[key]

    def doubts(self) -> list[str]:
        """Sentences on scales that look too large, though calibration may have called for them."""
        return [
            f"{name} uses {share:.0%} of its range, and the typical tensor "
            f"{self._typical_share:.0%}. Its scale is too large, unless other inputs fill it."
            for name, share in sorted(self._shares.items(), key=lambda item: item[1])
            if 0 < share < self._typical_share / _DOUBTFUL and name not in self.faults
        ]

    def check_overflow(self, name: str, dtype: np.dtype[Any]) -> None:
        if peak := self.overflow(name, dtype):
            limit = precision_of(dtype).largest
            self.overflowed = dtype
            self.faults[name] = (
                f"overflows {dtype.name}: it reaches {peak:.3g}, and the limit is {limit:.5g}"
            )

    def overflow(self, name: str, dtype: np.dtype[Any]) -> float:
        """The size of the largest value if `dtype` cannot hold it, else 0. Masks do not count."""
        values = self.original(name)
        if not is_floats(values) or values.itemsize <= dtype.itemsize:
            return 0.0
        counted = np.isfinite(values) & ~is_mask_at_limit(values)
        peak = float(np.abs(values).max(initial=0, where=counted))
        return peak if peak > precision_of(dtype).largest else 0.0

    def _least_share(self, name: str, grid: Grid) -> float:
        if name not in self._trace:  # A weight, whose range is known exactly.
            return 1 / LESS_THAN_TYPICAL
        producer = self._trace.producers.get(name)
        if producer and producer.op in _BOUNDED and np.max(grid.high) <= 1.01:
            return 0.0
        return max(_LEAST_SHARE, self._typical_share / LESS_THAN_TYPICAL)

    @cached_property
    def _typical_share(self) -> float:
        shares = [
            stored.grid.share_used(self.unclipped(name))
            for name, stored in self._pairing.tensors.items()
            if stored.grid
        ]
        return min(statistics.median_high(shares or [0.0]), 1.0)
