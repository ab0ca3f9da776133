"""Floating-point precisions."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from tracediff.core.dtypes import BFLOAT16, Array, computable, is_float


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
        exponents = np.frexp(np.maximum(np.abs(wide), wide.dtype.type(self.tiny)))[1]
        steps = np.ldexp(wide.dtype.type(self.eps / 2), exponents)
        whole = np.trunc(wide / steps) if toward_zero else np.rint(wide / steps)
        result = np.asarray(whole * steps, values.dtype)
        is_finite = np.isfinite(computable(result))
        return result if is_finite.all() else np.where(is_finite, result, values)


@cache
def precision_of(dtype: np.dtype[Any]) -> Precision:
    """A type's precision; integers, booleans and strings have `EXACT`."""
    if not is_float(dtype) and dtype.kind != "c":
        return EXACT
    limits = ml_dtypes.finfo(dtype)
    name = {"float16": "fp16", "bfloat16": "bf16"}.get(dtype.name, dtype.name)
    return Precision(float(limits.eps), float(limits.tiny), float(limits.max), name)


EXACT = Precision(0.0, 0.0, float("inf"), "exact")
FLOAT32 = precision_of(np.dtype(np.float32))
FP16 = precision_of(np.dtype(np.float16))
BF16 = precision_of(BFLOAT16)
TF32 = FLOAT32._replace(eps=FP16.eps, name="tf32")
NAMED = {precision.name: precision for precision in (TF32, FP16, BF16)}
