"""GroupQueryAttention: the attention of decoders, with its cache of keys and values."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.contrib import microsoft
from tracediff.reference.contrib.caches import CacheStep
from tracediff.reference.contrib.rotary import rotate
from tracediff.reference.ops.heads import (
    grouped_product,
    join_heads,
    scaled_scores,
    split_heads,
)
from tracediff.reference.ops.normalization import standardize
from tracediff.reference.ops.softmax import softmax


@microsoft("GroupQueryAttention")
def group_query_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last_positions: Array,
    total_length: Array,
    cos: Array | None = None,
    sin: Array | None = None,
    positions: Array | None = None,
    score_bias: Array | None = None,
    head_sink: Array | None = None,
    key_scale: Array | None = None,
    value_scale: Array | None = None,
    query_norm: Array | None = None,
    key_norm: Array | None = None,
    query_lengths: Array | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    softcap: float = 0.0,
    smooth_softmax: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> tuple[Array | None, ...]:
    """The result, the two caches, and the scores before or after softmax."""
    if key is None or value is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        query, key, value = np.split(packed, [num_heads, num_heads + kv_num_heads], axis=1)
    else:
        query = split_heads(query, num_heads)
        key, value = split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    length, total = query.shape[2], int(total_length.item())
    if key.shape[2] not in (length, 0):  # With none, the layer reads another layer's cache.
        raise NotImplementedError("keys of another length than the queries are not implemented")
    starts, ends = _token_counts(last_positions, length, query_lengths)
    places = starts[:, None] + np.arange(length)

    query = _normalised(query, query_norm, q_norm_epsilon or qk_norm_epsilon)
    key = _normalised(key, key_norm, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        if positions is None:
            positions = places
        elif length == total and query_lengths is None:  # A first prompt reads only the first.
            positions = positions.reshape(-1)[0] + places
        query, key = (
            rotate(x, positions[:, : x.shape[2]], cos, sin, rotary_interleaved)
            for x in (query, key)
        )
    window = local_window_size if sliding_window_cache else 0
    step = CacheStep(
        starts if key.shape[2] else ends,
        ends,
        total,
        window,
        query_lengths is None,
        kv_cache_bit_width,
    )
    key, present_key = step.apply(past_key, key, None if k_quant_type == "NONE" else key_scale)
    value, present_value = step.apply(
        past_value, value, None if v_quant_type == "NONE" else value_scale
    )

    scores = scaled_scores(query, key, scale)
    if softcap > 0:
        scores = softcap * np.tanh(scores / softcap)
    if score_bias is not None:
        scores += score_bias[..., :total]
    visible = _visible(places, ends, total, causal, local_window_size)
    if head_sink is None and smooth_softmax == 1:
        head_sink = np.zeros(num_heads, scores.dtype)
    weights = _softmax_with_sink(np.where(visible, scores, -np.inf), head_sink)
    y = join_heads(grouped_product(weights, value))
    shown = np.where(visible, scores, 0) if qk_output == 1 else weights
    return y, present_key, present_value, shown


def unused_elements(
    *inputs: Array | None,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    local_window_size: int = -1,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    **_: Any,
) -> list[Array]:
    """A mask for each output: the rows of padding, and the places in a cache with no token."""
    given: list[Any] = [*inputs, *[None] * 10]
    query, key, value, past_key, past_value, last_positions, total_length = given[:7]
    (batch, length, width), total = query.shape, int(total_length.item())
    head_size = width // (num_heads + 2 * kv_num_heads * (key is None or value is None))
    starts, ends = _token_counts(last_positions, length, query_lengths=given[16])
    places = starts[:, None] + np.arange(length)
    padding = places >= ends[:, None]
    window = local_window_size if sliding_window_cache else 0
    step = CacheStep(starts, ends, total, window, keeps_padding=False, bits=0)

    def vacant(past: Array | None) -> Array:
        capacity, size = (0, head_size) if past is None else past.shape[2:]
        rows = capacity if window else max(total, capacity)
        held = np.array([step.held(end, capacity) for end in ends]).reshape(-1, 1, 1, 1)
        return np.broadcast_to(np.arange(rows)[:, None] >= held, (batch, kv_num_heads, rows, size))

    scores = padding[:, None, :, None]
    if qk_output == 1:  # Before softmax, a hidden key has no score.
        scores = scores | ~_visible(places, ends, total, causal, local_window_size)
    return [
        np.broadcast_to(padding[..., None], (batch, length, num_heads * head_size)),
        vacant(past_key),
        vacant(past_value),
        np.broadcast_to(scores, (batch, num_heads, length, total)),
    ]


def _token_counts(
    last_positions: Array, length: int, query_lengths: Array | None
) -> tuple[Array, Array]:
    """For each entry of the batch: the tokens cached before this step, and after it."""
    ends = last_positions.reshape(-1).astype(np.int64) + 1
    return ends - (np.minimum(length, ends) if query_lengths is None else query_lengths), ends


def _normalised(x: Array, weight: Array | None, epsilon: float) -> Array:
    return x if weight is None else standardize(x, -1, epsilon, weight, centred=False)[0]


def _visible(places: Array, ends: Array, total: int, causal: int, window: int) -> Array:
    """Which keys each query attends to. The window counts the query's own place."""
    keys, ends = np.arange(total), ends[:, None, None, None]
    stops = np.minimum(places[:, None, :, None] + 1, ends) if causal else ends
    return (keys < stops) & (keys >= stops - window if window >= 0 else True)


def _softmax_with_sink(scores: Array, sink: Array | None) -> Array:
    """A sink is one more score for each head, which takes its share and has no value."""
    if sink is None:
        return softmax(scores)
    column = np.broadcast_to(sink.reshape(-1, 1, 1), (*scores.shape[:3], 1))
    return softmax(np.concatenate([scores, column], axis=-1))[..., :-1]
