"""Gelu in its variants, and activations fused with a bias."""

from __future__ import annotations

import numpy as np

from tracediff.core.blocks import as_matrix
from tracediff.core.dtypes import Array
from tracediff.reference.contrib import microsoft
from tracediff.reference.ops.activations import gelu, sigmoid
from tracediff.reference.ops.softmax import softmax


@microsoft("Gelu", "BiasGelu")
def bias_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(plus(x, bias))


@microsoft("FastGelu")
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return gelu(plus(x, bias), approximate="tanh")


@microsoft("QuickGelu")
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    return x * sigmoid(x * alpha)


@microsoft("BiasSplitGelu")
def bias_split_gelu(x: Array, bias: Array) -> Array:
    value, gate = np.split(x + bias, 2, axis=-1)
    return value * gelu(gate)


@microsoft("BiasAdd")
def bias_add(x: Array, bias: Array, skip: Array) -> Array:
    return x + bias + skip


@microsoft("BiasSoftmax")
def bias_softmax(x: Array, bias: Array, *, is_inner_broadcast: int, axis: int = 1) -> Array:
    """Over all the axes from `axis` on. The bias's rows repeat each in turn, or all together."""
    rows = as_matrix(x, axis)
    width = rows.shape[1]
    biases = bias.reshape(-1, width)
    if is_inner_broadcast:
        scores = rows.reshape(len(biases), -1, width) + biases[:, None]
    else:
        scores = rows.reshape(-1, len(biases), width) + biases
    return softmax(scores).reshape(x.shape)


def plus(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + bias
