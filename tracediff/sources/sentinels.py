"""int64's limits stand for "no end", as in a Slice. A backend with int32 has its own."""

from __future__ import annotations

import numpy as np

from tracediff.core.dtypes import Array

_SMALLEST_SENTINEL = 2**62


def is_narrowed_sentinel(stored: Array, right: Array) -> Array:
    """Where `right` is such a limit, and the integers `stored` have it clamped or wrapped."""
    is_sentinel = (right >= _SMALLEST_SENTINEL) | (right <= -_SMALLEST_SENTINEL)
    wide, limits = stored.astype(np.int64), np.iinfo(np.int32)
    clamped = np.where(right > 0, wide == limits.max, (wide == limits.min) | (wide == -limits.max))
    return is_sentinel & (clamped | (stored == right.astype(stored.dtype)))
