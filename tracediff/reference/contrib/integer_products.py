"""Products of 8-bit tensors, fused with the quantisation around them."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.contrib import microsoft
from tracediff.reference.contrib.activations import plus
from tracediff.reference.ops.integer_products import matmul_integer, qlinear_conv, requantise
from tracediff.reference.ops.quantisation import dynamic_quantize_linear


@microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero_point: Array | None = None,
    b_zero_point: Array | None = None,
    bias: Array | None = None,
) -> Array:
    if a_zero_point is not None and a_zero_point.size > 1:
        raise NotImplementedError("only one zero point for all of A is implemented")
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    # The optimiser takes the two scales from a Mul in either order, so both apply to the result.
    scale = a_scale * b_scale
    return plus(sums.astype(scale.dtype) * scale, bias)


@microsoft("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero_point: Array | None = None, bias: Array | None = None
) -> Array:
    quantised, scale, zero_point = dynamic_quantize_linear(a)
    return matmul_integer_to_float(quantised, b, scale, b_scale, zero_point, b_zero_point, bias)


@microsoft("QGemm")
def quantised_gemm(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array | None = None,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero_point: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    sums = matmul_integer(a.T if transA else a, b.T if transB else b, a_zero_point, b_zero_point)
    sums, scale = plus(sums, c), alpha * a_scale
    if y_scale is None or y_zero_point is None:
        return sums.astype(scale.dtype) * (scale * b_scale)
    return requantise(sums, scale, b_scale, y_scale, y_zero_point)


@microsoft("QLinearConv")
def qlinear_conv_in_any_layout(
    x: Array, *inputs: Array, channels_last: int = 0, **geometry: Any
) -> Array:
    if not channels_last:
        return qlinear_conv(x, *inputs, **geometry)
    return np.moveaxis(qlinear_conv(np.moveaxis(x, -1, 1), *inputs, **geometry), 1, -1)
