"""Whether a converted constant is a rounding of the original's, judged on the two alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from operator import itemgetter

import numpy as np

from tracediff.core.dtypes import Array, computable, is_float
from tracediff.core.masks import SMALLEST_STAND_IN, masks_agree
from tracediff.core.precision import FLOAT32, precision_of
from tracediff.sources.converted.grid import Grid
from tracediff.sources.converted.packing import RoundedConstant

# Converters raise tiny constants to about this, so that an epsilon does not become zero.
_SMALLEST_FP16_CONSTANT = 2.0**-23
# Two exporters may compute a float32 constant by different steps.
_FLOAT32_ROUNDINGS = 16
# A constant has underflowed once its type has changed it by this share.
_UNDERFLOW = 0.1
# In steps of the grid. Rounding to the nearest code moves a weight by half a step, and a little
# more where the scale was rounded to fp16 afterwards.
_NEAREST = 0.6
# Methods such as GPTQ and AdaRound choose other codes on purpose. They stay this close in the
# root mean square, over the whole tensor and in each row and column, and they have no bias.
_MOST_SPREAD = 1.0
_MOST_SPREAD_IN_A_LINE = 2.0
_MOST_OFFSET = 0.2
_MOST_GAIN = 0.03
# Better scales for the channels or blocks would remove at most this share of their error.
_MOST_IN_SCALES = 0.3
# A weight's range is known exactly, so its scale is too large if it uses a smaller share than this.
_LEAST_SHARE = 1 / 6
_BLOCK = 1 << 16


def weight_fault(original: Array, converted: RoundedConstant, has_own_scale: bool) -> str | None:
    """The end of a sentence on what is wrong, or None if nothing is. Both have one shape.

    Without `has_own_scale`, no scale is too large: a constant that is joined or compared with an
    activation may share that activation's.
    """
    original = computable(original)
    with np.errstate(all="ignore"):
        if converted.grid is None:
            return _float_fault(original, converted.values)
        fault = _code_fault(original, computable(converted.values), converted.grid)
        return fault or (_scale_too_large(original, converted.grid) if has_own_scale else None)


def underflow(original: Array, converted: RoundedConstant) -> str | None:
    """The end of a sentence, if the whole constant underflows in a narrow float type."""
    values = converted.values
    if converted.grid or values.itemsize >= original.itemsize or not original.size:
        return None
    at = np.argmax(np.abs(original))
    was, now = float(original.flat[at]), float(values.flat[at])
    if abs(was) >= precision_of(values.dtype).tiny or not abs(now - was) > _UNDERFLOW * abs(was):
        return None
    fate = f"becomes {now:.3g}" if now else "is flushed to zero"
    return f"underflows {values.dtype.name}: {was:.3g} {fate}"


def _float_fault(original: Array, stored: Array) -> str | None:
    if original.dtype == stored.dtype and np.array_equal(original, stored):
        return None
    precision, values = precision_of(stored.dtype), computable(stored)
    sizes = np.abs(original)
    allowed = max(precision.eps, _FLOAT32_ROUNDINGS * FLOAT32.eps) * sizes
    if precision.is_narrow:
        allowed += _SMALLEST_FP16_CONSTANT
    else:  # As in a table of sines, whose small values have the error of the large ones.
        allowed += _FLOAT32_ROUNDINGS * FLOAT32.eps * np.median(sizes)
    is_near = (np.abs(values - original) <= allowed) & np.isfinite(original)
    if is_near.all():
        return None
    is_mask = masks_agree(original, values) | masks_agree(values, original)
    is_mask |= np.isneginf(original) & (values <= -SMALLEST_STAND_IN)
    is_same = (original == values) | (np.isnan(original) & np.isnan(values))
    wrong = ~(is_same | is_mask | is_near)
    if not wrong.any():
        return None
    peak, limit = float(sizes[wrong].max()), float(np.abs(values[wrong]).min())
    is_capped = (np.abs(values[wrong]) == limit).all() and sizes[wrong].min() > limit
    if peak > precision.largest and (is_capped or math.isinf(limit)):
        return overflow(stored.dtype.name, peak, precision.largest)
    if is_capped and precision.is_narrow and limit >= 1e3:
        return f"is clamped to {limit:.5g} from {peak:.5g}, which {stored.dtype.name} can hold"
    return _describe_errors(original, values, wrong)


def overflow(type_name: str, peak: float, limit: float) -> str:
    return f"overflows {type_name}: it reaches {peak:.3g}, and the limit is {limit:.5g}"


def _code_fault(original: Array, values: Array, grid: Grid) -> str | None:
    is_nearest, is_exceeded = True, False
    for part, rounded, own_grid in _far_weights(original, values, grid):
        if not np.isfinite(part).all():
            return None  # No grid holds an infinite mask. What that does shows in the result.
        is_nearest &= bool((np.abs(_steps_off(part, rounded, own_grid)) <= _NEAREST).all())
        is_exceeded |= own_grid.is_exceeded(part)
    if not is_nearest:
        steps = _steps_off(original, values, grid)
        if (wrong := _wrong_codes(steps, original, values, grid)) is not None:
            return _swapped_nibbles(original, values, grid) or _describe_errors(
                original, values, wrong
            )
    # The codes suit the scale. Does its range hold the weights?
    return grid.saturation(original) if is_exceeded else None


def _far_weights(original: Array, values: Array, grid: Grid) -> Iterator[tuple[Array, Array, Grid]]:
    """The weights that have moved further than to the nearest code, with their values and grid.

    They are few, and no other can be clipped or wrong. The search takes a few rows at a time,
    which stay in the cache.
    """
    original, values = np.atleast_1d(original, values)
    rows = max(1, _BLOCK * len(original) // max(original.size, 1))
    for start in range(0, len(original), rows):
        part = slice(start, start + rows)
        before, after = original[part], values[part]
        own_grid = grid.rearranged(itemgetter(part), values.shape)
        step = 0 if is_float(grid.codes) else np.abs(own_grid.scale)
        far = ~(np.abs(after - before) < _NEAREST * step)
        if far.any():
            yield before[far], after[far], own_grid.rearranged(itemgetter(far), far.shape)


def _steps_off(original: Array, values: Array, grid: Grid) -> Array:
    """Each weight's signed error in steps of the grid, not counting what clipping causes."""
    error = values - np.clip(original, grid.low, grid.high)
    return np.asarray(np.where(error == 0, 0, error / (2 * grid.rounding(original))))


def _wrong_codes(steps: Array, original: Array, values: Array, grid: Grid) -> Array | None:
    """Where the codes are wrong; None if a method such as GPTQ could have chosen them."""
    steps = np.nan_to_num(steps, nan=1e9, posinf=1e9, neginf=-1e9).astype(np.float64)
    wrong = ~(np.abs(steps) <= _NEAREST)
    if steps.ndim < 2 or steps.size < 64:
        return wrong if (np.abs(steps) > 1).any() else None
    lines = steps.reshape(len(steps), -1)
    # If most rows or most columns are rounded to the nearest, so should the others be.
    is_nearest = any(np.mean(wrong.reshape(lines.shape).any(axis)) < 0.5 for axis in (0, 1))
    if is_nearest and (np.abs(steps) > 1).any():
        return wrong
    chance = 3 / math.sqrt(steps.size)
    is_sound = (
        np.mean(steps**2) <= _MOST_SPREAD**2
        and all(np.mean(lines**2, axis).max() <= _MOST_SPREAD_IN_A_LINE**2 for axis in (0, 1))
        and abs(steps.mean()) <= _MOST_OFFSET + chance
        and abs(_gain(grid.nearest(original), values) - 1) <= _MOST_GAIN + chance / 8
        and _share_in_scales(steps, original, grid) <= _MOST_IN_SCALES
    )
    return None if is_sound else wrong


def _share_in_scales(steps: Array, original: Array, grid: Grid) -> float:
    """The share of the squared error that better scales would remove, beyond chance."""
    scales, groups = np.unique(grid.scale, return_inverse=True)
    groups = np.broadcast_to(groups.reshape(grid.scale.shape), steps.shape).ravel()
    along, sizes = (np.bincount(groups, (original * other).ravel()) for other in (steps, original))
    removed = np.sum(along**2 / sizes, where=sizes > 0)
    return float(removed / np.sum(steps**2) - len(scales) / steps.size)


def _scale_too_large(original: Array, grid: Grid) -> str | None:
    """The end of a sentence, if a step is far larger than one scale for all weights would need."""
    if is_float(grid.codes) or original.size < 8 or grid.levels > 256:
        return None
    largest = _largest_size(original)
    fair = 2 * largest / grid.levels
    times = _largest_size(grid.scale) / fair if largest else 0
    if not times * _LEAST_SHARE > 1:
        return None
    coarse = np.abs(grid.scale) * _LEAST_SHARE > fair
    # A quantiser gives a channel that is all but zero any scale that it likes.
    if not (coarse & (np.abs(original) > fair)).any():
        return None
    where = "" if coarse.all() else " in some channels"
    return f"has a scale about {times:.0f} times too large{where}: it reaches {largest:.3g}"


def _largest_size(values: Array) -> float:
    return max(float(values.max()), -float(values.min()))


def _swapped_nibbles(original: Array, values: Array, grid: Grid) -> str | None:
    """The end of a sentence, if the two 4-bit codes of each byte have changed places."""
    for axis, length in enumerate(values.shape):
        if grid.levels == 16 and length % 2 == 0:
            restored = values.take(np.arange(length) ^ 1, axis)
            if np.mean(np.abs(_steps_off(original, restored, grid)) <= 1) > 0.95:
                return "has its nibbles swapped: each two neighbouring weights have changed places"
    return None


def _describe_errors(original: Array, values: Array, wrong: Array) -> str:
    if original.size == 1:
        return f"is {values.item():.6g} in place of {original.item():.6g}"
    if not values.any():
        return "is all zeros"
    norm = np.linalg.norm(original)
    gain = _gain(original, values)
    off = np.linalg.norm(values - original) / norm
    if gain and np.linalg.norm(values / gain - original) / norm < off / 2 and wrong.mean() > 0.02:
        return f"is {gain:.3g} times the original, as with a wrong scale"
    count = f"{np.count_nonzero(wrong):,} of {wrong.size:,} elements"
    state = "wrong" if values[wrong].any() else "zero"
    return f"is {state} in {count}{_wrong_lines(wrong)}, {off:.1%} off in all"


def _wrong_lines(wrong: Array) -> str:
    """Such as " (rows 544 to 575)", if few rows or few columns hold the wrong elements."""
    if wrong.ndim < 2:
        return ""
    table = wrong.reshape(len(wrong), -1)
    kinds = ("row", table.any(1)), *([("column", table.any(0))] if wrong.ndim == 2 else [])
    kind, hit = min(kinds, key=lambda lines: lines[1].mean())
    first, last = np.flatnonzero(hit)[[0, -1]]
    if hit.mean() > 0.5:
        return ""
    if first == last:
        return f" ({kind} {first})"
    every = np.count_nonzero(hit) == last - first + 1
    return f" ({kind}s {first} to {last})" if every else f" (in {hit.sum():,} {kind}s from {first})"


def _gain(original: Array, values: Array) -> float:
    """The factor between two tensors, as a least-squares fit."""
    square = np.sum(original * original, dtype=np.float64)
    return float(np.sum(original * values, dtype=np.float64) / square) if square else 1.0
