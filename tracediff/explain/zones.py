"""Zones: sets of elements that hold all the wrong ones, and that have a name.

Those here are named by their place, such as "the last 3 channels". input_zones.py has the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.explain.wording import axis_noun, axis_remark, range_in_words, verb
from tracediff.verdict.case import Case

# The evidence that a zone needs before it is named. It is least if the operator suggests the zone,
# as Pad does its border; more if the zone comes from a fixed list; and most if its extent was
# fitted to the wrong elements.
BITS_IF_NATURAL, BITS_IF_FIXED, BITS_IF_FITTED = 3, 8, 12
_FITTED_HANDICAP = 1.25
# This share of a zone must be wrong. A few elements in a large zone would mislead the reader.
_LEAST_DENSITY = 0.05
# Likewise for the end of the buffer. It is under a half, as half of a skipped Relu is right.
_LEAST_TAIL_DENSITY = 0.3
_LARGEST_BORDER = 1 << 20


class Zone(NamedTuple):
    text: str
    size: int
    # How many elements could have been wrong.
    among: int
    needed_bits: int
    # Which elements it holds, in a shape that broadcasts to the tensor's.
    mask: Callable[[], Array]

    @property
    def vagueness(self) -> float:
        """What zones are sorted by: their size, with a handicap for a fitted one."""
        if self.needed_bits == BITS_IF_NATURAL:
            return 0
        return self.size * (_FITTED_HANDICAP if self.needed_bits >= BITS_IF_FITTED else 1)

    def is_beyond_chance(self, count: int) -> bool:
        """Whether `count` elements scattered at random would hardly ever all fall in the zone."""
        bits = log_ways(self.among, count) - log_ways(self.size, count)
        is_dense = count >= self.size * _LEAST_DENSITY or self.needed_bits == BITS_IF_NATURAL
        return bits >= self.needed_bits and is_dense


def log_ways(total: int, count: int) -> float:
    """In bits, the number of ways to choose `count` of `total`."""
    ways = math.lgamma(total + 1) - math.lgamma(total - count + 1) - math.lgamma(count + 1)
    return ways / math.log(2)


def wrong_along(wrong: Array, axis: int) -> Array:
    """For each index of an axis, whether any element there is wrong."""
    return np.asarray(wrong.any(tuple(other for other in range(wrong.ndim) if other != axis)))


def by_place(case: Case, wrong: Array) -> Iterator[Zone]:
    """The zones of a tensor's `wrong` elements. It takes little memory, however large that is."""
    op, rank, total = case.run.node.op, wrong.ndim, wrong.size
    if op == "Pad" and (inside := _unpadded(case)) and not wrong[inside].any():
        mask = partial(_outside, wrong.shape, inside)
        yield Zone(
            "only the border is wrong", total - wrong[inside].size, total, BITS_IF_NATURAL, mask
        )
    if rank > 2:
        yield from _borders(np.asarray(wrong.any((0, 1))), total, rank)
    ranges = []
    for axis, length in enumerate(wrong.shape):
        hit = wrong.any(tuple(other for other in range(rank) if other != axis), keepdims=True)
        count = int(np.count_nonzero(hit))
        noun = axis_noun(op, axis, rank)
        if count < length and (text := range_in_words(np.flatnonzero(hit), length, noun)):
            remark = axis_remark(op, axis, rank)
            ranges.append((text + remark, hit))
            text = f"only {text} {verb(count)} wrong{remark}"
            yield Zone(
                text, total // length * count, total, BITS_IF_FITTED, partial(np.asarray, hit)
            )
    for (outer, outer_hit), (inner, inner_hit) in combinations(ranges, 2):
        size = int(total * outer_hit.mean() * inner_hit.mean() + 0.5)
        text = f"the wrong elements lie only in {inner} of {outer}"
        yield Zone(
            text, size, total, 2 * BITS_IF_FITTED, partial(np.logical_and, outer_hit, inner_hit)
        )
    tail = total - int(np.argmax(wrong))
    if rank > 1 and 1 < tail < total and np.count_nonzero(wrong) > _LEAST_TAIL_DENSITY * tail:
        text, mask = f"only the last {tail:,} elements are wrong", partial(_last, wrong.shape, tail)
        yield Zone(text, tail, total, BITS_IF_FITTED, mask)


def _outside(shape: tuple[int, ...], inside: tuple[slice, ...]) -> Array:
    mask = np.ones(shape, bool)
    mask[inside] = False
    return mask


def _last(shape: tuple[int, ...], count: int) -> Array:
    return _outside((math.prod(shape),), (slice(-count),)).reshape(shape)


def _unpadded(case: Case) -> tuple[slice, ...] | None:
    """The part of a Pad's output that its input fills."""
    node, (data, *rest) = case.run.node, case.run.inputs
    pads = rest[0].tolist() if rest else node.attributes.get("pads")
    if not isinstance(pads, list):
        return None
    axes = rest[2].tolist() if len(rest) > 2 and rest[2] is not None else range(data.ndim)
    inside = [slice(None)] * data.ndim
    for axis, begin in zip(axes, pads, strict=False):
        inside[axis] = slice(max(begin, 0), max(begin + data.shape[axis], 0))
    return tuple(inside)


def _borders(hit: Array, total: int, rank: int) -> Iterator[Zone]:
    """`hit` marks the spatial positions that are wrong in any channel."""
    axes = [axis for axis, length in enumerate(hit.shape) if length > 2]

    def zone(text: str, before: int, after: int, needed_bits: int) -> Iterator[Zone]:
        cuts = tuple(slice(before, n - after) if n > 2 else slice(None) for n in hit.shape)
        if not hit[cuts].any():
            size, mask = (
                total - total // hit.size * hit[cuts].size,
                partial(_outside, hit.shape, cuts),
            )
            yield Zone(text, size, total, needed_bits, mask)

    if rank == 4 and len(axes) == 2:
        yield from zone("only the first row and column are wrong", 1, 0, BITS_IF_FIXED)
        yield from zone("only the last row and column are wrong", 0, 1, BITS_IF_FIXED)
    if axes and np.count_nonzero(hit) <= _LARGEST_BORDER:
        found = np.nonzero(hit)
        depths = [np.minimum(found[axis], hit.shape[axis] - 1 - found[axis]) for axis in axes]
        width = int(np.min(depths, axis=0).max()) + 1
        if width == 1:
            yield from zone("only the border is wrong", 1, 1, BITS_IF_FIXED)
        elif 3 * width <= min(hit.shape[axis] for axis in axes):
            yield from zone(f"only the border is wrong, {width} deep", width, width, BITS_IF_FITTED)
