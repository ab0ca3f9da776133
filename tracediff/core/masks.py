"""Attention masks: values so far below zero that a softmax gives them no weight.

They say nothing of how large a tensor's other values are. One at float32's limit does not fit
a narrower type, and any value that hides as well may stand in for it.
"""

from __future__ import annotations

import numpy as np

from tracediff.core.dtypes import Array

# Models use -1e4 or less, far beyond the scores that a mask is added to.
SMALLEST_MASK = 1e3
_GAP_TO_SCORES = 30


def is_mask(values: Array) -> Array:
    """Which of these finite values are masks."""
    return values < -max(SMALLEST_MASK, _GAP_TO_SCORES * float(values.max(initial=0)))


def is_mask_at_limit(values: Array) -> Array:
    return (values < -1e38) & (values > -np.inf)


def masks_agree(expected: Array, actual: Array) -> Array:
    """Where a mask at float32's limit has become one of those that stand for it in fp16."""
    hides = np.isneginf(actual) | ((actual <= -9.9e3) & (actual >= -65504))
    return is_mask_at_limit(expected) & hides
