"""Changing shape, slicing and padding. Results are views where they can be."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, is_string
from tracediff.reference.registry import operator

# An attribute in early opsets, an input in later ones.
Integers = Array | Sequence[int]


@operator("Shape")
def shape_of(data: Array, start: int = 0, end: int | None = None) -> Array:
    return np.array(data.shape[start:end], np.int64)


@operator("Squeeze", until=12)
def squeeze(data: Array, axes: Sequence[int] = ()) -> Array:
    return data.squeeze(tuple(axes) or None)


@operator("Unsqueeze", until=12)
def unsqueeze(data: Array, axes: Sequence[int]) -> Array:
    return np.expand_dims(data, tuple(axes))


@operator("Flatten")
def flatten(data: Array, axis: int) -> Array:
    return data.reshape(math.prod(data.shape[:axis]), math.prod(data.shape[axis:]))


@operator("Expand")
def expand(data: Array, shape: Array) -> Array:
    return np.broadcast_to(data, np.broadcast_shapes(data.shape, tuple(_listed(shape))))


@operator("Slice")
def slice_(
    data: Array,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Array:
    firsts = _listed(starts)
    slices = [slice(None)] * data.ndim
    for axis, start, end, step in zip(
        _listed(axes) or range(len(firsts)),
        firsts,
        _listed(ends),
        _listed(steps) or [1] * len(firsts),
        strict=True,
    ):
        # Going backwards from before the first element, ONNX starts at it; Python takes nothing.
        slices[axis] = slice(max(start, -data.shape[axis]), end, step)
    return _window(data, slices)


@operator("Pad", since=2)
def pad(
    data: Array,
    pads: Integers,
    value: Array | float | None = None,
    axes: Array | None = None,
    *,
    mode: Any,
) -> Array:
    amounts = np.zeros((data.ndim, 2), np.int64)
    amounts[slice(None) if axes is None else axes] = np.reshape(pads, (2, -1)).T
    crops = zip(np.maximum(-amounts, 0), data.shape, strict=True)
    kept = _window(data, [slice(before, max(size - after, 0)) for (before, after), size in crops])
    added = np.maximum(amounts, 0)
    if mode != "constant":
        return np.pad(kept, added, mode) if added.any() else kept
    given = np.ravel([] if value is None else value)
    filler = given[0] if given.size else "" if is_string(data.dtype) else 0
    y = np.full(amounts.sum(axis=1) + np.array(data.shape, np.int64), filler, data.dtype)
    if kept.size:
        places = zip(added[:, 0], kept.shape, strict=True)
        _window(y, [slice(start, start + size) for start, size in places])[...] = kept
    return y


def _window(data: Array, slices: Sequence[slice]) -> Array:
    """A view, also at rank 0."""
    return data[tuple(slices) or ...]


def _listed(values: Integers | None) -> list[int]:
    return [] if values is None else np.ravel(values).tolist()
