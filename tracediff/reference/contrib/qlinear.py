"""Operators on 8-bit tensors that dequantise, compute in floats and quantise again."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from tracediff.core.blocks import as_matrix
from tracediff.core.dtypes import Array
from tracediff.reference.contrib import microsoft
from tracediff.reference.ops.activations import leaky_relu, sigmoid
from tracediff.reference.ops.pooling import average_pool, global_average_pool
from tracediff.reference.ops.quantisation import (
    dequantise,
    dequantize_linear,
    quantize_linear,
    round_steps,
)
from tracediff.reference.ops.softmax import softmax
from tracediff.reference.registry import Call

microsoft("QuantizeLinear")(quantize_linear)
microsoft("DequantizeLinear")(dequantize_linear)


@microsoft("QLinearAdd", "QLinearMul")
def qlinear_arithmetic(*inputs: Array, call: Call) -> Array:
    combine = np.add if call.op == "QLinearAdd" else np.multiply
    y = combine(_real(*inputs[:3]), _real(*inputs[3:6]))
    return _quantised_like(inputs[0], y, *inputs[6:])


@microsoft("QLinearWhere")
def qlinear_where(condition: Array, *inputs: Array) -> Array:
    y = np.where(condition, _real(*inputs[:3]), _real(*inputs[3:6]))
    return _quantised_like(inputs[0], y, *inputs[6:])


@microsoft("QLinearConcat")
def qlinear_concat(y_scale: Array, y_zero_point: Array, *inputs: Array, axis: int) -> Array:
    parts = [_real(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return _quantised_like(inputs[0], np.concatenate(parts, axis), y_scale, y_zero_point)


@microsoft("QLinearSigmoid")
def qlinear_sigmoid(*inputs: Array) -> Array:
    return _quantised_like(inputs[0], sigmoid(_real(*inputs[:3])), *inputs[3:])


@microsoft("QLinearLeakyRelu")
def qlinear_leaky_relu(*inputs: Array, alpha: float = 0.01) -> Array:
    return _quantised_like(inputs[0], leaky_relu(_real(*inputs[:3]), alpha=alpha), *inputs[3:])


@microsoft("QLinearSoftmax")
def qlinear_softmax(*inputs: Array, opset: int, axis: int = -1) -> Array:
    x = _real(*inputs[:3])
    y = softmax(x, axis=axis) if opset >= 13 else softmax(as_matrix(x, axis)).reshape(x.shape)
    # onnxruntime divides the range from 0 to 1 into a whole number of steps.
    steps = np.floor(1 / inputs[3].astype(np.float32))
    return _quantised_like(inputs[0], y, 1 / steps, *inputs[4:])


@microsoft("QLinearAveragePool", "QLinearGlobalAveragePool")
def qlinear_pool(*inputs: Array, channels_last: int = 0, call: Call, **geometry: Any) -> Array:
    pool: Any = global_average_pool
    if call.op == "QLinearAveragePool":
        pool = partial(average_pool, count_overhang=bool(geometry.get("count_include_pad")))
    channels = -1 if channels_last else 1
    y = pool(np.moveaxis(_real(*inputs[:3]), channels, 1), **geometry)
    return _quantised_like(inputs[0], np.moveaxis(y, 1, channels), *inputs[3:])


def _real(x: Array, scale: Array, zero_point: Array | None) -> Array:
    return dequantise(x, scale.reshape(()), None if zero_point is None else zero_point.reshape(()))


def _quantised_like(x: Array, y: Array, scale: Array, zero_point: Array | None = None) -> Array:
    zero_point = np.zeros((), x.dtype) if zero_point is None else zero_point.reshape(())
    return round_steps(y / scale.reshape(()), zero_point)
