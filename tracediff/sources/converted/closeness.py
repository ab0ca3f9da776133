"""A quick measure of whether two values are the same tensor, which outliers cannot sway."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from tracediff.core.dtypes import Array, Value, is_string
from tracediff.core.masks import SMALLEST_STAND_IN

# Two tensors are compared at this many places.
_SAMPLED = 2048
# A prime, so that the sample falls on every row and column.
_STRIDE = 2654435761
# Stands in for an infinity, so that equal ones agree and the arithmetic stays finite.
_LARGEST = 1e300
# A value of this size is an attention mask near float32's limit. Measures of error leave it out.
HUGE_MASK = 1e30


def dissimilarity(expected: Value, actual: Value) -> float:
    """About the typical element's relative error.

    Equal tensors give 0, unrelated ones 0.5 to 1, and values of different shapes infinity.
    """
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return 0.0 if type(expected) is type(actual) else math.inf
    if expected.shape != actual.shape:
        return math.inf
    if is_string(expected.dtype) or is_string(actual.dtype) or not expected.size:
        return float(not np.array_equal(expected, actual))
    one, other = _sample(expected), _sample(actual)
    if np.array_equal(one, other):
        return 0.0
    is_mask = (
        (one < -SMALLEST_STAND_IN)
        & (other < -SMALLEST_STAND_IN)
        & (np.minimum(one, other) < -HUGE_MASK)
    )
    sizes = np.abs(one[~is_mask & (one != 0)])
    typical = np.median(sizes) if sizes.size else np.finfo(np.float32).tiny
    errors = np.abs(one - other) / (np.maximum(np.abs(one), np.abs(other)) + typical)
    return math.sqrt(np.mean(np.where(is_mask, 0, errors) ** 2))


def is_distinctive(value: Value) -> bool:
    """Whether the values vary enough that no other tensor is likely to have them by chance."""
    if not isinstance(value, np.ndarray) or is_string(value.dtype) or not value.size:
        return False
    return len(np.unique(_sample(value)[:256])) > 3


def _sample(values: Array) -> Array:
    flat = values.ravel() if values.size <= _SAMPLED else values.flat[_places(values.size)]
    with np.errstate(invalid="ignore"):
        wide = np.real(flat).astype(np.float64)
    return np.nan_to_num(wide, nan=_LARGEST / 2, posinf=_LARGEST, neginf=-_LARGEST)


@lru_cache(64)
def _places(size: int) -> Array:
    return np.arange(_SAMPLED, dtype=np.int64) * _STRIDE % size
