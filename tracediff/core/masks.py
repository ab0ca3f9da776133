"""Attention masks: values so far below zero that a softmax gives them no weight.

They say nothing of how large a tensor's other values are. A deep one does not fit a narrower
type, and there any value that hides as well may stand in for it.
"""

from __future__ import annotations

import numpy as np

from tracediff.core.dtypes import Array

# Models use -1e4 or less, far beyond the scores that a mask is added to.
SMALLEST_MASK = 1e3
_GAP_TO_SCORES = 30
# A value this far below zero hides as well as any other mask does.
SMALLEST_STAND_IN = 9.9e3
_SHALLOWEST_DEEP_MASK = 9.9e8
# In decimal digits. The score that a mask is added to moves it by less.
_MASK_ROUNDING = 1e-6


def is_mask(values: Array) -> Array:
    """Which of these finite values are masks."""
    return values < -max(SMALLEST_MASK, _GAP_TO_SCORES * float(values.max(initial=0)))


def is_deep_mask(values: Array) -> Array:
    """Masks beyond fp16: models use float32's limit, or a power of ten from -1e9 on."""
    is_deep = (values < -_SHALLOWEST_DEEP_MASK) & (values > -np.inf)
    if not np.any(is_deep):
        return is_deep
    digits = np.log10(np.where(is_deep, -np.asarray(values, np.float64), 1))
    return is_deep & ((digits > 38) | (np.abs(digits - np.rint(digits)) < _MASK_ROUNDING))


def masks_agree(expected: Array, actual: Array) -> Array:
    """Where a deep mask has become one of those that stand for it in fp16."""
    hides = np.isneginf(actual) | ((actual <= -SMALLEST_STAND_IN) & (actual >= -65504))
    return is_deep_mask(expected) & hides
