"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tracediff.core.blocks import Index
from tracediff.core.dtypes import Array
from tracediff.reference.ops.interpolation import Taps, filter_taps
from tracediff.reference.registry import operator


class _Axis(NamedTuple):
    number: int
    size: int
    resized: int
    # These three have the type in which coordinates are computed.
    scale: Any
    start: Any
    end: Any


@operator("Resize", since=11)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    coordinate_type: type[np.floating] | None = None,
    round_integers: bool = False,
) -> Array:
    """Coordinates are float32, as the scales are and as runtimes have them, unless `x` is wider.

    The last two arguments are not ONNX attributes: they select other readings of the specification.
    """
    real = coordinate_type or (np.float64 if x.dtype == np.float64 else np.float32)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    plan = _plan(
        x.shape, axes, roi if crops else None, scales, sizes, keep_aspect_ratio_policy, real
    )
    changed = [axis for axis in plan if (axis.scale, axis.start, axis.end) != (1, 0, 1)]
    y = x if mode == "nearest" or x.dtype.kind in "fc" else x.astype(np.float64)
    beyond: list[Index] = []
    for axis in sorted(changed, key=lambda axis: axis.scale):
        places = _coordinates(axis, coordinate_transformation_mode)
        if crops:
            beyond.append((*[slice(None)] * axis.number, (places < 0) | (places > axis.size - 1)))
        if mode == "nearest":
            indices = _nearest(places, nearest_mode, axis.scale)
            y = y.take(indices.astype(np.int64), axis.number, mode="clip")
            continue
        stretch = max(1 / float(axis.scale), 1) if antialias and axis.resized else 1
        indices, weights = filter_taps(places, mode, stretch, cubic_coeff_a)
        if exclude_outside:
            weights *= (indices >= 0) & (indices < axis.size)
        y = _weighted_sum(y, Taps(indices, weights / weights.sum(axis=0)), axis.number)
    for outside in beyond:
        y[outside] = extrapolation_value
    if y.dtype != x.dtype and x.dtype.kind in "iu":
        # Rounding first keeps a flat 5, computed as 4.999..., from truncating to 4.
        y = y.round(0 if round_integers or antialias else 9)
        y = y.clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.astype(x.dtype, copy=False)


@operator("Resize", until=10)
@operator("Upsample", since=7)
def resize_from_corner(x: Array, scales: Any, *, mode: str = "nearest", **reading: Any) -> Array:
    """These versions do not say where samples lie; runtimes align the first elements."""
    reading.setdefault("nearest_mode", "ceil_if_shrinking")
    return resize(
        x,
        scales=np.asarray(scales, np.float32),
        mode=mode.removeprefix("bi"),
        coordinate_transformation_mode="asymmetric",
        **reading,
    )


def _plan(
    shape: Sequence[int],
    axes: Sequence[int] | None,
    roi: Array | None,
    scales: Array | None,
    sizes: Array | None,
    policy: str,
    real: type[np.floating],
) -> list[_Axis]:
    numbers = np.lib.array_utils.normalize_axis_tuple(axes or range(len(shape)), len(shape))
    before = np.array([shape[number] for number in numbers], real)
    if roi is None or not roi.size:
        roi = np.repeat([0, 1], len(numbers))
    starts, ends = roi.astype(real).reshape(2, len(numbers))
    if sizes is not None and sizes.size:
        factors = np.where(sizes == before, 1, sizes.astype(real) / before)
        if policy != "stretch":
            factors[:] = {"not_larger": np.min, "not_smaller": np.max}[policy](factors)
            sizes = np.floor(factors * before + 0.5)
    elif scales is not None and scales.size == len(numbers) and (scales > 0).all():
        factors = scales.astype(real)
        sizes = np.floor(before.astype(np.float32) * scales.astype(np.float32))
    else:
        raise ValueError(f"it needs {len(numbers)} sizes, or as many positive scales")
    return [
        _Axis(number, shape[number], int(size), *rest)
        for number, size, *rest in zip(numbers, sizes, factors, starts, ends, strict=True)
    ]


def _coordinates(axis: _Axis, transformation: str) -> Array:
    """Where each output element lies in the input."""
    _, size, resized, scale, start, end = axis
    at = np.arange(resized, dtype=scale.dtype)
    match transformation:
        case "half_pixel":
            return (at + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return size / 2 * (1 - resized / (scale * size)) + (at + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return (at + 0.5) / scale - 0.5 if resized > 1 else at
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "asymmetric":
            return at / scale
        case "align_corners":
            return at * (size - 1) / max(resized - 1, 1)
        case "tf_crop_and_resize" if resized > 1:
            return start * (size - 1) + at * (end - start) * (size - 1) / (resized - 1)
        case "tf_crop_and_resize":
            return at + 0.5 * (start + end) * (size - 1)
    raise ValueError(f"unknown coordinate_transformation_mode {transformation!r}")


def _nearest(places: Array, nearest_mode: str, scale: float) -> Array:
    # float64 misses a tie by less than this, and float32 by more.
    places = places.astype(np.float64).round(9)
    match nearest_mode:
        case "round_prefer_floor":
            return np.ceil(places - 0.5)
        case "round_prefer_ceil":
            return np.floor(places + 0.5)
        case "floor":
            return np.floor(places)
        case "ceil":
            return np.ceil(places)
        case "ceil_if_shrinking":
            return np.ceil(places) if scale < 1 else np.floor(places)
    raise ValueError(f"unknown nearest_mode {nearest_mode!r}")


def _weighted_sum(x: Array, taps: Taps, axis: int) -> Array:
    total = np.zeros((*x.shape[:axis], taps.indices.shape[1], *x.shape[axis + 1 :]), x.dtype)
    term = np.empty_like(total)
    for indices, weights in zip(*taps, strict=True):
        x.take(indices, axis, out=term, mode="clip")
        term *= weights.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis))
        total += term
    return total
