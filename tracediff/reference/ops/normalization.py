"""Normalisations. The variance is always taken about the mean, never from raw squares."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tracediff.core.blocks import blocks
from tracediff.core.dtypes import Array
from tracediff.reference.element_types import DOUBLE, numbered_type
from tracediff.reference.ops.pooling import window_sums
from tracediff.reference.ops.sliding import sweeps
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
        wide = data.astype(np.float64)
        current = [np.reshape(f(axis=(0, 2)), mean.shape) for f in (wide.mean, wide.var)]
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
    y, mean, inverse = standardize(stashed(x, stash_type), axis, epsilon, scale, bias)
    stash = numbered_type(stash_type)
    return y, mean.astype(stash), inverse.astype(stash)


@operator("RMSNormalization")
def rms_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    y = standardize(stashed(x, stash_type), axis, epsilon, scale, centred=False)[0]
    return y.astype(scale.dtype, copy=False)


@operator("InstanceNormalization", since=6)
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return group_normalization(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@operator("GroupNormalization")
def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Array:
    """`scale` and `bias` hold a value for each channel, or for each group as in opset 18."""
    groups = x.reshape(len(x), num_groups, x.shape[1] // num_groups, math.prod(x.shape[2:]))
    scale, bias = (value.reshape(num_groups, -1, 1) for value in (scale, bias))
    return standardize(stashed(groups, stash_type), 2, epsilon, scale, bias)[0].reshape(x.shape)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(x: Array, *, axes: Sequence[int], epsilon: float = 1e-9) -> Array:
    over = tuple(axes) or None
    centred = x - x.mean(axis=over, dtype=np.float64, keepdims=True)
    deviation = np.sqrt(np.square(centred).mean(axis=over, keepdims=True))
    return (centred / (deviation + epsilon)).astype(x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    norm = np.linalg.norm(x.astype(np.float64), p, axis, keepdims=True)
    return (x / np.where(norm == 0, 1, norm)).astype(x.dtype)


@operator("LRN")
def local_response_normalization(
    x: Array, *, size: int, alpha: float, beta: float, bias: float
) -> Array:
    squares = np.square(x).reshape(len(x), 1, x.shape[1], math.prod(x.shape[2:]))
    axes = sweeps(squares.shape[2:], [size, 1], pads=[(size - 1) // 2, 0, size // 2, 0])
    divisor = window_sums(squares, axes).reshape(x.shape)
    divisor *= float(alpha) / size
    divisor += bias
    return x / divisor.astype(x.dtype) ** float(beta)


def stashed(x: Array, stash_type: int) -> Array:
    """`stash_type` only ever widens the reference; `inner_precision` tells what it may narrow."""
    return x.astype(np.float64, copy=False) if stash_type == DOUBLE else x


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
