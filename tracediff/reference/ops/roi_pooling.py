"""Pooling over regions of interest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.reference.ops.interpolation import Taps, filter_taps
from tracediff.reference.registry import operator


@operator("RoiAlign")
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    # Opset 10 has no such attribute, and does not shift.
    coordinate_transformation_mode: str = "output_half_pixel",
    interpolate_before_max: bool = False,
) -> Array:
    """As in onnx's own test case, "max" is over the weighted corners of the samples."""
    if mode not in ("avg", "max"):
        raise ValueError(f"unknown mode {mode!r}")
    half_pixel = coordinate_transformation_mode == "half_pixel"

    def taps(start: np.floating, end: np.floating, bins: int, size: int) -> Taps:
        """Indexed [corner, bin, sample]."""
        step = (end - start if half_pixel else np.maximum(end - start, 1)) / int(bins)
        samples = int(sampling_ratio) or max(math.ceil(step), 0)
        within = (np.arange(samples, dtype=rois.dtype) + 0.5) * step / samples
        places = np.add.outer(start + np.arange(bins, dtype=rois.dtype) * step, within)
        indices, weights = filter_taps(places.clip(0, size - 1), "linear")
        weights *= (places >= -1) & (places <= size)
        return Taps(indices.clip(0, size - 1), weights.astype(x.dtype))

    y = np.zeros((len(rois), x.shape[1], output_height, output_width), x.dtype)
    boxes = rois * spatial_scale - (0.5 if half_pixel else 0)
    # With the channels last, every sample is one contiguous read.
    images = np.ascontiguousarray(np.moveaxis(x, 1, -1))
    for out, image, (left, top, right, bottom) in zip(y, batch_indices, boxes, strict=True):
        rows = taps(top, bottom, output_height, x.shape[2])
        columns = taps(left, right, output_width, x.shape[3])
        if not rows.indices.size or not columns.indices.size:
            continue
        terms = [
            images[image][i[:, :, None, None], j] * np.multiply.outer(u, v)[..., None]
            for (i, u), (j, v) in itertools.product(
                zip(*rows, strict=True), zip(*columns, strict=True)
            )
        ]
        if mode == "avg":
            pooled: Array = np.sum(terms, axis=0).mean(axis=(1, 3), dtype=np.float64)
        else:
            pooled = (np.sum if interpolate_before_max else np.max)(terms, axis=0).max(axis=(1, 3))
        out[:] = pooled.transpose(2, 0, 1)
    return y


@operator("MaxRoiPool")
def max_roi_pool(
    x: Array, rois: Array, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Array:
    """Fast R-CNN's pooling: boxes snap to pixels, and a bin outside the image gives 0."""

    def bins(first: np.floating, last: np.floating, count: int) -> list[slice]:
        step = np.float32(max(last - first + 1, 1)) / np.float32(count)
        edges = np.arange(count + 1, dtype=np.float32) * step
        starts, stops = np.floor(edges[:-1]) + first, np.ceil(edges[1:]) + first
        return [slice(max(int(a), 0), max(int(b), 0)) for a, b in zip(starts, stops, strict=True)]

    scaled = (rois[:, 1:] * spatial_scale).astype(np.float64)
    boxes = np.trunc(scaled + np.copysign(0.5, scaled))
    y = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    for out, image, (left, top, right, bottom) in zip(y, rois[:, 0], boxes, strict=True):
        for i, rows in enumerate(bins(top, bottom, pooled_shape[0])):
            if (strip := x[int(image), :, rows]).size:
                highest = strip.max(axis=1)
                for j, columns in enumerate(bins(left, right, pooled_shape[1])):
                    if (cell := highest[:, columns]).size:
                        out[:, i, j] = cell.max(axis=1)
    return y
