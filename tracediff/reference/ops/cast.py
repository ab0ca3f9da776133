"""Cast and CastLike."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracediff.core.dtypes import (
    Array,
    computable,
    float_limits,
    is_extension,
    is_float,
    is_string,
)
from tracediff.reference.element_types import numbered_type
from tracediff.reference.registry import Call, operator


@operator("Cast", since=6)
def cast(x: Array, *, to: int, call: Call, **rounding: Any) -> Array:
    return _converted(x, numbered_type(to), call.opset, **rounding)


@operator("CastLike")
def cast_like(x: Array, like: Array, *, call: Call, **rounding: Any) -> Array:
    return _converted(x, like.dtype, call.opset, **rounding)


def _converted(
    x: Array, dtype: np.dtype[Any], opset: int, saturate: int = 1, round_mode: str = "up"
) -> Array:
    if is_string(dtype):
        return x if is_string(x.dtype) else _texts(computable(x))
    if is_string(x.dtype):
        x = _numbers(x, dtype)
    if not is_extension(dtype):
        return x.astype(dtype, copy=False)
    x = computable(x)
    if dtype.name == "float8_e8m0fnu":
        from onnx.numpy_helper import to_float8e8m0

        return np.asarray(to_float8e8m0(x, bool(saturate), round_mode)).astype(dtype)
    if saturate and dtype.name.startswith("float8"):
        limit = float(float_limits(dtype).max)
        # Until opset 24, the types without an infinity or a negative zero turn it into NaN.
        spared = np.isinf(x) & (opset < 24 and dtype.name.endswith("fnuz"))
        x = np.where(spared, x, np.clip(x, -limit, limit))
    return x.astype(dtype)


def _texts(x: Array) -> Array:
    if is_float(x.dtype):
        texts = [_float_text(value) for value in x.flat]
    else:
        texts = [str(int(value)) for value in x.flat]
    return np.array(texts, object).reshape(x.shape)


def _float_text(value: np.floating[Any]) -> str:
    """The spec asks for plain notation, and leaves the digits open: the fewest that read back."""
    text = np.format_float_positional(value, trim="-")
    return {"nan": "NaN", "inf": "INF", "-inf": "-INF"}.get(text, text)


def _numbers(texts: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind not in "iu":
        return np.array([float(text) for text in texts.flat]).reshape(texts.shape)
    # Through a float, the digits of a large integer would be lost.
    whole = [int(text) if text.strip(" +-").isdigit() else int(float(text)) for text in texts.flat]
    return np.array([number % 2**64 for number in whole], np.uint64).reshape(texts.shape)
