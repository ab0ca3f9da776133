"""Settings and sets of indices, as explanations write them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tracediff.core.dtypes import Array, format_shape
from tracediff.explain.operators import RECURRENT

_LONGEST_PERIOD = 16
_MOST_LISTED = 8


def shown(value: Any) -> str:
    """A value as explanations write it."""
    if isinstance(value, list):
        return format_shape(map(shown, value))
    if isinstance(value, float | np.floating):
        # The fewest digits that name the float32.
        text = repr(float(str(np.float32(value)))).removesuffix(".0")
        return text.replace("nan", "NaN").replace("inf", "Inf")
    return str(value)


def range_in_words(chosen: Array, length: int, noun: str, with_length: bool = False) -> str | None:
    """Such as "the last 3 columns", for sorted indices that are adjacent or evenly spaced."""
    first, last, count = int(chosen[0]), int(chosen[-1]), chosen.size
    total = f" of {length:,}" if with_length else ""
    if last - first + 1 == count:
        if first and last < length - 1:
            return f"{noun} {first}{total}" if count == 1 else f"{noun}s {first} to {last}{total}"
        end, many = "last" if first else "first", f" {count:,}" if count > 1 else ""
        return f"the {end}{many}{total} {noun}{'s' if many or total else ''}"
    period = int(chosen[1] - first)
    is_even = count > 2 and first < period <= _LONGEST_PERIOD
    if is_even and np.array_equal(chosen, np.arange(first, length, period)):
        return f"{noun}s {first}, {first + period}, {first + 2 * period}, ...{total}"
    return None


def listed(values: Array) -> str:
    """The first few indices. An evenly spaced list also shows its last."""
    words = list(map(str, values[:_MOST_LISTED]))
    if values.size > 5 and not np.diff(values, 2).any():
        words = [*words[:3], "...", str(values[-1])]
    elif values.size > _MOST_LISTED:
        words.append("...")
    return ", ".join(words)


def verb(count: int) -> str:
    return "is" if count == 1 else "are"


def axes_in_words(axes: Sequence[int]) -> str:
    """Such as "axis 1" or "axes 2, 3"."""
    return f"{'axis' if len(axes) == 1 else 'axes'} {', '.join(map(str, axes))}"


def axis_noun(op: str, axis: int, rank: int) -> str:
    """What the slices along an axis are called."""
    is_image = rank > 2 and any(word in op for word in ("Conv", "Pool", "BatchN", "InstanceN"))
    if rank == 1:
        return "element"
    if op in RECURRENT:  # What each axis holds depends on the layout, and on the output.
        return "slice"
    if axis == rank - 1:
        return "column"
    if axis == 1 and (is_image or rank > 3):
        return "channel"
    if axis == 0 and is_image:
        return "sample"
    return "row" if axis == rank - 2 else "slice"


def axis_remark(op: str, axis: int, rank: int) -> str:
    """The axis's number, unless its noun leaves no doubt."""
    is_plain = rank in (2, 4) and axis >= rank - 3 and op not in RECURRENT
    return "" if rank == 1 or is_plain else f" (axis {axis})"


def shape_difference(right: tuple[int, ...], given: tuple[int, ...]) -> str:
    """How two shapes differ, in words; empty if there are no plain words for it."""
    if [size for size in right if size != 1] == [size for size in given if size != 1]:
        count = abs(len(given) - len(right))
        some = "an axis of length 1 is" if count == 1 else f"{count} axes of length 1 are"
        if count:
            return f"{some} {'added' if len(given) > len(right) else 'lost'}"
        return "an axis of length 1 is in another place" if right != given else ""
    if len(right) != len(given):
        return ""
    axes = [axis for axis in range(len(right)) if right[axis] != given[axis]]
    if len(axes) == 2 and sorted(right) == sorted(given):
        return f"the lengths of axes {axes[0]} and {axes[1]} are exchanged"
    return ", and ".join(f"axis {k} has length {given[k]}, not {right[k]}" for k in axes[:3])
