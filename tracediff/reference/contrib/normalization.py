"""Layer normalisation, without the mean or fused with what comes before it."""

from __future__ import annotations

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.contrib import microsoft
from tracediff.reference.contrib.activations import plus
from tracediff.reference.element_types import numbered_type
from tracediff.reference.ops.normalization import standardize, stashed
from tracediff.reference.ops.quantisation import dequantise
from tracediff.reference.registry import operator


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Array, ...]:
    y, _, inverse = standardize(stashed(x, stash_type), axis, epsilon, scale, centred=False)
    return y, inverse.astype(numbered_type(stash_type))


@microsoft("SkipLayerNormalization")
def skip_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Array, ...]:
    return _normalised_sum(plus(x + skip, bias), gamma, beta, epsilon, centred=True)


@microsoft("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    return _normalised_sum(plus(x + skip, bias), gamma, None, epsilon, centred=False)


def _normalised_sum(
    total: Array, gamma: Array, beta: Array | None, epsilon: float, centred: bool
) -> tuple[Array, ...]:
    y, mean, inverse = standardize(total, -1, epsilon, gamma, beta, centred=centred)
    return y, mean.astype(np.float32), inverse.astype(np.float32), total


@microsoft("EmbedLayerNormalization")
def embed_layer_normalization(
    word_ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    gamma: Array,
    beta: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Array, ...]:
    """The result, the number of tokens that the mask keeps, and the sum of the embeddings."""
    if position_ids is None:
        position_ids = np.arange(word_ids.shape[1])
    total = _look_up(words, word_ids) + _look_up(positions, position_ids)
    if segment_ids is not None and segments is not None:
        total += _look_up(segments, segment_ids)
    kept = np.zeros(len(word_ids)) if mask is None else np.count_nonzero(mask == 1, axis=1)
    return standardize(total, -1, epsilon, gamma, beta)[0], kept.astype(np.int32), total


@microsoft("QEmbedLayerNormalization")
def quantised_embed_layer_normalization(
    word_ids: Array, segment_ids: Array | None, *inputs: Array, epsilon: float = 1e-12
) -> tuple[Array, ...]:
    tables, mask, scales, zero_points = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    words, positions, segments, gamma, beta = (
        table if table is None else dequantise(table, scale, zero_point)
        for table, scale, zero_point in zip(tables, scales, zero_points, strict=True)
    )
    return embed_layer_normalization(
        word_ids, segment_ids, words, positions, segments, gamma, beta, mask, epsilon=epsilon
    )[:2]


def _look_up(table: Array, ids: Array) -> Array:
    if ids.min(initial=0) < 0:
        raise IndexError(f"the id {ids.min()} is negative")
    return table[ids]
