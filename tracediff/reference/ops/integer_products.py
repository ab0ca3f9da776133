"""Matrix products and convolutions of quantised tensors.

numpy multiplies integers without BLAS, so they run in a float type that holds every sum exactly.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, is_integer
from tracediff.reference.ops.convolution import conv
from tracediff.reference.ops.matmul import matmul
from tracediff.reference.ops.quantisation import centred, round_steps, spread
from tracediff.reference.registry import operator


@operator("MatMulInteger")
def matmul_integer(
    a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None
) -> Array:
    if a_zero_point is not None:
        a_zero_point = per_row(a_zero_point)
    left, right = centred(a, a_zero_point), centred(b, b_zero_point)
    if not (is_integer(a.dtype) and is_integer(b.dtype)):  # QLinearMatMul also takes float8.
        return left.astype(np.float64) @ right
    return _exactly(matmul, left, right, terms=a.shape[-1])


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
) -> Array:
    sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    return requantise(sums, per_row(a_scale), b_scale, y_scale, y_zero_point)


@operator("ConvInteger")
def conv_integer(
    x: Array,
    w: Array,
    x_zero_point: Array | None = None,
    w_zero_point: Array | None = None,
    **geometry: Any,
) -> Array:
    if w_zero_point is not None:
        w_zero_point = spread(w_zero_point, w.shape, axis=0)
    image, filters = centred(x, x_zero_point), centred(w, w_zero_point)
    return _exactly(partial(conv, **geometry), image, filters, terms=math.prod(w.shape[1:]))


@operator("QLinearConv")
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    w: Array,
    w_scale: Array,
    w_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    bias: Array | None = None,
    **geometry: Any,
) -> Array:
    sums = conv_integer(x, w, x_zero_point, w_zero_point, **geometry)
    if bias is not None:
        sums += spread(bias, sums.shape, axis=1)
    return requantise(sums, x_scale, spread(w_scale, sums.shape, axis=1), y_scale, y_zero_point)


def requantise(
    sums: Array, a_scale: Array, b_scale: Array, y_scale: Array, y_zero_point: Array
) -> Array:
    """Sums of products of two quantised tensors, quantised as the output."""
    a, b, y = (_scalar_if_single(scale).astype(np.float32) for scale in (a_scale, b_scale, y_scale))
    return round_steps(sums.astype(np.float32) * (a * b / y), _scalar_if_single(y_zero_point))


def per_row(parameter: Array) -> Array:
    """The left operand's scale or zero point: a vector has one element for each row."""
    parameter = _scalar_if_single(parameter)
    return parameter[:, None] if parameter.ndim == 1 else parameter


def _scalar_if_single(parameter: Array) -> Array:
    return parameter.reshape(()) if parameter.size == 1 else parameter


def _exactly(product: Callable[[Array, Array], Array], a: Array, b: Array, terms: int) -> Array:
    """The product of whole numbers held as float32, in int32, which wraps round on overflow."""
    if terms * _largest(a) * _largest(b) <= 2**24:
        return np.asarray(product(a, b)).astype(np.int32)
    sums = product(a.astype(np.float64), b.astype(np.float64))
    return np.asarray(sums).astype(np.int64).astype(np.int32)


def _largest(values: Array) -> float:
    return float(max(values.max(initial=0), -values.min(initial=0)))
