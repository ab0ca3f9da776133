"""Sets of elements that can be named: by their place, or by the input that they come from."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, computable
from tracediff.verdict.case import Case

# The evidence, in bits, that a zone needs: one that the operator suggests, one that was
# fixed beforehand, and one whose extent was fitted to the wrong elements.
NATURAL, FIXED, FITTED = 3, 8, 12
_ROW_WISE = ("MatMul", "Gemm", "Gather", "Softmax", "LogSoftmax", "LayerNormalization")
_LONGEST_PERIOD = 16
# Any error that grows with the input spares the smallest inputs, so that tells nothing.
_WIDEST_RANGE = 0.5


class Zone(NamedTuple):
    """Holds every wrong element."""

    text: str
    size: int
    # How many elements could have been wrong.
    among: int
    needed_bits: int


def places(case: Case, wrong: Array) -> Iterator[Zone]:
    op, rank = case.run.node.op, wrong.ndim
    if op == "Pad" and (inside := _unpadded(case)) and not wrong[inside].any():
        yield Zone("only the border is wrong", wrong.size - wrong[inside].size, wrong.size, NATURAL)
    if rank > 2:
        yield from _borders(np.asarray(wrong.any((0, 1))), wrong.size, rank)
    for axis, length in enumerate(wrong.shape):
        hit = np.flatnonzero(wrong.any(tuple(other for other in range(rank) if other != axis)))
        if hit.size < length and (text := _along(hit, length, _noun(op, axis, rank))):
            where = "" if rank == 1 or (rank in (2, 4) and axis >= rank - 3) else f" (axis {axis})"
            yield Zone(text + where, wrong.size // length * hit.size, wrong.size, FITTED)
    if rank > 1:
        tail = wrong.size - int(np.argmax(wrong))
        if np.count_nonzero(wrong) > 0.9 * tail:
            yield Zone(f"only the last {tail:,} elements are wrong", tail, wrong.size, FITTED)


def _unpadded(case: Case) -> tuple[slice, ...] | None:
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
        cuts = (slice(before, n - after) if n > 2 else slice(None) for n in hit.shape)
        inside = hit[tuple(cuts)]
        if not inside.any():
            yield Zone(text, total - total // hit.size * inside.size, total, needed_bits)

    if rank == 4 and len(axes) == 2:
        yield from zone("only the first row and column are wrong", 1, 0, FIXED)
        yield from zone("only the last row and column are wrong", 0, 1, FIXED)
    if axes:
        found = np.nonzero(hit)
        depths = [np.minimum(found[axis], hit.shape[axis] - 1 - found[axis]) for axis in axes]
        width = int(np.min(depths, axis=0).max()) + 1
        if width == 1:
            yield from zone("only the border is wrong", 1, 1, FIXED)
        elif 3 * width <= min(hit.shape[axis] for axis in axes):
            yield from zone(f"only the border is wrong, {width} deep", width, width, FITTED)


def _noun(op: str, axis: int, rank: int) -> str:
    if rank == 1:
        return "element"
    if axis == rank - 1:
        return "column"
    if axis == 1 and not (rank == 3 and op in _ROW_WISE):
        return "channel"
    return "row" if axis == rank - 2 else "slice"


def _along(hit: Array, length: int, noun: str) -> str | None:
    first, last, count = int(hit[0]), int(hit[-1]), hit.size
    if last - first + 1 == count:
        some = f"{noun} is" if count == 1 else f"{count:,} {noun}s are"
        if last == length - 1 or first == 0:
            return f"only the {'last' if first else 'first'} {some} wrong"
        return (
            f"only {noun} {first} is wrong"
            if count == 1
            else f"only {noun}s {first} to {last} are wrong"
        )
    period = int(hit[1] - first)
    if count > 2 and first < period <= _LONGEST_PERIOD:  # noqa: SIM102
        if np.array_equal(hit, np.arange(first, length, period)):
            return f"only {noun}s {first}, {first + period}, {first + 2 * period}, ... are wrong"
    return None


def by_input(case: Case, wrong: Array, live: Array) -> Iterator[Zone]:
    """`live` leaves out the elements that most faults would leave right, such as Relu's zeros."""
    operands = {
        position: computable(value)
        for position, value in enumerate(case.run.inputs[:3])
        if isinstance(value, np.ndarray) and value.shape == wrong.shape
    }
    among = int(np.count_nonzero(live))
    for position, x in operands.items():
        if x.dtype.kind not in "fiu":
            continue
        which = f" (in input {position})" if position or len(operands) > 1 else ""
        for text, zone, needed_bits in _value_zones(x, x[wrong], case.run.node.op):
            size = int(np.count_nonzero(zone & live))
            if needed_bits != FITTED or size <= among * _WIDEST_RANGE:
                yield Zone(f"only {text} are wrong{which}", size, among, needed_bits)


def _value_zones(x: Array, failed: Array, op: str) -> Iterator[tuple[str, Array, int]]:
    low, high, least = failed.min(), failed.max(), np.abs(failed).min()
    if x.dtype.kind == "f" and np.all(np.abs(failed) % 1 == 0.5):
        yield "inputs at x.5", np.abs(x) % 1 == 0.5, NATURAL if op == "Round" else FIXED
    if np.isnan(failed).all():
        yield "NaN inputs", np.isnan(x), FIXED
    if low == high == 0:
        yield "inputs of zero", x == 0, FIXED
    if high < 0:
        yield "negative inputs", x < 0, NATURAL if op in ("Pow", "Mod") else FIXED
    if low > 0:
        yield "positive inputs", x > 0, FIXED
    if not np.isfinite(least):
        return
    if low > 0 and (bound := _bound_below(x, low)):
        yield f"inputs above {bound:g}", x > bound, FITTED
    elif high < 0 and (bound := _bound_below(-x, -high)):
        yield f"inputs below {-bound:g}", x < -bound, FITTED
    elif low < 0 < high and least and (bound := _bound_below(np.abs(x), least)):
        yield f"inputs above {bound:g} or below {-bound:g}", np.abs(x) > bound, FITTED


def _bound_below(x: Array, least_wrong: float) -> float | None:
    """A short number between the least wrong input and the positive inputs below it."""
    below = float(x.max(where=x < least_wrong, initial=0))
    if not below:
        return None
    for digits in range(3):
        unit = 10.0 ** (math.floor(math.log10(least_wrong)) - digits)
        bound = float(f"{(math.ceil(least_wrong / unit) - 1) * unit:g}")
        if below <= bound:
            break
    return bound if bound < least_wrong else None
