"""How far a conversion's rounding has moved the inputs and weights, which no node makes."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tracediff.core.dtypes import Array, is_floats
from tracediff.core.masks import masks_agree
from tracediff.core.precision import precision_of
from tracediff.core.scan import scan
from tracediff.sources.converted.grid import Grid
from tracediff.sources.converted.pairing import TensorPairing
from tracediff.sources.converted.ranges import LESS_THAN_TYPICAL, Ranges
from tracediff.sources.converted.tensors import Converted, Stored, as_float32
from tracediff.trace.reader import Trace

# Converters raise tiny constants to about this, so that an epsilon does not become zero.
SMALLEST_FP16_CONSTANT = 2.0**-23


class GivenRounding:
    def __init__(
        self, trace: Trace, converted: Converted, pairing: TensorPairing, ranges: Ranges
    ) -> None:
        self._trace, self._converted = trace, converted
        self._pairing, self._ranges = pairing, ranges

    def errors(self, name: str, own_name: str) -> Iterator[Array]:
        """For each rounded copy of `name`, as much of its signed error as rounding accounts for."""
        if name not in self._trace.header.weights and name not in self._trace.header.inputs:
            return
        original = self._ranges.original(name)
        if not is_floats(original):
            return
        if folded := self._folded(name, original):
            factors = _channel_factors(original, self._converted.read(folded))
            error = self._error(name, original * factors, folded)
            # A channel that was quantised to zeros has lost all of its weights.
            yield np.where(factors == 0, -original, error / np.where(factors == 0, 1, factors))
            return
        forms = [*map(self._converted.find, (own_name, f"{name}_Transposed"))]
        forms += self._converted.read_forms(own_name)
        for form in {form.name: form for form in forms if form}.values():
            if _is_transposed(original, self._converted.read(form)):
                yield self._error(name, original.T, form).T
            else:
                yield self._error(name, original, form)

    def _folded(self, name: str, original: Array) -> Stored | None:
        """A Conv's weight, if the Conv has swallowed the nodes after it."""
        for node in self._pairing.readers.get(name, ()):
            if node.op == "Conv" and node.inputs[1] == name and self._pairing.is_rescaled(node):
                maker = self._pairing.counterpart(node)
                stored = self._converted.find(maker.inputs[1]) if maker else None
                if stored and self._converted.values[stored.name].shape == original.shape:
                    return stored
        return None

    def _error(self, name: str, original: Array, form: Stored) -> Array:
        value = self._converted.read(form)
        same_shape = is_floats(value) and value.shape == original.shape
        if form.grid:
            grid = form.grid if same_shape else form.grid.coarsest()
            most = self._most_quantisation_error(name, original, grid)
        elif is_floats(value) and value.itemsize < original.itemsize:
            self._ranges.check_overflow(name, value.dtype)
            most = precision_of(value.dtype).eps * np.abs(original) + SMALLEST_FP16_CONSTANT
            if same_shape:
                most = np.where(masks_agree(original, as_float32(value)), 0, most)
        else:
            return np.zeros((), np.float32)
        return np.clip(difference(original, value), -most, most) if same_shape else most

    def _most_quantisation_error(self, name: str, original: Array, grid: Grid) -> Array:
        rounding, fair = grid.rounding(original), grid.fair_rounding(original)
        if self._ranges.is_faulty(name, grid, original):
            return np.minimum(rounding, fair)
        if original.ndim > 1 and name not in self._trace:
            # One channel's scale may be too large where the others' are not.
            rounding = np.minimum(rounding, LESS_THAN_TYPICAL * fair)
        return rounding + grid.excess(original)


def difference(one: Array, other: Array) -> Array:
    """`other - one`, but zero where either is not finite: an overflow is no rounding."""
    with np.errstate(all="ignore"):
        error = as_float32(other) - as_float32(one)
    return np.where(np.isfinite(error), error, np.float32(0))


def _is_transposed(original: Array, value: Array) -> bool:
    """A quantiser turns a Gemm into a MatMul, and transposes its weight, under either name."""
    if original.ndim != 2 or not is_floats(value) or value.T.shape != original.shape:
        return False
    if value.shape != original.shape:
        return True
    return scan(original.T, value).error_square < scan(original, value).error_square


def _channel_factors(original: Array, folded: Array) -> Array:
    """What each output channel was multiplied by, as a least-squares fit."""
    axes = tuple(range(1, original.ndim))
    squares = np.maximum((original * original).sum(axes, keepdims=True), 1e-30)
    return (original * as_float32(folded)).sum(axes, keepdims=True) / squares
