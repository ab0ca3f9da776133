"""Values of any form (tensor, sequence, map, optional) as one array that can be compared."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, Value, describe, is_float, is_string, type_name


def as_array(value: Value) -> Array:
    """A tensor itself; otherwise all the elements that the value holds, in order."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, dict):
        return np.array([value[key] for key in sorted(value)], np.float32)
    parts = [as_array(item).ravel() for item in value or ()]
    return np.concatenate(parts) if parts else np.zeros(0, np.float32)


def form_difference(expected: Value, actual: Value) -> str | None:
    """How the shapes or types differ, if they do. Float types differ only in precision."""
    are_arrays = type(expected) is type(actual) is np.ndarray
    if are_arrays and expected.dtype is actual.dtype and expected.shape == actual.shape:
        return None
    if _form(expected) == _form(actual):
        return None
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        differences = enumerate(map(form_difference, expected, actual))
        return next(
            f"item {index}: {difference}" for index, difference in differences if difference
        )
    return f"expected {describe(expected)}, actual {describe(actual)}"


def _form(value: Value) -> Any:
    if isinstance(value, np.ndarray):
        dtype = value.dtype
        if is_float(dtype):
            return "float", value.shape
        return "string" if is_string(dtype) else type_name(dtype), value.shape
    if isinstance(value, list):
        return [_form(item) for item in value]
    return set(value) if isinstance(value, dict) else None
