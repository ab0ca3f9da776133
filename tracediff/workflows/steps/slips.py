"""Saying how a tensor that is carried from step to step differs from what it should be."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, dtype_named, format_shape, is_floats

# How many wrong positions are looked for elsewhere in the tensor, and how many are named.
_MOST_TRACED = 16
_MOST_NAMED = 4


class Slack(NamedTuple):
    """How far two copies of one tensor may differ."""

    relative: float = 0.0
    absolute: float = 0.0

    def wrong(self, right: Array, held: Array) -> Array:
        right, held = computable(right), computable(held)
        if not is_floats(right):
            return np.asarray(right != held)
        return ~np.isclose(held, right, self.relative, self.absolute, equal_nan=True)

    def same(self, right: Value, held: Value) -> bool:
        if isinstance(right, list) and isinstance(held, list):
            return len(right) == len(held) and all(map(self.same, right, held))
        if not isinstance(right, np.ndarray) or not isinstance(held, np.ndarray):
            return right is None and held is None
        if right.shape != held.shape or is_floats(right) != is_floats(held):
            return False
        return np.array_equal(right, held) or not self.wrong(right, held).any()


def growing_axis(before: Value, after: Value) -> int | None:
    """The axis of a cache's positions: the only one along which a step has lengthened it."""
    if not isinstance(before, np.ndarray) or not isinstance(after, np.ndarray):
        return None
    if before.ndim != after.ndim:
        return None
    axes = [axis for axis in range(before.ndim) if before.shape[axis] != after.shape[axis]]
    return axes[0] if len(axes) == 1 and before.shape[axes[0]] < after.shape[axes[0]] else None


def find_slip(
    right: Array, held: Array, slack: Slack, axis: int | None, others: Mapping[str, Value]
) -> str | None:
    """Words for a mistake that gives `held` in the place of `right`, if one is found.

    `axis` is that of the positions, if it is known. `others` are tensors that may have been taken
    for it, each under the words that say so.
    """
    if words := next((words for words, other in others.items() if slack.same(other, held)), None):
        return words
    if not held.size:
        return "it is empty"
    if not computable(held).any():
        return "it is all zeros"
    if right.ndim != held.ndim:
        return None
    for one, other in combinations(np.flatnonzero(np.array(right.shape) > 1), 2):
        moved = right.swapaxes(one, other)
        if moved.size == held.size and slack.same(moved.reshape(held.shape), held):
            return f"its axes {one} and {other} are exchanged"
    if right.shape != held.shape:
        return _length_slip(right, held, slack, axis)
    for name, dtype in ("fp16", np.float16), ("bf16", dtype_named("bfloat16")):
        with np.errstate(over="ignore"):
            if is_floats(right) and slack.same(right.astype(dtype), held):
                return f"it is rounded to {name}, which --precision {name} accepts"
    axes = sorted(range(right.ndim), key=lambda other: other != axis)
    slips = (_order_slip(right, held, slack, each, each == axis) for each in axes)
    return next(filter(None, slips), None)


def where_it_differs(right: Array, held: Array, slack: Slack, axis: int | None) -> str:
    """What can be said where `find_slip` finds nothing."""
    if right.shape != held.shape:
        return f"its shape is {format_shape(held.shape)}, not {format_shape(right.shape)}"
    wrong = slack.wrong(right, held)
    if axis is None:
        return f"{wrong.sum():,} of {wrong.size:,} elements differ"
    places = _wrong_places(wrong, axis)
    return f"it differs at {_positions(places)} of {wrong.shape[axis]:,}"


def _length_slip(right: Array, held: Array, slack: Slack, axis: int | None) -> str | None:
    """Words for a cache that lacks a run of positions, or has one too many."""
    shorter, longer = sorted((right, held), key=lambda array: array.size)
    along = growing_axis(shorter, longer)
    if along is None or axis not in (None, along):
        return None
    shorter, longer = (np.moveaxis(array, along, 0) for array in (shorter, longer))
    count = len(longer) - len(shorter)
    wrong = _wrong_places(slack.wrong(longer[: len(shorter)], shorter), 0)
    start = wrong[0] if wrong else len(shorter)
    if not slack.same(longer[start + count :], shorter[start:]):
        return None
    places = _positions(range(start, start + count))
    return f"it lacks {places}" if held.size < right.size else f"it has {places} in addition"


def _order_slip(right: Array, held: Array, slack: Slack, axis: int, is_known: bool) -> str | None:
    """Words for positions along `axis` that are zero or have moved.

    `is_known` says that it is the axis of the positions, so that it need not be named.
    """
    places = _wrong_places(slack.wrong(right, held), axis)
    right, held = (np.moveaxis(array, axis, 0) for array in (right, held))
    where = "" if is_known else f"along axis {axis}, "

    def sources(place: int) -> list[int]:
        return [other for other in range(len(right)) if slack.same(right[other], held[place])]

    if not computable(held[places]).any():
        return f"{where}{_positions(places)} {'is' if len(places) == 1 else 'are'} all zeros"
    if len(places) == 2 and slack.same(right[places[::-1]], held[places]):
        return f"{where}positions {places[0]} and {places[1]} are exchanged"
    for source in sources(places[0])[:_MOST_TRACED]:
        shift = (places[0] - source) % len(right)
        if slack.same(np.roll(right, shift, 0), held):
            return f"{where}the positions are rotated by {shift}"
    if slack.same(right[::-1], held):
        return f"{where}the positions are reversed"
    found = [(place, sources(place)) for place in places[:_MOST_TRACED]]
    if not all(origins for _, origins in found):
        return None
    moves = [f"position {place} holds position {origins[0]}" for place, origins in found]
    return where + ", ".join(moves[:_MOST_NAMED]) + ", and so on" * (len(moves) > _MOST_NAMED)


def _wrong_places(wrong: Array, axis: int) -> list[int]:
    others = tuple(other for other in range(wrong.ndim) if other != axis)
    return np.flatnonzero(wrong.any(others)).tolist()


def _positions(places: Iterable[int]) -> str:
    every: Sequence[int] = list(places)
    if len(every) == 1:
        return f"position {every[0]}"
    if len(every) > 2 and every[-1] - every[0] == len(every) - 1:
        return f"positions {every[0]} to {every[-1]}"
    if len(every) > _MOST_NAMED:
        return f"{len(every):,} positions, from {every[0]} on,"
    return f"positions {', '.join(map(str, every[:-1]))} and {every[-1]}"
