"""Inputs to warm a runtime up on, so that one which keeps them gives a wrong result later."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tracediff.core.dtypes import Value, computable, is_float, is_integer


def decoy_feeds(feeds: Mapping[str, Value]) -> dict[str, Value]:
    """Feeds of the same shapes and types, with other values that are likely to be valid too."""
    random = np.random.default_rng(0)
    return {name: _decoy(value, random) for name, value in feeds.items()}


def _decoy(value: Value, random: np.random.Generator) -> Value:
    if isinstance(value, list):
        return [_decoy(item, random) for item in value]
    if not isinstance(value, np.ndarray) or not value.size:
        return value
    flat = value.ravel()
    # Drawn from the tensor itself, so token ids and indices stay in range.
    other = flat[random.integers(flat.size, size=flat.size)]
    if is_float(value.dtype):
        other = (computable(other) * 0.75).astype(value.dtype)
        if not computable(flat).any():
            other[...] = 0.25
    elif np.array_equal(other, flat):
        if value.dtype == np.bool_:
            other[-1] = not other[-1]
        elif is_integer(value.dtype):
            other[-1] = abs(int(other[-1]) - 1) if other[-1] >= 0 else 0
    return other.reshape(value.shape)
