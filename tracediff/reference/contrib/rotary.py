"""Rotary position embedding."""

from __future__ import annotations

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.contrib import microsoft
from tracediff.reference.ops.heads import join_heads, split_heads


@microsoft("RotaryEmbedding")
def rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Array:
    """onnxruntime reads `scale` and does nothing with it; the caches hold any scaling."""
    heads = x if x.ndim == 4 else split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if positions.size == 1:  # The position of the first token.
        positions = positions.reshape(1, 1) + np.arange(heads.shape[2])
    pairs = (rotary_embedding_dim or heads.shape[3]) // 2
    # onnxruntime steps through a wider cache as if its rows had this many columns.
    cos, sin = (
        cache.ravel()[: len(cache) * pairs].reshape(len(cache), pairs) for cache in (cos, sin)
    )
    y = rotate(heads, positions, cos, sin, interleaved)
    return y if x.ndim == 4 else join_heads(y)


def rotate(heads: Array, positions: Array, cos: Array, sin: Array, interleaved: int) -> Array:
    """Turn as many pairs of features as the caches have columns, and leave the rest."""
    if positions.min(initial=0) < 0:
        raise IndexError(f"the position {positions.min()} is negative")
    pairs = cos.shape[1]
    cos, sin = cos[positions][:, None], sin[positions][:, None]
    first, second = slice(pairs), slice(pairs, 2 * pairs)
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    y = heads.copy()
    y[..., first] = heads[..., first] * cos - heads[..., second] * sin
    y[..., second] = heads[..., second] * cos + heads[..., first] * sin
    return y
