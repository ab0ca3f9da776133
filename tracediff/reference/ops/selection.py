"""Choosing elements by value."""

from __future__ import annotations

import numpy as np

from tracediff.core.dtypes import Array, computable, float_limits, is_float
from tracediff.reference.registry import Call, operator


@operator("Where")
def where(condition: Array, x: Array, y: Array) -> Array:
    return np.where(condition, x, y)


@operator("Clip", since=11)
def clip(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    # An omitted bound is the type's finite limit, which the infinities exceed.
    limits = float_limits(x.dtype) if is_float(x.dtype) else np.iinfo(x.dtype)
    least = np.array(limits.min, x.dtype) if low is None else low.reshape(())
    most = np.array(limits.max, x.dtype) if high is None else high.reshape(())
    return np.clip(computable(x), computable(least), computable(most))


@operator("TopK")
def top_k(
    x: Array, k: Array | int, *, axis: int, largest: int = 1, sorted: int = 1
) -> tuple[Array, Array]:
    count, rows = np.asarray(k).item(), np.moveaxis(x, axis, -1)
    size = rows.shape[-1]
    if not 0 <= count <= size:
        raise ValueError(f"k is {count}, and the axis has {size} elements")
    if largest:
        # Mirrored on both sides of a stable sort, ties keep the lower index first.
        order = size - 1 - np.argsort(rows[..., ::-1], kind="stable")[..., ::-1][..., :count]
    else:
        order = np.argsort(rows, kind="stable")[..., :count]
    indices = np.moveaxis(order, -1, axis)
    return np.take_along_axis(x, indices, axis), indices


@operator("NonZero")
def non_zero(x: Array) -> Array:
    return np.argwhere(x).T.astype(np.int64, order="C")


@operator("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    """The distinct values, where each first occurs, which one each element is, and their counts."""
    values, firsts, kinds, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(firsts)) if sorted else np.argsort(firsts)
    kinds = np.argsort(order)[kinds.reshape(-1)]
    return values.take(order, axis), firsts[order], kinds, counts[order]


@operator("OneHot")
def one_hot(indices: Array, depth: Array, values: Array, *, call: Call, axis: int) -> Array:
    size, chosen = int(depth.item()), indices.astype(np.int64)
    if call.opset >= 11:
        chosen = np.where(chosen < 0, chosen + size, chosen)
    hot = np.moveaxis(chosen[..., None] == np.arange(size), -1, axis)
    return np.where(hot, values[1, ...], values[0, ...])


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int,
) -> Array:
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        lows, highs = first - second / 2, first + second / 2
    else:
        lows, highs = np.minimum(first, second), np.maximum(first, second)
    most, most_overlap = _scalar(most_per_class, 0), _scalar(iou_threshold, 0)
    least_score = _scalar(score_threshold, np.nan)
    selected = []
    for batch, label in np.ndindex(scores.shape[:2]):
        row = scores[batch, label]
        passing = (
            np.arange(len(row)) if np.isnan(least_score) else np.flatnonzero(row > least_score)
        )
        left = passing[np.argsort(-row[passing], kind="stable")]
        for _ in range(int(min(most, len(left)))):
            selected.append((batch, label, left[0]))
            overlaps = _overlaps_with_first(lows[batch, left], highs[batch, left])
            left = left[1:][~(overlaps[1:] > most_overlap)]
            if not left.size:
                break
    return np.array(selected, np.int64).reshape(-1, 3)


def _overlaps_with_first(lows: Array, highs: Array) -> Array:
    """Intersection over union. It is NaN between two empty boxes."""
    areas = (highs - lows).prod(axis=1)
    shared = np.maximum(np.minimum(highs, highs[0]) - np.maximum(lows, lows[0]), 0).prod(axis=1)
    return shared / (areas[0] + areas - shared)


def _scalar(value: Array | None, default: float) -> float:
    return value.item() if value is not None and value.size else default
