"""The standard Attention operator."""

from __future__ import annotations

import math

import numpy as np

from tracediff.core.dtypes import Array, computable
from tracediff.reference.element_types import numbered_type
from tracediff.reference.ops.heads import grouped_product, join_heads, split_heads
from tracediff.reference.ops.softmax import softmax
from tracediff.reference.registry import operator


@operator("Attention")
def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    key_counts: Array | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    shown_floor: float | None = None,
) -> tuple[Array, Array, Array, Array]:
    """The result, the two caches, and the scores at the stage that the mode selects.

    `shown_floor` is not an ONNX attribute: it stands for -Inf in those scores.
    """
    packed = query.ndim == 3
    if packed:
        if not (q_num_heads and kv_num_heads):
            raise ValueError("3-D inputs need q_num_heads and kv_num_heads")
        query = split_heads(query, q_num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    length = query.shape[2]
    # Where each query lies among the keys.
    places = np.arange(length)[:, None]
    if past_key is not None and past_value is not None:
        places += past_key.shape[2]
        key, value = np.concatenate([past_key, key], 2), np.concatenate([past_value, value], 2)
    elif key_counts is not None:
        places = places + key_counts.reshape(-1, 1, 1, 1) - length

    keys = np.arange(key.shape[2])
    visible = np.ones((length, len(keys)), bool)
    if key_counts is not None:
        visible = visible & (keys < key_counts.reshape(-1, 1, 1, 1))
    if is_causal or right_window_size >= 0:
        visible = visible & (keys <= places + (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        visible = visible & (keys >= places - left_window_size)
    bias = _as_bias(visible, len(keys), query)
    if mask is not None:
        bias = bias + _as_bias(mask, len(keys), query)

    # Scaling the operands, as the specification does, keeps a large product from overflowing.
    factor = 1 / math.sqrt(query.shape[3]) if scale is None else float(scale)
    root = math.sqrt(abs(factor))
    product = grouped_product(query * math.copysign(root, factor), key.mT * root)
    capped = softcap * np.tanh(product / softcap) if softcap > 0 else product
    scores = capped + bias
    weights = _softmax_in(softmax_precision, scores)
    np.copyto(weights, 0, where=np.isneginf(bias).all(axis=-1, keepdims=True))
    y = grouped_product(weights, value)
    shown = (product, capped, scores, weights)[qk_matmul_output_mode]
    if shown_floor is not None:
        shown = np.maximum(shown, shown_floor)
    return join_heads(y) if packed else y, key, value, shown


def _as_bias(mask: Array, keys: int, like: Array) -> Array:
    """What a mask adds to the scores. The keys beyond a short one are hidden."""
    bias = (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask).astype(like.dtype)
    missing = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
    return np.pad(bias, missing, constant_values=-np.inf)


def _softmax_in(precision: int, scores: Array) -> Array:
    if not precision:
        return softmax(scores)
    dtype = numbered_type(precision)
    return softmax(computable(scores.astype(dtype))).astype(dtype).astype(scores.dtype)
