"""Hypotheses on the output alone: another layout, or the contents of another tensor."""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import permutations

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, format_shape, type_name
from tracediff.core.forms import form_difference
from tracediff.core.scan import scan
from tracediff.core.source import Unjudgeable
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target
from tracediff.explain.wording import shape_difference
from tracediff.verdict.replay import Replay

_HIGHEST_RANK = 5
# An integer output of fewer elements may equal another tensor by chance.
_FEWEST = 8
_MOST_NEIGHBOURS = 48
# How much nearer than to its own right value the output must be to a later tensor's.
_NEARER = 10


def other_layouts(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    right, actual = suspect.outputs[target.case.output], target.case.actual
    if not _are_tensors(right, actual) or right.size != actual.size:
        return
    if form_difference(right.ravel(), actual.ravel()):
        if right.shape == actual.shape and {right.dtype.kind, actual.dtype.kind} <= set("fiub"):
            converted = right.astype(actual.dtype)
            if np.array_equal(converted, right):
                text = f"the values are right, but their type is {type_name(actual.dtype)}"
                yield Hypothesis(text, converted.view)
        return
    for text, view in _layouts(right, actual.shape):
        if target.may_be(view):
            yield Hypothesis(text, partial(view.reshape, actual.shape), "layout")


def _layouts(right: Array, shape: tuple[int, ...]) -> Iterator[tuple[str, Array]]:
    """Views whose elements, in order, are those of another layout."""
    if right.shape != shape:
        detail = shape_difference(right.shape, shape)
        yield (
            "the values are right and in order, but the shape is not" + (detail and f": {detail}"),
            right,
        )
    long_axes = [axis for axis, length in enumerate(right.shape) if length > 1]
    if len(long_axes) > _HIGHEST_RANK:
        return
    orders = []
    for moved in list(permutations(long_axes))[1:]:
        places = dict(zip(long_axes, moved, strict=True))
        orders.append([places.get(axis, axis) for axis in range(right.ndim)])
    start = "the output is in another axis order"
    for order in sorted(orders, key=lambda order: right.transpose(order).shape != shape):
        view = right.transpose(order)
        kept = "" if view.shape == shape else f", under the shape {format_shape(shape)}"
        yield f"{start}: transposed by {format_shape(order)}{kept}", view
    if right.shape == shape:
        for order in orders:
            view = right.reshape(right.transpose(order).shape).transpose(np.argsort(order))
            yield f"{start}: its memory is read as if transposed by {format_shape(order)}", view
        for axis in long_axes:
            yield f"the output is reversed along axis {axis}", np.flip(right, axis)


class Neighbours:
    """The tensors of the output's size that are made near it, whose buffer it may hold."""

    def __init__(self, replay: Replay) -> None:
        self.replay = replay

    def contents(self, suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
        case, backend = target.case, self.replay.backend
        own = suspect.node.outputs[case.output]
        probed = target.probed
        # Many tensors hold one value throughout, or the same few sizes.
        is_distinctive = (probed != probed[0]).any() and (target.is_float or probed.size >= _FEWEST)
        if not isinstance(case.actual, np.ndarray) or not is_distinctive or target.is_part:
            return
        for index, name in self._nearest(case.actual.size, case.index):
            if name != own:
                text = f"the output holds the contents of another tensor, {name}"
                right = backend.trace[name]
                yield Hypothesis(text, partial(_shaped, right, target), "contents")
                if name in backend.source:
                    dumped = partial(self._dumped, name, right, index > case.index, target)
                    yield Hypothesis(text, dumped, "contents")

    def _dumped(self, name: str, right: Value, is_later: bool, target: Target) -> Value:
        if is_later:
            # It may just be a copy of the wrong output, unless that is near its right value too.
            if target.errors is None or (right := _shaped(right, target)) is None:
                return None
            sides = (computable(right), target.expected)
            other, own = (scan(side.flat[target.probes], target.probed) for side in sides)
            if not other.error_square * _NEARER**2 < own.error_square:
                return None
        try:
            return _shaped(self.replay.backend.source[name], target)
        except Unjudgeable:
            return None

    def _nearest(self, size: int, index: int) -> list[tuple[int, str]]:
        alike = self._by_size.get(size, [])
        middle = bisect.bisect(alike, (index, ""))
        near = alike[max(middle - _MOST_NEIGHBOURS, 0) : middle + _MOST_NEIGHBOURS // 4]
        return sorted(near, key=lambda entry: (entry[0] > index, abs(entry[0] - index)))

    @cached_property
    def _by_size(self) -> dict[int, list[tuple[int, str]]]:
        sizes = defaultdict(list)
        for name, info in self.replay.backend.trace.header.tensors.items():
            if info.is_tensor:
                sizes[math.prod(info.shape)].append((self.replay.producer.get(name, -1), name))
        return {size: sorted(entries) for size, entries in sizes.items()}


def _shaped(value: Value, target: Target) -> Array | None:
    actual = target.case.actual
    if not isinstance(value, np.ndarray) or value.size != actual.size:
        return None
    shaped = value.reshape(actual.shape)
    return None if form_difference(shaped, actual) else shaped


def _are_tensors(*values: Value) -> bool:
    return all(isinstance(value, np.ndarray) for value in values)
