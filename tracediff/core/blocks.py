"""Working on a tensor piece by piece, so that temporaries stay in the processor's cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.core.threads import in_shares

# Slices or integers, to unpack into a subscript.
Index: TypeAlias = tuple[Any, ...]

# A block of input, of output and of scratch space together fit a level-2 cache.
BLOCK_ELEMENTS = 1 << 16
# A transposed tensor of this many elements is copied in tiles, each at least this wide.
_SMALLEST_TILED = 1 << 20
_NARROWEST_TILE = 32


def blocks(shape: Sequence[int], weight: int = 1, budget: int = BLOCK_ELEMENTS) -> Iterator[Index]:
    """Slices that tile `shape`, each within `budget` elements if one item is `weight` of them.

    A block holds at least one item.
    """
    room, cuts = budget // max(weight, 1), []
    for size in reversed(shape):
        pieces = -(-size // max(room, 1))
        edges = [size * piece // pieces for piece in range(pieces)] + [size]
        cuts.append([slice(*pair) for pair in itertools.pairwise(edges)])
        room //= max(size, 1)
    return itertools.product(*reversed(cuts))


def map_rows(fill: Callable[[Array, Array], object], rows: Array) -> Array:
    """The array like `rows` that `fill(block, out)` writes, some of the first axis at a time."""
    result = np.empty(rows.shape, rows.dtype)

    def fill_share(part: slice) -> None:
        own, out = rows[part], result[part]
        for block in blocks(own.shape[:1], rows[0].size, 2 * BLOCK_ELEMENTS):
            fill(own[block], out[block])

    if rows.size:
        in_shares(fill_share, len(rows), rows[0].size)
    return result


def map_elements(fill: Callable[[Array, Array], object], x: Array) -> Array:
    return map_rows(fill, x.reshape(-1)).reshape(x.shape)


def map_along(fill: Callable[[Array, Array], object], x: Array, axis: int) -> Array:
    """Like `map_rows`, with `axis` as the contiguous rows: numpy sums only those pairwise."""
    moved = in_row_order(np.moveaxis(x, axis, -1))
    if not x.size:
        return x.copy()
    result = map_rows(fill, moved.reshape(-1, moved.shape[-1])).reshape(moved.shape)
    return in_row_order(np.moveaxis(result, -1, axis))


def as_matrix(x: Array, axis: int) -> Array:
    """The axes before `axis` as rows, and the rest as contiguous columns."""
    axis = np.lib.array_utils.normalize_axis_index(axis, x.ndim)
    return in_row_order(x).reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def block_maxima(x: Array, length: int) -> Array:
    """For each element, the largest in its block of `length` along the last axis.

    With a length of 2, [1, 5, 3] gives [5, 5, 3].
    """
    maxima = np.maximum.reduceat(x, np.arange(0, x.shape[-1], length), axis=-1)
    return maxima.repeat(length, axis=-1)[..., : x.shape[-1]]


def in_row_order(array: Array) -> Array:
    """The array itself, or a copy. On a large matrix, numpy's own takes five times as long."""
    if array.size < _SMALLEST_TILED or array.flags.c_contiguous or _has_whole_rows(array):
        return np.asarray(array, order="C")
    copy, length = np.empty(array.shape, array.dtype), array.shape[-1]
    width = max(_NARROWEST_TILE, BLOCK_ELEMENTS // 2 * length // array.size)

    def fill(share: slice) -> None:
        for start in range(share.start, share.stop, width):
            columns = slice(start, min(start + width, share.stop))
            copy[..., columns] = array[..., columns]

    in_shares(fill, length, array.size // length)
    return copy


def _has_whole_rows(array: Array) -> bool:
    return abs(array.strides[-1]) <= array.itemsize or array.shape[-1] < _NARROWEST_TILE


def evenly_spaced(array: Array, count: int) -> Array:
    """About `count` elements, or all. The step is odd, so that it does not keep to one channel."""
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    return flat[:: array.size // count | 1]
