"""Hypotheses: the output holds an input's elements, or right results, from other places.

The place that each value came from is looked up, and the map of places is then put into words.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice

import numpy as np

from tracediff.core.blocks import evenly_spaced
from tracediff.core.dtypes import Array, computable, format_shape
from tracediff.explain.held_output import HeldOutput, as_dumped, worked_back
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.suspect import Suspect, known_inputs
from tracediff.explain.target import Target
from tracediff.explain.wording import (
    axes_in_words,
    axis_noun,
    axis_remark,
    listed,
    range_in_words,
    verb,
)
from tracediff.explain.zones import wrong_along
from tracediff.verdict.residual import distance

# In elements: the largest input that values are looked up in, and the longest axis whose slices are
# matched.
_LARGEST_SOURCE = 1 << 21
_LONGEST_AXIS = 2048
# How many elements of each slice are compared, to match it with a right one.
_FINGERPRINT = 16
_SAMPLE = 1024
_FEWEST_FOUND = 3
# The place of a value that was not found, or was found more than once.
_UNKNOWN = -1
# How many partial layouts are looked at.
_MOST_TILINGS = 64
# A layout's axes from the outermost in, each as its stride in the right output and its length.
_Axes = list[tuple[int, int]]


def moved_inputs(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    if not isinstance(target.case.actual, np.ndarray) or not target.actual.ndim:
        return
    if target.actual.dtype != target.expected.dtype or not target.is_varied:
        return
    exact = as_dumped(target)._replace(slack=np.zeros((), target.actual.dtype))
    for name, value in list(known_inputs(target.case).items())[:2]:
        yield from _read_elsewhere(
            "the input" if name in suspect.node.inputs[:1] else name, value, exact
        )


def moved_inside_region(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    """As `moved_inputs` and `moved_results`, for a node whose output was not dumped."""
    if target.is_varied and (held := worked_back(suspect, target)):
        reads = (
            _read_elsewhere(suspect.subject(at), x, held) for at, x in suspect.data_operands(1)
        )
        for hypothesis in chain(*reads, _stored_elsewhere(suspect.node.op, held)):
            yield hypothesis._replace(output=suspect.with_output(hypothesis.output))


def _read_elsewhere(subject: str, value: Array, held: HeldOutput) -> Iterator[Hypothesis]:
    """Hypotheses from the places in an input where the output's values are found."""
    source = computable(value)
    if not 1 < source.size <= _LARGEST_SOURCE or source.dtype != held.right.dtype:
        return
    places_of = partial(_places_in, source, np.argsort(source, None))
    slack = np.broadcast_to(held.slack, held.values.shape).flat[held.probes]
    if np.all(places_of(held.values.flat[held.probes], slack) == _UNKNOWN):
        return
    taken, right = places_of(held.values, held.slack), places_of(held.right, 0)
    if np.count_nonzero(taken != _UNKNOWN) >= _FEWEST_FOUND:
        yield from _by_axis(subject, source, taken, right, held)
        yield from _by_offset(subject, source, taken, right, held)
        yield from _by_strides(subject, source, taken, right)


def _places_in(source: Array, order: Array, values: Array, slack: Array | int) -> Array:
    """The flat index of each value that the source holds just once. `order` sorts the source."""
    known = source.flat[order]
    first, end = np.searchsorted(known, values - slack), known.searchsorted(values + slack, "right")
    return np.where(end - first == 1, order.take(first, mode="clip"), _UNKNOWN)


def _index_tables(places: Array, shape: tuple[int, ...]) -> list[Array] | None:
    """For each axis of the source, the index that is read, as a table along one output axis.

    None if an index varies along several axes.
    """
    is_known, tables = places != _UNKNOWN, []
    for axis, index in enumerate(np.unravel_index(np.maximum(places, 0), shape)):
        index = np.where(is_known, index, _UNKNOWN)
        # The same axis is the likeliest.
        for along in sorted(range(places.ndim), key=lambda along: along != axis):
            table = index.max(tuple(set(range(places.ndim)) - {along}), keepdims=True)
            if np.all((table == index) | ~is_known):
                tables.append(table if shape[axis] > 1 else np.zeros(1, int))
                break
        else:
            return None
    return tables


def _by_axis(
    subject: str, source: Array, taken: Array, right: Array, held: HeldOutput
) -> Iterator[Hypothesis]:
    """The places in words, axis by axis. `taken` are the backend's, and `right` the right ones."""
    tables, right_tables = _index_tables(taken, source.shape), _index_tables(right, source.shape)
    if tables is None or right_tables is None:
        return
    phrases = []
    for axis, (table, own) in enumerate(zip(tables, right_tables, strict=True)):
        if table.shape == own.shape:
            table = tables[axis] = np.where(table == _UNKNOWN, own, table)
        if not np.array_equal(table.ravel(), own.ravel()):
            given, wanted = _index_lists(table.ravel(), own.ravel())
            rule = _index_rule(table.ravel(), own.ravel())
            phrases.append(f"along axis {axis} at {given} in place of {wanted}{rule}")
    gathered = np.broadcast_to(source[tuple(tables)], taken.shape)
    if taken.shape == right.shape:  # What no element was found for, such as padding, stays.
        is_found = np.logical_and.reduce(np.broadcast_arrays(*(t != _UNKNOWN for t in tables)))
        gathered = np.where(is_found, gathered, held.right)
    if 0 < len(phrases) <= 2:
        yield Hypothesis(f"{subject} is read {', and '.join(phrases)}", gathered.view, "moves")


def _index_rule(given: Array, wanted: Array) -> str:
    """A remark if the given indices are the wanted ones wrapped or clamped; otherwise empty."""
    if given.size != wanted.size or min(given.min(), wanted.min()) == _UNKNOWN:
        return ""
    if np.unique(wanted[given != wanted]).size < _FEWEST_FOUND or not given.any():
        return ""
    if np.array_equal(given, np.minimum(wanted, given.max())):
        return f" (the index is clamped to {given.max()})"
    period = np.gcd.reduce(wanted - given)
    return f" (the index wraps at {period})" if np.array_equal(given, wanted % period) else ""


def _index_lists(given: Array, wanted: Array) -> list[str]:
    """Both in words, from shortly before their first difference."""
    shared = min(given.size, wanted.size)
    first = int(np.argmax(np.append(given[:shared] != wanted[:shared], True)))
    start = first - 2 if first > 5 else 0
    return [
        "..., " * bool(start) + listed(side[start:]).replace(str(_UNKNOWN), "none")
        for side in (given, wanted)
    ]


def _by_offset(
    subject: str, source: Array, taken: Array, right: Array, held: HeldOutput
) -> Iterator[Hypothesis]:
    if held.wrong is None:
        return
    found = held.wrong & (taken != _UNKNOWN) & (right != _UNKNOWN)
    half = source.size // 2
    offsets = np.unique((taken[found] - right[found] + half) % source.size - half)
    if offsets.size == 1:
        offset = int(offsets[0])
        moved = np.where(right == _UNKNOWN, held.values, source.take(right + offset, mode="wrap"))
        yield Hypothesis(f"{subject} is read {_off_by(offset)} in memory", moved.view, "moves")


def _off_by(offset: int) -> str:
    count = "one element" if abs(offset) == 1 else f"{abs(offset):,} elements"
    return f"{count} too {'late' if offset > 0 else 'early'}"


def _strides(places: Array) -> tuple[str, Array] | None:
    """The strides and start that give these flat indices, in words, and every index by them."""
    known = np.flatnonzero(places != _UNKNOWN)
    known = evenly_spaced(known, 1000)
    if known.size < 2 * (places.ndim + 1):
        return None
    indices = np.stack([*np.unravel_index(known, places.shape), np.ones_like(known)], 1)
    solved = np.rint(np.linalg.lstsq(indices, places.flat[known])[0]).astype(int)
    if not np.array_equal(indices @ solved, places.flat[known]):
        return None
    steps = [index * solved[axis] for axis, index in enumerate(np.indices(places.shape))]
    text = format_shape(solved[:-1]) + (f" from element {solved[-1]}" if solved[-1] else "")
    return text, np.asarray(sum(steps) + solved[-1])


def _by_strides(subject: str, source: Array, taken: Array, right: Array) -> Iterator[Hypothesis]:
    if found := _strides(taken):
        own = _strides(right)
        text = f"{subject} is read with the strides {found[0]}" + (f", not {own[0]}" if own else "")
        yield Hypothesis(text, partial(source.take, found[1], mode="wrap"), "moves")


def moved_results(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    expected, actual = target.expected, target.actual
    if not isinstance(target.case.actual, np.ndarray) or expected.ndim != actual.ndim:
        return
    if expected.dtype.kind not in "fiu" or actual.dtype.kind not in "fiu" or not expected.size:
        return
    resized = [axis for axis in range(actual.ndim) if actual.shape[axis] != expected.shape[axis]]
    if resized and all(actual.shape[axis] < expected.shape[axis] for axis in resized):
        for end, cut in ("end", slice), ("start", lambda size: slice(-size, None)):
            axes = axes_in_words(resized)
            text = f"the results are right, but some are missing at the {end} of {axes}"
            yield Hypothesis(text, expected[tuple(map(cut, actual.shape))].view, "moves")
    if target.is_varied:
        yield from _stored_elsewhere(suspect.node.op, as_dumped(target))


def _stored_elsewhere(op: str, held: HeldOutput) -> Iterator[Hypothesis]:
    # Slices of zeros and ones are much alike.
    if np.unique(held.values.flat[held.probes]).size < _FEWEST_FOUND:
        return
    lengths = list(zip(held.right.shape, held.values.shape, strict=True))
    resized = [axis for axis, (right, given) in enumerate(lengths) if right != given]
    if held.right.size == held.values.size:
        yield from _other_tiling(held)
    for axis, pair in enumerate(lengths):
        if resized in ([], [axis]) and min(pair) and 1 < max(pair) <= _LONGEST_AXIS:
            yield from _moved_slices(op, axis, held)
    if not resized:
        yield from _rolled(held)


def _other_tiling(held: HeldOutput) -> Iterator[Hypothesis]:
    """Any tiled, packed or column-major layout is a reshape and a transpose of the right one.

    Its axes are found from the innermost out, and the stride that holds for longest is tried first.
    A wrong one may hold by chance, as among a Relu's zeros, so the search goes back on a dead end.
    """
    right, values, slack = (side.ravel() for side in (held.right, held.values, held.slack))
    small = [n for n in range(1, math.isqrt(right.size) + 1) if right.size % n == 0]
    divisors = sorted({*small, *(right.size // n for n in small)})

    def lengths_that_hold(places: Array, stride: int) -> Iterator[int]:
        known, most = 1, math.gcd(right.size // stride, right.size // places.size)
        for length in (n for n in divisors[1:] if most % n == 0):
            # The places that this length adds; of many, a sample.
            count = (length - known) * places.size
            new = known * places.size + np.arange(0, count, count // _SAMPLE | 1)
            more = stride * (new // places.size) + places[new % places.size]
            if more.max() >= right.size or np.any(distance(right[more], values[new]) > slack[new]):
                return
            yield (known := length)

    def tilings(places: Array, axes: _Axes) -> Iterator[tuple[Array, _Axes]]:
        """The inner axes so far, and then every way to add outer ones, depth first."""
        yield places, axes
        free = [n for n in divisors if not any(at <= n < at * count for at, count in axes)]
        found = [
            (length, stride) for stride in free for length in lengths_that_hold(places, stride)
        ]
        for length, stride in sorted(found, reverse=True):
            longer = (stride * np.arange(length)[:, None] + places).ravel()
            yield from tilings(longer, [(stride, length), *axes])

    tried = islice(tilings(np.zeros(1, int), []), _MOST_TILINGS)
    places, axes = next((each for each in tried if each[0].size == right.size), (None, []))
    ordered = sorted(axes, reverse=True)
    if places is not None and ordered != axes and _is_permutation(places):
        lengths, order = [length for _, length in ordered], list(map(ordered.index, axes))
        text = _tiling_in_words(lengths, order, held.right.shape)
        yield Hypothesis(text, partial(right.take, places.reshape(held.values.shape)), "moves")


def _is_permutation(places: Array) -> bool:
    return bool(places.max() < places.size and np.bincount(places).max() == 1)


def _tiling_in_words(lengths: list[int], order: list[int], shape: tuple[int, ...]) -> str:
    width, plane = lengths[-2:]
    is_blocked = len(shape) > 2 and plane == math.prod(shape[2:]) and shape[1] % width == 0
    if is_blocked and order == [0, 2, 1]:
        return f"the output is in a blocked layout: its channels are packed {width} at a time"
    how = f"reshaped to {format_shape(lengths)} and transposed by {format_shape(order)}"
    return f"the output is in another layout: the right one {how}"


def _moved_slices(op: str, axis: int, held: HeldOutput) -> Iterator[Hypothesis]:
    """Each slice along the axis is matched with the right slice that is most like it."""
    # Lines along the axis that pass through wrong elements.
    probes = held.probes[:: held.probes.size // _FINGERPRINT + 1]
    at, rank = list(np.unravel_index(probes, held.values.shape)), held.values.ndim
    del at[axis]
    lines = (
        np.atleast_2d(np.moveaxis(side, axis, -1)[tuple(at)])
        for side in (held.right, held.values, held.slack)
    )
    gaps = sum(
        np.fmax(distance(right[None], given[:, None]) - slack[:, None], 0)
        for right, given, slack in zip(*lines, strict=True)
    )
    table, own = np.argmin(gaps, 1), np.arange(held.right.shape[axis])
    noun, remark = axis_noun(op, axis, rank), axis_remark(op, axis, rank)
    text = "the output holds the right results' {0}s {1} in place of {2}{3}"
    if held.wrong is None:
        text = text.format(noun, *_index_lists(table, own), remark)
    else:
        hit = wrong_along(held.wrong, axis)
        table = np.where(hit, table, own)
        text = text.format(noun, *_index_lists(table, own), remark)
        sources, which = np.unique(table[hit]), range_in_words(own[hit], own.size, noun)
        if which and sources.size == 1:
            copies = "a copy" if hit.sum() == 1 else "copies"
            text = f"{which} {verb(hit.sum())} {copies} of the right {noun} {sources[0]}{remark}"
    yield Hypothesis(text, partial(held.right.take, table, axis), "moves")


def _rolled(held: HeldOutput) -> Iterator[Hypothesis]:
    """The right results, all shifted in memory by the same number of elements."""
    place = held.probes[np.argmin(held.slack.flat[held.probes])]
    gaps = distance(held.right.ravel(), held.values.ravel()[place : place + 1])
    for source in np.argpartition(gaps, min(3, gaps.size - 1))[:3]:
        offset = int((source - place + gaps.size // 2) % gaps.size - gaps.size // 2)
        text = f"the results are stored {_off_by(-offset)} in memory"
        yield Hypothesis(text, partial(np.roll, held.right, -offset), "moves")
