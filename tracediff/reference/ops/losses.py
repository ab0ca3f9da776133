"""Classification losses. Axis 1 holds the classes."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.ops.softmax import log_softmax
from tracediff.reference.registry import operator


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    log_probabilities: Array,
    labels: Array,
    class_weights: Array | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> Array:
    counted = labels != ignore_index
    labels = np.where(counted, labels, 0)
    chosen = np.take_along_axis(log_probabilities, labels[:, None], 1)[:, 0]
    weights = np.where(counted, 1.0 if class_weights is None else class_weights[labels], 0)
    losses = np.where(counted, -chosen.astype(np.float64) * weights, 0)
    if reduction == "none":
        return losses
    return losses.sum() / (weights.sum(dtype=np.float64) if reduction == "mean" else 1)


@operator("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(scores: Array, *inputs: Array, **attributes: Any) -> tuple[Array, Array]:
    log_probabilities = log_softmax(scores, axis=1)
    return negative_log_likelihood(log_probabilities, *inputs, **attributes), log_probabilities
