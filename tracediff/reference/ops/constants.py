"""Tensors made from attributes and sizes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx import helper

from tracediff.dtypes import Array, is_float
from tracediff.reference.registry import operator

_LISTED_TYPES = {"float": np.float32, "int": np.int64, "string": object}


@operator("Constant")
def constant(**attributes: Any) -> Array:
    if len(attributes) != 1:
        raise ValueError(f"it needs exactly one value, and has {len(attributes)}")
    ((name, value),) = attributes.items()
    if isinstance(value, np.ndarray):
        return value
    return np.array(value, _LISTED_TYPES[name.removeprefix("value_").removesuffix("s")])


@operator("Range")
def range_(start: Array, limit: Array, delta: Array, stash_type: int = 1) -> Array:
    if not delta.item():
        raise ValueError("delta is 0")
    if not is_float(start.dtype):
        steps = range(start.item(), limit.item(), delta.item())
        return start.item() + np.arange(len(steps)) * delta.item()
    stash = helper.tensor_dtype_to_np_dtype(stash_type)
    first, last, step = (
        value.astype(stash if value.itemsize < 4 else value.dtype).reshape(())
        for value in (start, limit, delta)
    )
    # The count is the spec's formula in the tensors' own type, where 0.3 / 0.1 is exactly 3.
    count = max(math.ceil((last - first) / step), 0)
    return float(first) + np.arange(count) * float(step)
