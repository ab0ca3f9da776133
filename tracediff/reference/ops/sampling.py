"""Operators that read an image at places which another tensor gives."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tracediff.core.blocks import BLOCK_ELEMENTS, blocks
from tracediff.core.dtypes import Array
from tracediff.reference.ops.interpolation import Taps, filter_taps, interpolate
from tracediff.reference.ops.sliding import Ints, sweeps
from tracediff.reference.registry import operator


@operator("AffineGrid")
def affine_grid(theta: Array, size: Array, *, align_corners: int) -> Array:
    axes = [
        np.linspace(-1, 1, count) * (1 if align_corners else (count - 1) / count)
        for count in size[2:].tolist()
    ]
    # A point lists its coordinates from the last axis to the first, and then 1.
    grids = np.meshgrid(*axes, indexing="ij")[::-1]
    points = np.stack([*grids, np.ones_like(grids[0])], axis=-1)
    return np.einsum("nij,...j->n...i", theta, points, optimize=True)


@operator("GridSample")
def grid_sample(
    x: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: int
) -> Array:
    def taps(normalized: Array, size: int) -> Taps:
        if align_corners:
            coordinates = (normalized + 1) / 2 * (size - 1)
        else:
            coordinates = ((normalized + 1) * size - 1) / 2
        # Opset 16 says bilinear and bicubic.
        indices, weights = filter_taps(coordinates, mode.removeprefix("bi"))
        return Taps(_padded(indices, size, padding_mode, align_corners), weights)

    images = np.ascontiguousarray(x, x.dtype if x.dtype.kind in "fc" else np.float64)
    y = np.empty((*x.shape[:2], *grid.shape[1:-1]), x.dtype)
    for image, points, out in zip(images, grid, y, strict=True):
        for block in blocks(points.shape[:-1], len(image), 4 * BLOCK_ELEMENTS):
            innermost_last = np.moveaxis(points[block], -1, 0)[::-1]
            axes = [taps(*pair) for pair in zip(innermost_last, image.shape[1:], strict=True)]
            out[:, *block] = interpolate(image, axes)
    return y


def _padded(indices: Array, size: int, padding_mode: str, align_corners: int) -> Array:
    if padding_mode == "zeros":
        return indices
    if padding_mode == "border":
        return indices.clip(0, size - 1)
    if padding_mode != "reflection":
        raise ValueError(f"unknown padding_mode {padding_mode!r}")
    # The mirror stands on the centre of the last pixel, or on its outer edge.
    period = max(2 * size - 2, 1) if align_corners else 2 * size
    wrapped = indices % period
    return np.where(wrapped < size, wrapped, period - wrapped - (not align_corners))


@operator("DeformConv")
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Ints = None,
    **geometry: Any,
) -> Array:
    axes = sweeps(x.shape[2:], w.shape[2:], **geometry)
    stops = [axis.stops for axis in axes]
    area, count = math.prod(w.shape[2:]), math.prod(stops)
    tap_indices = np.indices(w.shape[2:]).reshape(len(axes), area, 1)
    stop_indices = np.indices(stops).reshape(len(axes), 1, count)
    offset = offset.reshape(len(x), offset_group, area, len(axes), count)
    parts = np.ascontiguousarray(x).reshape(
        *offset.shape[:2], w.shape[1] * group // offset_group, *x.shape[2:]
    )
    filters = w.reshape(group, len(w) // group, -1)

    def patches(image: int, part: int, places: slice) -> Array:
        taps = []
        for i, axis in enumerate(axes):
            regular = tap_indices[i] * axis.dilation + stop_indices[i, :, places] * axis.stride
            moved = regular - axis.before + offset[image, part, :, i, places]
            taps.append(filter_taps(moved, "linear"))
        values = interpolate(parts[image, part], taps)
        if mask is not None:
            values *= mask[image].reshape(offset_group, area, count)[part, :, places]
        return values

    y = np.empty((len(x), len(w), count), x.dtype)
    for image in range(len(x)):
        for (places,) in blocks([count], x.shape[1] * area, 16 * BLOCK_ELEMENTS):
            columns = np.concatenate([patches(image, part, places) for part in range(offset_group)])
            products = filters @ columns.reshape(group, filters.shape[2], -1)
            y[image, :, places] = products.reshape(len(w), -1)
    if bias is not None:
        y += bias[:, None]
    return y.reshape(len(x), len(w), *stops)
