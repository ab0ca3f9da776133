"""Whether an activation fits the range that a conversion gave it.

That is judged on the original's values, so a fault upstream cannot make a good range look bad.
"""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, computable
from tracediff.core.masks import is_deep_mask
from tracediff.core.precision import precision_of
from tracediff.sources.converted.grid import Grid
from tracediff.sources.converted.pairs import Pairs
from tracediff.sources.converted.run import is_reals
from tracediff.sources.converted.weights import overflow

# Calibration data covers more than one input does, so some of each range goes unused. A scale is
# too large if its tensor's share of the range is this many times less than the median tensor's.
_LESS_THAN_TYPICAL = 6
# A smaller share than this is too little, whatever the other tensors use.
_LEAST_SHARE = 1 / 32
# A share this many times less than the median gets a note, since other inputs may fill the range.
_DOUBTFUL = 3
# Quantisers give these operators their whole range, however little of it an input uses.
_BOUNDED = ("Softmax", "Sigmoid", "Tanh", "HardSigmoid")


class Ranges:
    """What is wrong with the scales of one conversion's activations."""

    def __init__(self, pairs: Pairs) -> None:
        self._pairs, self._original = pairs, pairs.original
        # By tensor or graph input, the end of a sentence on what is wrong with its scale.
        self.faults: dict[str, str] = {}
        gridded = list(self._grid_owners())
        shares = {name: grid.share_used(self._unclipped(name)) for name, grid in gridded}
        self._typical = min(statistics.median_high([*shares.values()] or [0.0]), 1.0)
        # The share of its range that each tensor uses, where that could be too little.
        self._shares: dict[str, float] = {}
        for name, grid in gridded:
            values, least = self._unclipped(name), self._least_share(name, grid)
            if fault := grid.fault(values, least):
                self.faults[name] = fault
            elif least and grid.levels <= 256 and grid.can_show_waste(values):
                self._shares[name] = shares[name]

    def grids(self, name: str) -> list[Grid]:
        """The fixed grids that the conversion rounds a tensor to."""
        converted, pair = self._pairs.converted, self._pairs[name]
        if name in self._original.constants or not self._original.holds_reals(name):
            return []
        found, waiting = [], [pair.root]
        while waiting:
            copy = waiting.pop()
            grid = converted.grid_of(copy)
            found += [grid] if grid and not self._is_looked_up(copy) else []
            waiting += (later for later in converted.copies(copy) if later not in self._pairs.roots)
        return found

    def doubts(self) -> list[str]:
        """Sentences on scales that look too large, though calibration may have called for them."""
        return [
            f"{name} uses {share:.0%} of its range, where a typical tensor uses "
            f"{self._typical:.0%}. Its scale is too large, unless other inputs fill it."
            for name, share in sorted(self._shares.items(), key=lambda item: item[1])
            if 0 < share < self._typical / _DOUBTFUL
        ]

    def overflow(self, name: str, dtype: np.dtype[Any]) -> str | None:
        """The end of a sentence, if `dtype` cannot hold the original's values other than masks."""
        values = self._original[name]
        if not is_reals(values) or values.itemsize <= dtype.itemsize:
            return None
        counted = np.isfinite(values) & ~is_deep_mask(values)
        peak, limit = (
            float(np.abs(values).max(initial=0, where=counted)),
            precision_of(dtype).largest,
        )
        return overflow(dtype.name, peak, limit) if peak > limit else None

    def _is_looked_up(self, codes: str) -> bool:
        """Whether the codes are rows of a quantised table, whose scale is judged as a weight's."""
        converted = self._pairs.converted
        node = converted.producers.get(codes)
        return node is not None and node.op == "Gather" and node.inputs[0] in converted.constants

    def _grid_owners(self) -> Iterator[tuple[str, Grid]]:
        """Each grid with the tensor that it was chosen for.

        A tensor that only takes over its input's grid, as a MaxPool's result does, is left out.
        """
        keys: dict[str, set[bytes]] = {}
        for name in (*self._original.trace.header.inputs, *self._original.producers):
            node = self._original.producers.get(name)
            reads = node.reads if node else ()
            inherited = {key for read in reads for key in keys.get(read, ())}
            if name not in self._pairs:
                keys[name] = inherited
                continue
            grids = {grid.key: grid for grid in self.grids(name)}
            keys[name] = set(grids)
            yield from ((name, grid) for key, grid in grids.items() if key not in inherited)

    def _unclipped(self, name: str) -> Array:
        """The original's values, less what a Relu or Clip after them drops anyway."""
        reader = self._original.sole_reader(name)
        if reader and reader.op in ("Relu", "Clip") and reader.inputs[0] == name:
            name = reader.outputs[0]
        return computable(self._original[name])

    def _least_share(self, name: str, grid: Grid) -> float:
        producer = self._original.producers.get(name)
        if producer and producer.op in _BOUNDED and np.max(grid.high) <= 1.01:
            return 0.0
        return max(_LEAST_SHARE, self._typical / _LESS_THAN_TYPICAL)
