"""Reading a tensor between its elements: which neighbours count, and how much."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Array

# Farther out than any tensor reaches, yet safe to cast to an index.
_FAR = 2.0**52


class Taps(NamedTuple):
    """The neighbours of each coordinate along one axis, stacked on a new first axis."""

    indices: Array
    weights: Array


def filter_taps(coordinates: Array, mode: str, stretch: float = 1, cubic_a: float = -0.75) -> Taps:
    """Indices may lie outside the axis. A `stretch` above 1 widens the filter, to antialias."""
    exact = coordinates.astype(np.float64)
    finite = np.nan_to_num(exact).clip(-_FAR, _FAR)
    if mode == "nearest":
        return Taps(np.rint(finite).astype(np.int64)[None], np.ones((1, *exact.shape)))
    if mode not in ("linear", "cubic"):
        raise ValueError(f"unknown mode {mode!r}")
    radius = stretch * (1 if mode == "linear" else 2)
    first = np.floor(finite - radius).astype(np.int64) + 1
    indices = np.add.outer(np.arange(math.ceil(2 * radius)), first)
    distance = np.abs(indices - np.where(np.isnan(exact), exact, finite)) / stretch
    if mode == "linear":
        return Taps(indices, (1 - distance).clip(0, 1))
    near = ((float(cubic_a) + 2) * distance - (float(cubic_a) + 3)) * distance**2 + 1
    far = float(cubic_a) * (distance - 1) * (distance.clip(0, 2) - 2) ** 2
    return Taps(indices, np.where(distance <= 1, near, far))


def interpolate(image: Array, axes: Sequence[Taps]) -> Array:
    """Every channel of `image`, interpolated at the same points. It is 0 beyond its edges."""
    planes = image.reshape(len(image), math.prod(image.shape[1:]))
    total = np.zeros((len(image), *axes[0].indices.shape[1:]), image.dtype)
    for corner in itertools.product(*(zip(*taps, strict=True) for taps in axes)):
        indices, weights = zip(*corner, strict=True)
        outside = [(i < 0) | (i >= size) for i, size in zip(indices, image.shape[1:], strict=True)]
        values = planes.take(np.ravel_multi_index(indices, image.shape[1:], mode="clip"), axis=1)
        values[:, functools.reduce(np.logical_or, outside)] = 0
        values *= functools.reduce(np.multiply, weights).astype(image.dtype)
        total += values
    return total
