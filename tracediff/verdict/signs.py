"""What the structure of a tensor's error says about where it came from."""

from __future__ import annotations

from typing import Any

import numpy as np

from tracediff.core.blocks import evenly_spaced
from tracediff.core.dtypes import Array, computable
from tracediff.core.precision import Precision
from tracediff.core.scan import typical_size
from tracediff.verdict.allowance import finite_or_zero, part_of
from tracediff.verdict.residual import Residual, distance, row_blocks

# About this many elements of a tensor are looked at.
_SAMPLE = 1 << 16
# Rounding touches most elements: at least this share of the sizeable ones.
_LEAST_SHARE = 1 / 4
# Rounding usually leaves an element within this share of its allowed error.
_USUAL_SHARE = 1 / 5
# A constant factor leaves less than this share of the error unexplained.
_LEFT_BY_A_FACTOR = 0.1
# `follows` compares the error at an input with the errors this far to each side, or this share of
# the inputs' range if that is less. A polynomial's error is alike over that distance, and that of
# rounding is not.
_NEIGHBOURHOOD = 0.025
_NEIGHBOURHOOD_SHARE = 1 / 200
# The error is smooth if the neighbours usually predict it to within this share.
_LEFT_BY_NEIGHBOURS = 0.35
# The fewest elements in which a structure can be seen: in a tensor or at one place of a tile, and
# in a single row or channel.
FEWEST = 24
_FEWEST_IN_A_PLACE = 8
# An error lies in one row or channel if that has this many times the noise of any other.
_SLICE_CONTRAST = 3
# Winograd shows if the noisiest place in a tile has this many times the noise of the quietest.
_TILE_CONTRAST = 2.5
# The most that the errors at one place of a tile may vary, as the standard deviation of their
# logarithms. Plain noise has 1.1, and about 2 where the other axis has tiles too.
_WIDEST_IN_A_PLACE = 2.5
# An outlier has leaked into a row if the errors there are this many times the tensor's median.
_LEAK_CONTRAST = 8
_TILES = range(2, 9)


def _sample(values: Array) -> Array:
    return computable(evenly_spaced(values, _SAMPLE))


def _errors(residual: Residual) -> Array:
    difference = _sample(residual.actual).astype(np.float64) - _sample(residual.expected)
    return finite_or_zero(difference)


def is_widespread(residual: Residual) -> bool:
    """Whether many elements are further off than rounding usually leaves them."""
    if residual.wrong.size < 3:
        return False
    block = next(row_blocks(residual.wrong.shape))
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


def is_noise(residual: Residual) -> bool:
    """Whether the error is all over the tensor, and remains without its mean factor or offset."""
    if not is_widespread(residual) or is_a_factor(residual) or _is_in_one_slice(residual):
        return False
    right, errors = finite_or_zero(_sample(residual.expected)), _errors(residual)
    factor = float(finite_or_zero(np.asarray(errors @ right / (right @ right))))
    actual = residual.actual
    return bool(
        residual.of_other(actual * (1 - factor))
        and residual.of_other(actual - float(errors.mean()))
    )


def _is_in_one_slice(residual: Residual) -> bool:
    """Whether one row or channel is much further off than any other, for its bounds."""
    block = next(row_blocks(residual.wrong.shape))
    errors = distance(*(part_of(side, block) for side in (residual.expected, residual.actual)))
    squares = finite_or_zero(np.square(errors / residual.allowed_in(block)))
    for axis in (axis for axis, length in enumerate(squares.shape) if length > 1):
        sums = np.sort(np.moveaxis(squares, axis, 0).reshape(squares.shape[axis], -1).sum(1))
        if squares.size >= _FEWEST_IN_A_PLACE * sums.size and (
            sums[-1] > _SLICE_CONTRAST**2 * sums[-2]
        ):
            return True
    return False


def follows(source: Array, residual: Residual, needs_proof: bool = False) -> bool:
    """Whether the error is a smooth function of `source`, as that of an approximation is.

    Inputs that lie far apart can show neither that nor the opposite. They count for it, unless
    it `needs_proof`.
    """
    if source.shape != residual.wrong.shape or (needs_proof and source.size < FEWEST):
        return False
    inputs = finite_or_zero(_sample(source)).astype(np.float64)
    order = np.argsort(inputs)
    inputs, errors = inputs[order], _errors(residual)[order]
    wrong = _sample(residual.wrong)[order] & (errors != 0)
    if np.count_nonzero(wrong) < (3 if source.size >= FEWEST else 2):
        return False
    gap = min(_NEIGHBOURHOOD, _NEIGHBOURHOOD_SHARE * np.ptp(inputs))
    if needs_proof:
        gap = np.maximum(gap, np.gradient(inputs)[wrong])
    around = sum(np.interp(inputs[wrong] + way * gap, inputs, errors) for way in (-1, 1)) / 2
    return bool(np.median(np.abs(around / errors[wrong] - 1)) < _LEFT_BY_NEIGHBOURS)


def is_a_leak(residual: Residual) -> bool:
    """Whether the wrong elements are the largest errors of a few noisy rows or columns."""
    errors = (residual.actual[residual.wrong] - residual.expected[residual.wrong])[:_SAMPLE]
    if min(np.count_nonzero(errors > 0), np.count_nonzero(errors < 0)) <= errors.size / 8:
        return False
    usual = np.median(np.abs(_errors(residual)))
    index = np.unravel_index(np.argmax(residual.wrong), residual.wrong.shape)
    for axis in range(len(index)):
        line: Any = (*index[:axis], slice(None), *index[axis + 1 :])
        along = np.abs(residual.actual[line] - residual.expected[line])
        is_noisy = np.mean(along > _LEAK_CONTRAST * usual) > _LEAST_SHARE
        if is_noisy and along.size >= _FEWEST_IN_A_PLACE:
            return True
    return False


def repeats_in_tiles(residual: Residual) -> bool:
    """Whether the noise depends on an element's place in a tile, along each spatial axis."""
    if residual.wrong.ndim < 3:
        return False
    planes = max(1, 16 * _SAMPLE // residual.wrong[0, 0].size)
    part = slice(max(1, planes // len(residual.wrong[0]))), slice(planes)
    errors = np.abs(residual.actual[part] - residual.expected[part])
    logarithms = np.log(np.where(errors > 0, errors, np.nan))
    # An axis that is shorter than the tile may end before its noisy places.
    lengths = dict(enumerate(errors.shape[2:], 2))
    return any(
        all(
            _has_period(np.moveaxis(logarithms, axis, 0), tile)
            for axis, length in lengths.items()
            if length >= min(tile, max(lengths.values()))
        )
        for tile in _TILES
    )


def _has_period(logarithms: Array, tile: int) -> bool:
    places = [logarithms[start::tile] for start in range(min(tile, len(logarithms)))]
    places = [place[np.isfinite(place)] for place in places]
    if any(place.size < FEWEST for place in places):
        return False
    means = [place.mean() for place in places]
    # Errors that are scattered, or all at the border, are not alike within one place.
    spread = max(place.std() for place in places)
    return bool(max(means) - min(means) > np.log(_TILE_CONTRAST) and spread < _WIDEST_IN_A_PLACE)


def is_held_in(values: Array, precision: Precision) -> bool:
    """Whether every value has no more digits than a narrow type holds."""
    sample = finite_or_zero(_sample(values))
    return bool(np.all(precision.rounded(sample) == sample))
