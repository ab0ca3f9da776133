"""What the structure of a tensor's error says about where it came from."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, computable
from tracediff.core.precision import Precision
from tracediff.core.scan import typical_size
from tracediff.verdict.allowance import finite_or_zero, part_of
from tracediff.verdict.residual import Residual, blocks, distance

_SAMPLE = 1 << 16
# Rounding touches most elements: at least this share of the sizeable ones.
_LEAST_SHARE = 1 / 4
# Of the allowed error.
_USUAL_SHARE = 1 / 5
# A constant factor leaves less than this share of the error unexplained.
_LEFT_BY_A_FACTOR = 0.1
# Neighbours are this many places apart among the sorted inputs: close enough for a polynomial's
# error to be alike, and too far for a rounding's.
_PLACES = 400
_LEFT_BY_NEIGHBOURS = 0.35
# Fewer errors than this show no structure.
_FEWEST = 24
# Between the noisiest and the quietest place in a tile.
_TILE_CONTRAST = 2.5
# The deviation of the errors' logarithms: 1.1 for plain noise, and 2 with the other axis's tiles.
_WIDEST_IN_A_PLACE = 2.5
# Between the noise in a row that an outlier has leaked into, and the usual.
_LEAK_CONTRAST = 8
_TILES = range(2, 9)


def _sample(values: Array) -> Array:
    return computable(values).flat[:: values.size // _SAMPLE | 1]


def _errors(residual: Residual) -> Array:
    difference = _sample(residual.actual).astype(np.float64) - _sample(residual.expected)
    return finite_or_zero(difference)


def is_widespread(residual: Residual) -> bool:
    """Whether many elements are further off than rounding usually leaves them."""
    if residual.wrong.size < 3:
        return False
    block = next(blocks(residual.wrong.shape))
    expected, actual = (part_of(side, block) for side in (residual.expected, residual.actual))
    is_off = distance(expected, actual) > _USUAL_SHARE * residual.allowed_in(block)
    sizeable = np.count_nonzero(np.abs(finite_or_zero(expected)) > typical_size(expected))
    return bool(np.count_nonzero(is_off) >= _LEAST_SHARE * sizeable)


def is_a_factor(residual: Residual) -> bool:
    """Whether the wrong elements are all off by one factor, or all by one amount."""
    wrong = _sample(residual.wrong)
    right, errors = finite_or_zero(_sample(residual.expected))[wrong], _errors(residual)[wrong]
    if np.unique(np.abs(right)).size < 3:
        return False
    ratios = finite_or_zero(errors / right)
    return any(each.std() < _LEFT_BY_A_FACTOR * abs(each.mean()) for each in (ratios, errors))


def follows(source: Array, residual: Residual) -> bool:
    """Whether the error is a smooth function of `source`, as that of an approximation is."""
    if source.shape != residual.wrong.shape or source.size < _FEWEST:
        return False
    order = np.argsort(_sample(source))
    errors, wrong = _errors(residual)[order], _sample(residual.wrong)[order]
    step = errors.size // _PLACES + 1
    own, around = errors[step:-step], (errors[: -2 * step] + errors[2 * step :]) / 2
    wrong = wrong[step:-step] & (own != 0)
    if np.count_nonzero(wrong) < 3:
        return False
    return bool(np.median(np.abs(around[wrong] / own[wrong] - 1)) < _LEFT_BY_NEIGHBOURS)


def is_a_leak(residual: Residual) -> bool:
    """Whether the wrong elements are the tip of noise in a few rows or columns."""
    errors = (residual.actual[residual.wrong] - residual.expected[residual.wrong])[:_SAMPLE]
    if min(np.count_nonzero(errors > 0), np.count_nonzero(errors < 0)) <= errors.size / 8:
        return False
    usual = np.median(np.abs(_errors(residual)))
    index = np.unravel_index(np.argmax(residual.wrong), residual.wrong.shape)
    for axis in range(len(index)):
        line: Any = (*index[:axis], slice(None), *index[axis + 1 :])
        along = np.abs(residual.actual[line] - residual.expected[line])
        if along.size >= _FEWEST and np.mean(along > _LEAK_CONTRAST * usual) > _LEAST_SHARE:
            return True
    return False


def repeats_in_tiles(residual: Residual) -> bool:
    """Whether the noise depends on an element's place in a tile, along each spatial axis."""
    if residual.wrong.ndim < 3:
        return False
    channels = max(1, 16 * _SAMPLE // residual.wrong[0, 0].size)
    errors = np.abs(residual.actual[:1, :channels] - residual.expected[:1, :channels])
    logarithms = np.log(np.where(errors > 0, errors, np.nan))
    axes = [axis for axis in range(2, errors.ndim) if errors.shape[axis] > 1]
    return any(
        all(_has_period(np.moveaxis(logarithms, axis, 0), tile) for axis in axes) for tile in _TILES
    ) and bool(axes)


def _has_period(logarithms: Array, tile: int) -> bool:
    places = [logarithms[start::tile] for start in range(min(tile, len(logarithms)))]
    places = [place[np.isfinite(place)] for place in places]
    if any(place.size < _FEWEST for place in places):
        return False
    means = [place.mean() for place in places]
    # Errors that are scattered, or all at the border, are not alike within one place.
    spread = max(place.std() for place in places)
    return bool(max(means) - min(means) > np.log(_TILE_CONTRAST) and spread < _WIDEST_IN_A_PLACE)


def is_held_in(values: Array, precision: Precision) -> bool:
    """Whether every value has no more digits than a narrow type holds."""
    sample = finite_or_zero(_sample(values))
    sample = sample[np.abs(sample) >= precision.tiny]
    digits = np.frexp(sample)[0] * (2 / precision.eps)
    return bool(np.all(digits == np.rint(digits)))
