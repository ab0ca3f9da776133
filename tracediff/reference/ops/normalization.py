"""Normalisations. The variance is always taken about the mean, never from raw squares."""

from __future__ import annotations

import math

import numpy as np
from onnx import helper

from tracediff.dtypes import Array
from tracediff.reference.ops.blocks import blocks
from tracediff.reference.registry import Call, operator


@operator("BatchNormalization")
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    call: Call,
    **_legacy: object,
) -> Array | tuple[Array, ...]:
    # With spatial=0 (opset 7) each activation has statistics of its own, as its shape shows.
    features = scale.size
    if x.ndim > 1 and features not in (x.shape[1], math.prod(x.shape[1:])):
        raise ValueError(f"{features} scales do not fit {x.shape[1]} channels")
    data = x.reshape(len(x), features, math.prod(x.shape[1:]) // max(features, 1))
    statistics: list[Array] = []
    # Before opset 14, asking for the statistics is what selects training.
    if training_mode or (call.opset < 14 and any(call.outputs[1:])):
        current = [f(data, axis=(0, 2), dtype=np.float64) for f in (np.mean, np.var)]
        current = [value.reshape(mean.shape) for value in current]
        running = [
            old * float(momentum) + new * (1 - float(momentum))
            for old, new in zip((mean, variance), current, strict=True)
        ]
        statistics = [value.astype(mean.dtype) for value in running + current]
        mean, variance = current
    factor = scale / np.sqrt(variance.astype(np.float64) + epsilon)
    mean, factor, bias = (v.astype(x.dtype).reshape(features, 1) for v in (mean, factor, bias))
    y = np.empty(data.shape, x.dtype)
    for images, part in blocks(data.shape[:2], data.shape[2]):
        out = np.subtract(data[images, part], mean[part], out=y[images, part])
        out *= factor[part]
        out += bias[part]
    return (y.reshape(x.shape), *statistics) if statistics else y.reshape(x.shape)


@operator("LayerNormalization")
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Array, Array, Array]:
    """The result, the mean and the inverse standard deviation."""
    y, *statistics = standardize(x, axis, epsilon, scale, bias)
    mean, inverse = (
        value.astype(helper.tensor_dtype_to_np_dtype(stash_type)) for value in statistics
    )
    return y, mean, inverse


def standardize(
    x: Array,
    axis: int,
    epsilon: float,
    scale: Array | None = None,
    bias: Array | None = None,
    *,
    centred: bool = True,
) -> tuple[Array, Array, Array]:
    """`x` normalised over the axes from `axis` on, its mean, and 1 / its standard deviation.

    `scale` and `bias` broadcast to `x`. Without `centred` the mean is taken as 0.
    """
    x = np.ascontiguousarray(x)
    axis = np.lib.array_utils.normalize_axis_index(axis, x.ndim)
    inner, width = tuple(range(axis, x.ndim)), math.prod(x.shape[axis:])
    scale, bias = (v if v is None else np.broadcast_to(v, x.shape) for v in (scale, bias))
    y = np.empty(x.shape, x.dtype)
    mean, inverse = np.zeros((2, *x.shape[:axis], *[1] * len(inner)), x.dtype)
    for block in blocks(x.shape[:axis], width):
        piece, out = x[block], y[block]
        if centred:
            mean[block] = piece.sum(axis=inner, keepdims=True) / width
            piece = np.subtract(piece, mean[block], out=out)
        variance = np.square(piece).sum(axis=inner, keepdims=True).astype(np.float64) / width
        inverse[block] = 1 / np.sqrt(variance + epsilon)
        np.multiply(piece, inverse[block], out=out)
        if scale is not None:
            out *= scale[block]
        if bias is not None:
            out += bias[block]
    return y, mean, inverse
