"""ONNX values and element types, as numpy holds them."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, DType]
Shape: TypeAlias = tuple[int, ...]
# A tensor (strings are object arrays of str), a sequence (list), a map (dict) or an empty
# optional (None). An optional that has an element is that element.
Value: TypeAlias = Any

# The element types, by their numbers in TensorProto.
TYPE_NAMES = """
    undefined float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64
    complex64 complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4
    int4 float4_e2m1fn float8_e8m0fnu uint2 int2
    """.split()  # noqa: SIM905


@cache
def dtype_named(name: str) -> np.dtype[Any]:
    """The inverse of `type_name`."""
    if name not in np.sctypeDict:
        import_module("ml_dtypes")  # It adds its names to numpy's, and most runs need none.
    return np.dtype(object if name == "string" else name)


def float_limits(dtype: np.dtype[Any]) -> Any:
    """`np.finfo`, for any float type."""
    return _library_of(dtype).finfo(dtype)


def integer_limits(dtype: np.dtype[Any]) -> Any:
    """`np.iinfo`, for any integer type."""
    return _library_of(dtype).iinfo(dtype)


def _library_of(dtype: np.dtype[Any]) -> Any:
    return import_module("ml_dtypes") if is_extension(dtype) else np


@cache  # numpy works a name out anew each time, in Python.
def type_name(dtype: np.dtype[Any]) -> str:
    return "string" if is_string(dtype) else dtype.name


def is_string(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "OUST"


@cache
def is_extension(dtype: np.dtype[Any]) -> bool:
    """Whether the type comes from ml_dtypes (bfloat16, float8, int4...), which files lack."""
    return dtype.type.__module__ == "ml_dtypes"


@cache
def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "f" or (is_extension(dtype) and "float" in dtype.name)


def is_floats(value: Value) -> bool:
    """Whether a value is a tensor of floats."""
    return isinstance(value, np.ndarray) and is_float(value.dtype)


def is_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" or (is_extension(dtype) and "int" in dtype.name)


def computable(array: Array) -> Array:
    """The same numbers in a type that numpy computes quickly: narrow floats become float32."""
    if is_extension(array.dtype) or array.dtype == np.float16:
        return array.astype(np.float32 if is_float(array.dtype) else np.int8)
    return array


def finite_or(values: Array, others: Array | float) -> Array:
    """`values`, with `others` in the place of each NaN and infinity."""
    is_finite = np.isfinite(computable(values))
    return values if is_finite.all() else np.where(is_finite, values, others)


def as_text(item: str | bytes) -> str:
    """An element of a string tensor. Bytes that are not UTF-8 are kept, as escapes."""
    return item.decode(errors="surrogateescape") if isinstance(item, bytes) else str(item)


def describe(value: Value) -> str:
    """A value's type and shape, such as `float32[1,3]`."""
    if value is None:
        return "empty optional"
    if isinstance(value, list):
        return f"sequence of {len(value)}"
    if isinstance(value, dict):
        return f"map of {len(value)}"
    return type_name(value.dtype) + format_shape(value.shape)


def format_shape(shape: Any) -> str:
    return "[" + ",".join(map(str, shape)) + "]"
