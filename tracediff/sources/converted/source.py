"""A converted model's tensors under the original's names, each with its own precision.

A good scale is allowed its rounding and clipping; a bad one, only the rounding of a good one.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache, partial, reduce

import numpy as np

from tracediff.core.dtypes import Array, Value, is_floats, is_integer
from tracediff.core.graph import Node
from tracediff.core.source import FULL_RESOLUTION, Resolution, Source
from tracediff.reference.region import Regions
from tracediff.sources.converted.given import SMALLEST_FP16_CONSTANT, GivenRounding, difference
from tracediff.sources.converted.grid import Grid
from tracediff.sources.converted.pairing import TensorPairing
from tracediff.sources.converted.ranges import Ranges
from tracediff.sources.converted.shift import shifted
from tracediff.sources.converted.tensors import Converted, Stored, as_float32
from tracediff.sources.sentinels import is_narrowed_sentinel
from tracediff.trace.reader import Trace

# The walk asks about one node's tensors many times over.
_KEPT = 8


class ConvertedSource(Source):
    ran_on_given_inputs = True
    types_are_declared = True

    def __init__(self, trace: Trace, converted: Converted, inputs: dict[str, str], label: str):
        """`inputs` gives the converted model's name for each of the original's inputs."""
        self.pairing = TensorPairing(trace, converted)
        super().__init__(self.pairing.tensors, label)
        self._trace, self._converted = trace, converted
        self._names = self.pairing.names | inputs
        self._regions = Regions(self.pairing.nodes)
        self.ranges = Ranges(trace, self.pairing)
        self._given = GivenRounding(trace, converted, self.pairing, self.ranges)
        # The tensors that are clipped, though their range suits the original's values.
        self.clipped: set[str] = set()
        self._read_error = lru_cache(_KEPT)(self._find_read_error)
        self._resolution = lru_cache(1)(self._find_resolution)

    def __getitem__(self, name: str) -> Value:
        stored = self.pairing.tensors[name]
        value = self._converted.read(stored)
        if stored.grid:
            return self._before_clipping(name, stored, stored.grid, value)
        if is_floats(value):
            self.ranges.check_overflow(name, value.dtype)
        elif isinstance(value, np.ndarray) and self._trace.info(name).is_tensor:
            return _widened(value, self._trace[name])
        return value

    def region(self, name: str) -> list[Node]:
        return [node for node in self._nodes_making(name) if node.op != "Constant"]

    def _nodes_making(self, name: str) -> list[Node]:
        regions = self._regions
        index = regions.producer[name]
        return [regions.nodes[step] for step in (*regions.before(index, self.__contains__), index)]

    def resolution(self, name: str) -> Resolution:
        return self._resolution(name) if name in self else FULL_RESOLUTION

    def read_resolution(self, name: str) -> Resolution:
        error = self._read_error(name)
        return FULL_RESOLUTION if error is None else _absolute(np.abs(error))

    def _find_resolution(self, name: str) -> Resolution:
        stored = self.pairing.tensors[name]
        value = self._converted.read(stored)
        if not is_floats(value) or value.shape != self._trace.info(name).shape:
            return FULL_RESOLUTION
        error: Array | float = 0.0
        if value.dtype == np.float16 and not self._trace.producers[name].reads:
            error = SMALLEST_FP16_CONSTANT
        if self._converted.is_quantised:
            error = error + self._quantisation_error(name, stored, value)
        return _absolute(error)

    def _quantisation_error(self, name: str, stored: Stored, value: Array) -> Array:
        """That of the tensor's own grid, and that which its node's quantised operands bring."""
        error_of = partial(self._operand_error, self._converted.maker(stored))
        before, after = shifted(name, self._nodes_making(name), self._trace, self, error_of) or (
            value,
            value,
        )
        error, grid = np.abs(difference(before, after)), stored.grid
        if grid is None:
            return error
        rounding = grid.rounding(value)
        if self.ranges.is_faulty(name, grid):
            return error + np.minimum(rounding, grid.fair_rounding(self.ranges.original(name)))
        excess = grid.excess(after)
        if (excess > rounding).any():
            self.clipped.add(name)
        return error + rounding + excess

    def _operand_error(self, maker: Node | None, name: str) -> Array | None:
        """A node that reads a tensor itself is spared the rounding of the copy that others read."""
        if maker and name in self and self.pairing.tensors[name] == Stored(self._names[name]):
            return None if self._names[name] in maker.reads else self._read_error(name)
        return self._read_error(name)

    def _find_read_error(self, name: str) -> Array | None:
        """What the converted nodes read, less the tensor as the walk knows it."""
        own_name = self._names.get(name, name)
        found = self._copy_errors(name) if name in self else self._given.errors(name, own_name)
        errors = [*found, self._converted.dynamic_error(own_name)]
        known = [error for error in errors if error is not None and error.any()]
        return reduce(_larger, known) if known else None

    def _copy_errors(self, name: str) -> Iterator[Array]:
        stored = self.pairing.tensors[name]
        forms = {form.name: form for form in self._converted.read_forms(self._names[name])}
        for form in (forms | {stored.name: stored} if stored.grid else forms).values():
            shown = as_float32(self[name])
            error = difference(shown, self._converted.read(form))
            if form.grid is None:
                self.ranges.check_overflow(name, self._converted.values[form.name].dtype)
            elif form.name != stored.name and self.ranges.is_faulty(name, form.grid):
                fair = form.grid.fair_rounding(shown)
                error = np.clip(error, -fair, fair)
            yield error

    def _before_clipping(self, name: str, stored: Stored, grid: Grid, value: Array) -> Array:
        """A quantiser clips early what a Relu or Clip is about to drop. That is no error."""
        raw = self._converted.values.get(stored.raw or "")
        if raw is None or not self.pairing.clipped_into(name) or self.ranges.is_faulty(name, grid):
            return value
        return np.where(grid.excess(raw), raw, value)


def _widened(value: Array, original: Array) -> Array:
    """int32 in place of int64. A limit of the one type, as in a Slice's end, is the other's."""
    integers = is_integer(value.dtype) and is_integer(original.dtype)
    if not integers or value.itemsize >= original.itemsize:
        return value
    wide = value.astype(original.dtype)
    if value.shape == original.shape and value.dtype == np.int32 and original.dtype == np.int64:
        return np.where(is_narrowed_sentinel(value, original), original, wide)
    return wide


def _larger(one: Array, other: Array) -> Array:
    return np.where(np.abs(other) > np.abs(one), other, one)


def _absolute(error: Array | float) -> Resolution:
    if not np.any(error):
        return FULL_RESOLUTION
    return Resolution(absolute=float(error) if np.ndim(error) == 0 else error)
