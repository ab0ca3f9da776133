"""What the attention operators share. Tensors are indexed [batch, head, position, feature]."""

from __future__ import annotations

import math

from tracediff.core.dtypes import Array
from tracediff.reference.ops.matmul import product


def split_heads(x: Array, heads: int) -> Array:
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def join_heads(x: Array) -> Array:
    batch, heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * size)


def scaled_scores(query: Array, key: Array, scale: float) -> Array:
    """A scale of 0 stands for 1 / sqrt(head size)."""
    scores = grouped_product(query, key.mT)
    scores *= scale or 1 / math.sqrt(query.shape[-1])
    return scores


def grouped_product(a: Array, b: Array) -> Array:
    """`b` may have fewer heads: each then serves a run of neighbours in `a`."""
    batch, heads, length, depth = a.shape
    rows = a.reshape(batch, b.shape[1], heads // b.shape[1] * length, depth)
    return product(rows, b).reshape(batch, heads, length, b.shape[-1])
