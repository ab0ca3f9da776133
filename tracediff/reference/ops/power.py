"""Pow. numpy's own is a hundred times slower on negative bases, and refuses some integers."""

from __future__ import annotations

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.registry import operator


@operator("Pow", since=7)
def power(base: Array, exponent: Array) -> Array:
    """The result has the type of `base`."""
    if base.dtype.kind in "iu" and exponent.dtype.kind in "iu":
        return _integer_power(base, exponent)
    if base.dtype.kind == "f" and exponent.size == 1 and exponent.ndim <= base.ndim:
        if exponent.item() == 2:
            return np.square(base)
        if exponent.item() == 3:
            cube = np.square(base)
            cube *= base
            return cube
    # numpy's promotion is wide enough to hold both operands.
    magnitude = np.power(np.abs(base, dtype=np.result_type(base, exponent)), exponent)
    negative = np.signbit(base)
    if negative.any():
        odd = np.abs(np.fmod(exponent, 2)) == 1
        magnitude = np.where(negative & odd, -magnitude, magnitude)
        no_real_root = (base < 0) & np.isfinite(base) & (exponent != np.floor(exponent))
        magnitude = np.where(no_real_root, np.nan, magnitude)
    return np.asarray(magnitude).astype(base.dtype, copy=False)


def _integer_power(base: Array, exponent: Array) -> Array:
    """A negative exponent gives a fraction, which truncates to 0 unless the base is 1 or -1."""
    whole = np.power(base.astype(np.int64), np.abs(exponent.astype(np.int64)))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole).astype(base.dtype)
