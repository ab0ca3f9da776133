"""Floating-point precisions."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tracediff.core.blocks import map_elements
from tracediff.core.dtypes import Array, computable, finite_or, float_limits, is_float


class Precision(NamedTuple):
    """Ordered from fine to coarse."""

    eps: float
    # The smallest normal number: anything below may be flushed to zero.
    tiny: float
    largest: float
    name: str

    @property
    def is_narrow(self) -> bool:
        return self.eps > FLOAT32.eps

    @property
    def is_quantised(self) -> bool:
        """float8 and float4 hold codes, as int8 does: nothing is computed in them."""
        return self.eps > BF16.eps

    def rounded(self, values: Array, toward_zero: bool = False) -> Array:
        """With only this precision's digits, in the same type. Nothing overflows."""
        wide = computable(values)
        bits = f"u{wide.itemsize}"
        tiny, exponent_bits = wide.dtype.type(self.tiny), wide.dtype.type(np.inf).view(bits)

        def fill(piece: Array, out: Array) -> None:
            steps = np.maximum(np.abs(piece, out=out), tiny)
            steps.view(bits)[...] &= exponent_bits  # That leaves the power of two below each.
            steps *= self.eps
            (np.trunc if toward_zero else np.rint)(np.divide(piece, steps, out=out), out=out)
            out *= steps

        with np.errstate(all="ignore"):
            is_turned = np.isfortran(wide)
            rounded = map_elements(fill, wide.T).T if is_turned else map_elements(fill, wide)
            return finite_or(rounded.astype(values.dtype, copy=False), values)


@cache
def precision_of(dtype: np.dtype[Any]) -> Precision:
    """A type's precision; integers, booleans and strings have `EXACT`."""
    if not is_float(dtype) and dtype.kind != "c":
        return EXACT
    limits = float_limits(dtype)
    name = {"float16": "fp16", "bfloat16": "bf16"}.get(dtype.name, dtype.name)
    return Precision(float(limits.eps), float(limits.tiny), float(limits.max), name)


EXACT = Precision(0.0, 0.0, float("inf"), "exact")
FLOAT32 = precision_of(np.dtype(np.float32))
FP16 = precision_of(np.dtype(np.float16))
BF16 = FLOAT32._replace(eps=2.0**-7, largest=(2 - 2.0**-7) * 2.0**127, name="bf16")
TF32 = FLOAT32._replace(eps=FP16.eps, name="tf32")
NAMED = {precision.name: precision for precision in (TF32, FP16, BF16)}
