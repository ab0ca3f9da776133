"""A converted model's tensors under the original's names, each with its own precision.

A good scale is allowed its rounding and clipping; a bad one, only the rounding of a good one.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tracediff.conversion.converted import Converted, Stored, as_float32, is_floats
from tracediff.conversion.given import SMALLEST_FP16_CONSTANT, Given, distance
from tracediff.conversion.grid import Grid
from tracediff.conversion.pairing import Pairing
from tracediff.conversion.ranges import CLIPPING, Ranges
from tracediff.dtypes import Array, Value, is_integer
from tracediff.source import EXACT, Resolution, Source
from tracediff.trace.reader import Trace

# By this share of the range, error from earlier nodes may push a value further out of it.
_DRIFT = 0.1


class ConvertedSource(Source):
    def __init__(self, trace: Trace, converted: Converted, inputs: dict[str, str], label: str):
        """`inputs` gives the converted model's name for each of the original's inputs."""
        self.pairing = Pairing(trace, converted)
        super().__init__(self.pairing.tensors, label)
        self._trace, self._converted = trace, converted
        self._names = self.pairing.names | inputs
        self.ranges = Ranges(trace, self.pairing)
        self._given = Given(trace, converted, self.pairing, self.ranges)

    def __getitem__(self, name: str) -> Value:
        stored = self.pairing.tensors[name]
        value = self._converted.read(stored)
        if stored.grid:
            shown_raw = self._shown_raw(name, stored)
            if shown_raw is not None:
                return np.where(shown_raw, self._converted.values[stored.raw or ""], value)
        elif is_floats(value):
            self.ranges.check_overflow(name, value.dtype)
        elif isinstance(value, np.ndarray) and self._trace.info(name).is_tensor:
            return _widened(value, self._trace[name])
        return value

    def resolution(self, name: str) -> Resolution:
        stored = self.pairing.tensors.get(name)
        if stored is None:
            return EXACT
        value = self._converted.read(stored)
        if stored.grid is None:
            constant = stored.name not in self._converted.producers
            constant = constant or self._trace.producers[name].op == "Constant"
            if constant and is_floats(value) and value.dtype == np.float16:
                return Resolution(absolute=SMALLEST_FP16_CONSTANT)
            return EXACT
        grid = stored.grid
        rounding = grid.rounding(value)
        if self.ranges.is_faulty(name, grid):
            return _absolute(np.minimum(rounding, grid.fair_rounding(self.ranges.original(name))))
        clipping = self._mild_clipping(name, grid)
        raw = self._raw(name, stored)
        if raw is not None:
            return _absolute(rounding + np.minimum(grid.excess(raw), clipping))
        at_end = (value >= grid.high - rounding) | (value <= grid.low + rounding)
        # A range that ends at zero stands for a Relu, which the replay applies too.
        return _absolute(rounding + np.where(at_end & (value != 0), clipping, 0))

    def read_resolution(self, name: str) -> Resolution:
        stored = self.pairing.tensors.get(name)
        own_name = self._names.get(name, name)
        errors = (
            self._reading_errors(name, stored) if stored else self._given.errors(name, own_name)
        )
        step = self._converted.dynamic_step(own_name)
        return _absolute(_largest([*errors, np.float32(step / 2)]))

    def _reading_errors(self, name: str, stored: Stored) -> Iterator[Array]:
        """Between a tensor as shown, and the copies of it that other nodes read."""
        forms = self._converted.read_forms(self._names[name])
        if stored.grid and stored not in forms:
            forms.append(stored)
        shown = as_float32(self[name]) if forms else None
        for form in forms:
            assert shown is not None
            error = distance(shown, self._converted.read(form))
            if form.grid and self.ranges.is_faulty(name, form.grid) and not stored.grid:
                error = np.minimum(error, form.grid.fair_rounding(shown))
            yield error

    def _mild_clipping(self, name: str, grid: Grid) -> Array:
        return grid.excess(self.ranges.mattering(name)) + _DRIFT * (grid.high - grid.low)

    def _raw(self, name: str, stored: Stored) -> Array | None:
        """The value before quantisation, if the converted model computes that very thing."""
        raw = self._converted.values.get(stored.raw or "")
        op, maker = self._trace.producers[name].op, self._converted.maker(stored)
        if raw is None or op not in CLIPPING or (maker and maker.op == op):
            return raw
        return np.maximum(raw, 0) if op == "Relu" else None

    def _shown_raw(self, name: str, stored: Stored) -> Array | None:
        """Where to show the unclipped value: a good scale is not to blame for a wild input."""
        raw, grid = self._raw(name, stored), stored.grid
        if raw is None or grid is None or name in self._trace.outputs:
            return None
        wild = grid.excess(raw) > self._mild_clipping(name, grid)
        reader = self.pairing.sole_reader(name)
        if reader and reader.op in CLIPPING:
            wild |= (raw < grid.low) & (grid.low <= 0) & (self.ranges.mattering(name) >= grid.low)
        return wild if wild.any() and not self.ranges.is_faulty(name, grid) else None


def _widened(value: Array, original: Array) -> Array:
    """int32 in place of int64. A limit of the one type, as in a Slice's end, is the other's."""
    if (
        not (is_integer(value.dtype) and is_integer(original.dtype))
        or value.itemsize >= original.itemsize
    ):
        return value
    wide = value.astype(original.dtype)
    if value.shape == original.shape and value.dtype == np.int32 and original.dtype == np.int64:
        limits = np.iinfo(np.int32)
        no_end = (original >= 2**62) | (original <= -(2**62))
        return np.where(no_end & (np.abs(wide) >= limits.max), original, wide)
    return wide


def _largest(errors: list[Array]) -> Array:
    return np.maximum.reduce(np.broadcast_arrays(*errors)) if len(errors) > 1 else errors[0]


def _absolute(error: Array) -> Resolution:
    if not np.any(error):
        return EXACT
    return Resolution(absolute=float(error) if np.ndim(error) == 0 else error)
