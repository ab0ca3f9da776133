"""Between real numbers and quantised ones: per tensor, per axis or in blocks."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, computable, float_limits, integer_limits, is_integer
from tracediff.reference.element_types import numbered_type
from tracediff.reference.registry import Call, operator


@operator("QuantizeLinear")
def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    call: Call,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = numbered_type(output_dtype) if output_dtype else np.dtype(np.uint8)
    if zero_point is None:
        zero_point = np.zeros((), dtype)
    elif output_dtype and zero_point.dtype != dtype:
        raise ValueError(f"output_dtype is {dtype}, but the zero point is {zero_point.dtype}")
    division = _division_type(scale, precision, call.opset)
    divisor = spread(scale.astype(division), x.shape, axis, block_size)
    steps = x.astype(division, copy=False) / divisor
    return round_steps(steps, spread(zero_point, x.shape, axis, block_size), bool(saturate))


def _division_type(scale: Array, precision: int, opset: int) -> np.dtype[Any]:
    if precision:
        return numbered_type(precision)
    # Only from opset 23 does the spec tie the division to the scale's type.
    if opset >= 23 and scale.dtype.name in ("float16", "bfloat16"):
        return scale.dtype
    return np.dtype(np.float32)


@operator("DequantizeLinear")
def dequantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    if zero_point is not None:
        zero_point = spread(zero_point, x.shape, axis, block_size)
    y = dequantise(x, spread(scale, x.shape, axis, block_size), zero_point)
    dtype = numbered_type(output_dtype) if output_dtype else scale.dtype
    return y.astype(dtype, copy=False)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    # The operator is defined in float32, and any other type would round to other steps.
    x = x.astype(np.float32, copy=False)
    low, high = x.min(initial=0), x.max(initial=0)
    scale = np.asarray(1 if low == high else (high - low) / 255, np.float32)
    zero_point = round_steps(-low / scale, np.zeros((), np.uint8))
    return round_steps(x / scale, zero_point), scale, zero_point


def dequantise(x: Array, scale: Array, zero_point: Array | None) -> Array:
    """(x - zero_point) * scale, in float32 or wider. The parameters must broadcast against x."""
    scale = computable(scale)
    return np.asarray(centred(x, zero_point, scale.dtype) * scale)


def centred(x: Array, zero_point: Array | None, dtype: Any = np.float32) -> Array:
    values = x.astype(dtype)
    if zero_point is not None and computable(zero_point).any():
        values -= zero_point.astype(dtype)
    return values


def round_steps(steps: Array, zero_point: Array, saturate: bool = True) -> Array:
    """Values already divided by their scale, moved by the zero point and put in its type."""
    dtype, steps = zero_point.dtype, computable(steps)
    offset = zero_point.astype(np.float32)
    if is_integer(dtype):
        limits = integer_limits(dtype)
        # Rounding comes first: with an odd zero point, the other order breaks ties the other way.
        moved = np.rint(steps) + offset
        # fmax gives NaN, which the spec leaves open, the lowest value, as onnxruntime does.
        return np.asarray(np.minimum(np.fmax(moved, limits.min), limits.max)).astype(dtype)
    if offset.any():  # Adding zero would lose the sign of -0.
        steps = steps + offset
    if saturate:
        largest = float(float_limits(dtype).max)
        steps = np.clip(steps, -largest, largest)
    return np.asarray(steps).astype(dtype)


def spread(parameter: Array, shape: tuple[int, ...], axis: int, block_size: int = 0) -> Array:
    """A scale or zero point, laid out to broadcast against a tensor of this shape."""
    if parameter.size == 1:
        return parameter.reshape(())
    length = shape[axis]
    if block_size:
        blocks = list(shape)
        blocks[axis] = -(-length // block_size)
        if list(parameter.shape) != blocks:
            raise ValueError(f"blocks of {block_size} need a scale and zero point of {blocks}")
        return parameter.take(np.arange(length) // block_size, axis)
    if parameter.shape != (length,):
        raise ValueError(f"axis {axis} needs a scale and zero point of 1 or {length} elements")
    return parameter.reshape(length, *[1] * (len(shape) - 1 - axis % len(shape)))
