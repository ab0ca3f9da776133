"""What a node's output held in the backend: as it was dumped, or worked back from later nodes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, computable
from tracediff.explain.operators import ELEMENTWISE
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target

# In elements. Working back runs the later nodes some sixty times.
_LARGEST = 1 << 19
_HALVINGS = 30
# How many times larger than any right value a wrong one may be, and still be found.
_REACH = 8


class HeldOutput(NamedTuple):
    """A node's right output, and the `values` that the backend had in its place."""

    right: Array
    values: Array
    # How far each value may be off. It is large where a later node, such as a Relu, hides it.
    slack: Array
    # Which elements are wrong. None if the shape is.
    wrong: Array | None
    # The flat indices of a few wrong elements.
    probes: Array


def as_dumped(target: Target) -> HeldOutput:
    wrong = None if target.errors is None else target.errors.wrong
    slack = target.tolerance.reshape(target.actual.shape)
    return HeldOutput(target.expected, target.actual, slack, wrong, target.probes)


def worked_back(suspect: Suspect, target: Target) -> HeldOutput | None:
    """An undumped node's output, solved from the region's if only elementwise nodes follow.

    Each element is found by bisection. The later nodes need not be monotonic, so that is only a
    lead: a hypothesis made from it is tested on the region's output like any other.
    """
    right = suspect.outputs[0]
    if (
        target.errors is None
        or not suspect.has_elementwise_tail
        or not isinstance(right, np.ndarray)
    ):
        return None
    if suspect.node.op in ELEMENTWISE:  # A region may have dozens, and each would cost as much.
        return None
    if right.shape != target.actual.shape or not 1 < right.size <= _LARGEST:
        return None
    if not {computable(right).dtype.kind, target.actual.dtype.kind} <= set("fiu"):
        return None

    def later_nodes(values: Array) -> Array:
        values = values if computable(right).dtype.kind == "f" else np.rint(values)
        result = target.own(suspect.with_output(values.view)())
        return np.full(right.shape, np.nan) if result is None else computable(result)

    sizes = np.abs(computable(right), dtype=np.float64)
    most = _REACH * sizes.max(where=np.isfinite(sizes), initial=0)
    least = -most
    if right.dtype.kind in "iu":
        least, most = max(least, np.iinfo(right.dtype).min), min(most, np.iinfo(right.dtype).max)
    bottom, top = np.full(right.shape, least, float), np.full(right.shape, most, float)
    sign = np.where(later_nodes(top) < later_nodes(bottom), -1.0, 1.0)
    tolerance, ends = target.tolerance.reshape(right.shape), list[Array]()
    for goal in (sign * target.actual - tolerance, sign * target.actual + tolerance):
        low, high = bottom, top
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            is_below = sign * later_nodes(middle) < goal
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        ends.append(high if ends else low)
    values = (ends[0] + ends[1]) / 2
    is_found = np.abs(later_nodes(values) - target.actual) <= 2 * tolerance
    slack = np.where(is_found, ends[1] - values, np.inf)
    return HeldOutput(computable(right), values, slack, target.errors.wrong, target.probes)
