"""Pools. A maximum or a sum over a box is taken one axis at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tracediff.core.blocks import BLOCK_ELEMENTS, blocks
from tracediff.core.dtypes import Array
from tracediff.reference.ops.sliding import Sweep, all_taps, sweeps
from tracediff.reference.registry import Call, operator


@operator("MaxPool")
def max_pool(
    x: Array, *, storage_order: int = 0, call: Call, **geometry: Any
) -> Array | tuple[Array, Array]:
    axes = sweeps(x.shape[2:], **geometry)
    lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else -np.inf
    y = _pool(np.maximum, x.dtype.type(lowest), x, axes)
    return (y, _indices(x, y, axes, storage_order)) if any(call.outputs[1:]) else y


@operator("AveragePool")
def average_pool(
    x: Array, *, count_include_pad: int = 0, count_overhang: bool = False, **geometry: Any
) -> Array:
    """`count_overhang` is not an ONNX attribute: it reads what ceil_mode adds as padding too."""
    axes = sweeps(x.shape[2:], **geometry)
    counts = [np.zeros(axis.stops) for axis in axes]
    for count, axis in zip(counts, axes, strict=True):
        if count_include_pad:
            axis = axis._replace(size=axis.before + axis.size + axis.after, before=0)
        for _, stops, _ in axis.taps():
            count[stops] += 1
        if count_overhang:
            count[:] = axis.kernel
    sums = window_sums(x, axes)
    sums /= np.maximum(functools.reduce(np.multiply.outer, counts), 1)
    return sums.astype(x.dtype, copy=False)


@operator("LpPool")
def lp_pool(x: Array, *, p: float = 2, **geometry: Any) -> Array:
    sums = window_sums(np.abs(x, dtype=np.float64) ** p, sweeps(x.shape[2:], **geometry))
    return (sums ** (1 / p)).astype(x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    sums = x.sum(axis=tuple(range(2, x.ndim)), dtype=np.float64, keepdims=True)
    return (sums / math.prod(x.shape[2:])).astype(x.dtype)


@operator("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return x.max(axis=tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Array, *, p: float) -> Array:
    rows = np.abs(x, dtype=np.float64).reshape(*x.shape[:2], math.prod(x.shape[2:]))
    # Divided by the largest first, the powers cannot overflow.
    peaks = rows.max(axis=2, keepdims=True, initial=0)
    peaks = np.where(np.isfinite(peaks) & (peaks > 0), peaks, 1)
    norms = peaks * ((rows / peaks) ** p).sum(axis=2, keepdims=True) ** (1 / p)
    return norms.reshape(*x.shape[:2], *[1] * (x.ndim - 2))


@operator("MaxUnpool")
def max_unpool(
    x: Array,
    indices: Array,
    shape: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
) -> Array:
    if shape is None:
        padding = np.reshape(pads, (2, -1)).sum(axis=0) if pads else 0
        sizes = (np.array(x.shape[2:]) - 1) * (strides or 1) + kernel_shape - padding
        shape = np.array([*x.shape[:2], *sizes])
    if indices.min(initial=0) < 0:
        raise IndexError(f"the index {indices.min()} is negative")
    y = np.zeros(shape.tolist(), x.dtype)
    y.reshape(-1)[indices] = x
    return y


def window_sums(x: Array, axes: Sequence[Sweep]) -> Array:
    """The sum of every window, in float64."""
    return _pool(np.add, np.float64(0), x, axes)


def _pool(combine: np.ufunc, neutral: np.generic, x: Array, axes: Sequence[Sweep]) -> Array:
    y = np.empty((*x.shape[:2], *(axis.stops for axis in axes)), neutral.dtype)
    taps = [list(axis.taps()) for axis in axes]
    for block in blocks(x.shape[:2], math.prod(x.shape[2:]), 4 * BLOCK_ELEMENTS):
        piece = x[block]
        for index, axis in enumerate(axes, start=2):
            pooled = np.full((*piece.shape[:index], axis.stops, *piece.shape[index + 1 :]), neutral)
            leading = (slice(None),) * index
            for _, stops, covered in taps[index - 2]:
                out = pooled[*leading, stops]
                combine(out, piece[*leading, covered], out=out)
            piece = pooled
        y[block] = piece
    return y


def _indices(x: Array, y: Array, axes: Sequence[Sweep], storage_order: int) -> Array:
    """Where in `x` each maximum first occurs. `storage_order` orders the spatial axes only."""
    area = math.prod(x.shape[2:])
    places = np.arange(area).reshape(x.shape[2:], order="F" if storage_order else "C")
    indices = np.zeros(y.shape, np.int64)
    for _, stops, covered in reversed(list(all_taps(axes))):
        seen = x[..., *covered]
        chosen = (seen == y[..., *stops]) | np.isnan(seen)
        np.copyto(indices[..., *stops], places[covered], where=chosen)
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(axes))
    return indices + planes * area
