"""Hypotheses: the output holds an input's elements, or right results, from other places.

The place that each value came from is looked up, and the map of places is then put into words.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from tracediff.core.dtypes import Array, computable, format_shape
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.suspect import Suspect, known_inputs
from tracediff.explain.target import Target
from tracediff.explain.wording import axis_noun, axis_remark, listed, stretch, verb
from tracediff.verdict.residual import distance

_LARGEST_SOURCE = 1 << 21
_LONGEST_AXIS = 2048
_FINGERPRINT = 8
_FEWEST_FOUND = 3
_UNKNOWN = -1


def moved_inputs(step: Suspect, target: Target) -> Iterator[Hypothesis]:
    if not isinstance(target.case.actual, np.ndarray) or not target.actual.ndim:
        return
    for name, value in list(known_inputs(target.case).items())[:2]:
        source = computable(value)
        if not 1 < source.size <= _LARGEST_SOURCE or source.dtype != target.actual.dtype:
            continue
        probed = target.actual.flat[target.probes]
        if source.dtype.kind not in "fiu" or np.isin(probed, source).mean() < 0.5:
            continue
        taken, right = (_places_in(source, side) for side in (target.actual, target.expected))
        if np.count_nonzero(taken != _UNKNOWN) >= _FEWEST_FOUND:
            subject = "the input" if name in step.node.inputs[:1] else name
            yield from _by_axis(subject, source, taken, right, target)
            yield from _by_offset(subject, source, taken, right, target)
            yield from _by_strides(subject, source, taken, right)


def _places_in(source: Array, values: Array) -> Array:
    """The flat index of each value, where the source holds it just once."""
    known, first, counts = np.unique(source, return_index=True, return_counts=True)
    at = np.minimum(np.searchsorted(known, values), known.size - 1)
    return np.where((known[at] == values) & (counts[at] == 1), first[at], _UNKNOWN)


def _tables(places: Array, shape: tuple[int, ...]) -> list[Array] | None:
    """For each axis of the source, its index, if that varies along one axis of the output."""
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
    subject: str, source: Array, taken: Array, right: Array, target: Target
) -> Iterator[Hypothesis]:
    tables, right_tables = _tables(taken, source.shape), _tables(right, source.shape)
    if tables is None or right_tables is None:
        return
    phrases = []
    for axis, (table, own) in enumerate(zip(tables, right_tables, strict=True)):
        if table.shape == own.shape:
            table = tables[axis] = np.where(table == _UNKNOWN, own, table)
        if not np.array_equal(table.ravel(), own.ravel()):
            given, wanted = _lists(table.ravel(), own.ravel())
            phrases.append(f"along axis {axis} at {given} in place of {wanted}")
    gathered = np.broadcast_to(source[tuple(tables)], taken.shape)
    if taken.shape == right.shape:  # What no element was found for, such as padding, stays.
        is_found = np.logical_and.reduce(np.broadcast_arrays(*(t != _UNKNOWN for t in tables)))
        gathered = np.where(is_found, gathered, target.expected)
    if 0 < len(phrases) <= 2:
        yield Hypothesis(f"{subject} is read {', and '.join(phrases)}", gathered.view, "moves")


def _lists(given: Array, wanted: Array) -> list[str]:
    """Both in words, from shortly before their first difference."""
    shared = min(given.size, wanted.size)
    first = int(np.argmax(np.append(given[:shared] != wanted[:shared], True)))
    start = first - 2 if first > 5 else 0
    return [
        "..., " * bool(start) + listed(side[start:]).replace(str(_UNKNOWN), "none")
        for side in (given, wanted)
    ]


def _by_offset(
    subject: str, source: Array, taken: Array, right: Array, target: Target
) -> Iterator[Hypothesis]:
    if target.residual is None:
        return
    found = target.residual.wrong & (taken != _UNKNOWN) & (right != _UNKNOWN)
    half = source.size // 2
    offsets = np.unique((taken[found] - right[found] + half) % source.size - half)
    if offsets.size == 1:
        offset = int(offsets[0])
        moved = np.where(right == _UNKNOWN, target.actual, source.take(right + offset, mode="wrap"))
        yield Hypothesis(f"{subject} is read {_off_by(offset)} in memory", moved.view, "moves")


def _off_by(offset: int) -> str:
    count = "one element" if abs(offset) == 1 else f"{abs(offset):,} elements"
    return f"{count} too {'late' if offset > 0 else 'early'}"


def _strides(places: Array) -> tuple[str, Array] | None:
    """The strides and start that give these flat indices, in words, and all the indices."""
    known = np.flatnonzero(places != _UNKNOWN)
    known = known[:: known.size // 1000 | 1]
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


def moved_results(step: Suspect, target: Target) -> Iterator[Hypothesis]:
    expected, actual = target.expected, target.actual
    if not isinstance(target.case.actual, np.ndarray) or expected.ndim != actual.ndim:
        return
    if expected.dtype.kind not in "fiu" or actual.dtype.kind not in "fiu" or not expected.size:
        return
    resized = [axis for axis in range(actual.ndim) if actual.shape[axis] != expected.shape[axis]]
    if resized and all(actual.shape[axis] < expected.shape[axis] for axis in resized):
        for end, cut in ("end", slice), ("start", lambda size: slice(-size, None)):
            axes = f"ax{'is' if len(resized) == 1 else 'es'} {listed(np.array(resized))}"
            text = f"the results are right, but some are missing at the {end} of {axes}"
            yield Hypothesis(text, expected[tuple(map(cut, actual.shape))].view, "moves")
    # Slices of zeros and ones are much alike.
    if np.unique(actual.flat[target.probes]).size < _FEWEST_FOUND:
        return
    for axis in range(actual.ndim):
        if (
            resized in ([], [axis])
            and 1 < max(expected.shape[axis], actual.shape[axis]) <= _LONGEST_AXIS
        ):
            yield from _moved_slices(step.node.op, axis, target)
    if not resized:
        yield from _rolled(target)


def _moved_slices(op: str, axis: int, target: Target) -> Iterator[Hypothesis]:
    """Each slice along the axis is matched with the right slice that is most like it."""
    expected, actual = (np.moveaxis(side, axis, -1) for side in (target.expected, target.actual))
    # Lines along the axis that pass through wrong elements.
    probes = target.probes[:: target.probes.size // _FINGERPRINT + 1]
    at = list(np.unravel_index(probes, target.actual.shape))
    del at[axis]
    right, given = (np.atleast_2d(side[tuple(at)]) for side in (expected, actual))
    gaps = sum(distance(r[None], g[:, None]) for r, g in zip(right, given, strict=True))
    table, own = np.argmin(gaps, 1), np.arange(expected.shape[-1])
    noun, remark = axis_noun(op, axis, actual.ndim), axis_remark(axis, actual.ndim)
    text = "the output holds the right results' {0}s {1} in place of {2}{3}"
    if target.residual is None:
        text = text.format(noun, *_lists(table, own), remark)
    else:
        hit = np.moveaxis(target.residual.wrong, axis, 0).reshape(own.size, -1).any(1)
        table = np.where(hit, table, own)
        text = text.format(noun, *_lists(table, own), remark)
        sources, which = np.unique(table[hit]), stretch(own[hit], own.size, noun)
        if which and sources.size == 1:
            copies = "a copy" if hit.sum() == 1 else "copies"
            text = f"{which} {verb(hit.sum())} {copies} of the right {noun} {sources[0]}{remark}"
    yield Hypothesis(text, partial(target.expected.take, table, axis), "moves")


def _rolled(target: Target) -> Iterator[Hypothesis]:
    expected, actual = target.expected.ravel(), target.actual.ravel()
    place = target.probes[target.probes.size // 2]
    gaps = distance(expected, actual[place : place + 1])
    for source in np.argpartition(gaps, min(3, gaps.size - 1))[:3]:
        offset = int((source - place + gaps.size // 2) % gaps.size - gaps.size // 2)
        text = f"the results are stored {_off_by(-offset)} in memory"
        yield Hypothesis(text, partial(np.roll, target.expected, -offset), "moves")
