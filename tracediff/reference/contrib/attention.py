"""Multi-head attention, with or without its input projection."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.contrib import microsoft
from tracediff.reference.contrib.activations import plus
from tracediff.reference.contrib.integer_products import matmul_integer_to_float
from tracediff.reference.ops.heads import (
    grouped_product,
    join_heads,
    scaled_scores,
    split_heads,
)
from tracediff.reference.ops.matmul import matmul
from tracediff.reference.ops.sliding import Ints
from tracediff.reference.ops.softmax import softmax


@microsoft("Attention")
def attention_with_projection(
    x: Array, weights: Array, bias: Array | None = None, *rest: Any, **attributes: Any
) -> tuple[Array | None, ...]:
    return _self_attention(plus(matmul(x, weights), bias), *rest, **attributes)


@microsoft("QAttention")
def quantised_attention(
    x: Array,
    weights: Array,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask: Array | None = None,
    x_zero_point: Array | None = None,
    weight_zero_point: Array | None = None,
    past: Array | None = None,
    **attributes: Any,
) -> tuple[Array | None, ...]:
    projected = matmul_integer_to_float(
        x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias
    )
    return _self_attention(projected, mask, past, **attributes)


def _self_attention(
    projected: Array,
    mask: Array | None = None,
    past: Array | None = None,
    score_bias: Array | None = None,
    past_length: Array | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = None,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> tuple[Array | None, ...]:
    """The result, and the keys and values so far, stacked."""
    if do_rotary or past_present_share_buffer:
        raise NotImplementedError("do_rotary and past_present_share_buffer are not implemented")
    cuts: Any = np.cumsum(qkv_hidden_sizes[:2]) if qkv_hidden_sizes else 3
    query, key, value = (split_heads(part, num_heads) for part in np.split(projected, cuts, -1))
    if past is not None:
        key, value = np.concatenate([past[0], key], 2), np.concatenate([past[1], value], 2)
    if mask is not None and mask.shape[1:] == (1,):  # It stands for no mask.
        mask = None
    offset = key.shape[2] - query.shape[2]
    y, _ = _attend(query, key, value, mask, score_bias, offset, **attributes)
    return y, np.stack([key, value]) if key.shape == value.shape else None


@microsoft("MultiHeadAttention")
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    score_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_length: Array | None = None,
    beam_of_token: Array | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> tuple[Array | None, ...]:
    """The result, the keys and the values so far, and the scores before softmax."""
    query, key, value = _heads(query, key, value, bias, num_heads)
    offset, present = 0, [key, value]
    if past_key is not None and past_value is not None:
        offset = past_key.shape[2] if past_length is None else int(past_length.item())
        end = offset + key.shape[2]
        present = [
            np.concatenate([past[:, :, :offset], new, past[:, :, end:]], axis=2)
            for past, new in ((past_key, key), (past_value, value))
        ]
        key, value = (_along_beams(x[:, :, :end], beam_of_token, offset) for x in present)
    y, scores = _attend(query, key, value, mask, score_bias, offset, **attributes)
    return y, *present, scores


def _along_beams(cache: Array, beam_of_token: Array | None, earlier: int) -> Array:
    """In a beam search, each earlier token lies in the cache of the beam that it came from."""
    if beam_of_token is None:
        return cache
    groups, width, _ = beam_of_token.shape
    entries = beam_of_token[:, :, :earlier] + width * np.arange(groups).reshape(-1, 1, 1)
    chosen = np.take_along_axis(cache[:, :, :earlier], entries.reshape(len(cache), 1, -1, 1), 0)
    return np.concatenate([chosen, cache[:, :, earlier:]], axis=2)


def _heads(
    query: Array, key: Array | None, value: Array | None, bias: Array | None, count: int
) -> list[Array]:
    """Query, key and value with their biases, from any of the layouts that they come in."""
    # Keys and values that come as heads are a cache, which has its bias already.
    biased = 1 if key is not None and key.ndim == 4 else 3
    if key is None:
        parts = list(query.transpose(3, 0, 2, 1, 4))
    elif value is None:
        parts = [split_heads(query, count), *key.transpose(3, 0, 2, 1, 4)]
    else:
        parts = [x if x.ndim == 4 else split_heads(x, count) for x in (query, key, value)]
    if bias is not None:
        hidden = count * parts[0].shape[3]
        for index, own in enumerate(np.split(bias, [hidden, 2 * hidden])[:biased]):
            parts[index] = parts[index] + own.reshape(count, 1, -1)
    return parts


def _attend(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    score_bias: Array | None,
    offset: int,
    *,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> tuple[Array, Array]:
    """The result and the scores. `offset` is the position of the first query among the keys."""
    scores = scaled_scores(query, key, scale)
    batch, _, queries, keys = scores.shape
    penalty = np.zeros((), scores.dtype)
    if mask is not None:
        penalty = np.where(_kept(mask, batch, keys), penalty, mask_filter_value)
    if unidirectional:
        visible = np.tri(queries, keys, offset, dtype=bool)
        visible[-1:] = True  # Even if there are more new keys than queries.
        penalty = np.where(visible, penalty, np.finfo(np.float32).min)
    scores += plus(penalty, score_bias)
    return join_heads(grouped_product(softmax(scores), value)), scores


def _kept(mask: Array, batch: int, keys: int) -> Array:
    """Which keys the mask leaves, to broadcast against the scores."""
    if mask.ndim in (2, 3):
        return (mask > 0).reshape(len(mask), 1, -1, keys)
    if mask.shape not in ((batch,), (2 * batch,)):
        raise NotImplementedError(f"a mask of shape {list(mask.shape)} is not implemented")
    ends, *starts = mask.reshape(-1, batch, 1, 1, 1)
    positions = np.arange(keys)
    return (positions < ends) & (positions >= (starts[0] if starts else 0))
