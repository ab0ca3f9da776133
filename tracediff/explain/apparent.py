"""What a node's output appears to have held in the backend, also where it was not dumped."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tracediff.core.dtypes import Array, computable
from tracediff.explain.operators import ELEMENTWISE
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target

_LARGEST = 1 << 19
_HALVINGS = 30
# How many times larger than any right value a wrong one may be, and still be found.
_REACH = 8


class Apparent(NamedTuple):
    right: Array
    values: Array
    # How far each value may be off. It is large where a later node, such as a Relu, hides it.
    slack: Array
    # None if the shape is wrong.
    wrong: Array | None
    # The flat indices of a few wrong elements.
    probes: Array


def as_dumped(target: Target) -> Apparent:
    wrong = None if target.residual is None else target.residual.wrong
    slack = target.tolerance.reshape(target.actual.shape)
    return Apparent(target.expected, target.actual, slack, wrong, target.probes)


def worked_back(step: Suspect, target: Target) -> Apparent | None:
    """For a region's main node, from the region's output, if only elementwise nodes follow it.

    Each element is bracketed by bisection. That is only a lead: what follows need not be
    monotonic, so a hypothesis made from it is tested on the region's output like any other.
    """
    right = step.outputs[0]
    if target.residual is None or not step.has_epilogue or not isinstance(right, np.ndarray):
        return None
    if step.node.op in ELEMENTWISE:  # A region may have dozens, and each would cost as much.
        return None
    if right.shape != target.actual.shape or not 1 < right.size <= _LARGEST:
        return None
    if not {computable(right).dtype.kind, target.actual.dtype.kind} <= set("fiu"):
        return None

    def epilogue(values: Array) -> Array:
        values = values if computable(right).dtype.kind == "f" else np.rint(values)
        result = target.own(step.giving(values.view)())
        return np.full(right.shape, np.nan) if result is None else computable(result)

    sizes = np.abs(computable(right), dtype=np.float64)
    most = _REACH * sizes.max(where=np.isfinite(sizes), initial=0)
    least = -most
    if right.dtype.kind in "iu":
        least, most = max(least, np.iinfo(right.dtype).min), min(most, np.iinfo(right.dtype).max)
    bottom, top = np.full(right.shape, least, float), np.full(right.shape, most, float)
    sign = np.where(epilogue(top) < epilogue(bottom), -1.0, 1.0)
    tolerance, ends = target.tolerance.reshape(right.shape), list[Array]()
    for goal in (sign * target.actual - tolerance, sign * target.actual + tolerance):
        low, high = bottom, top
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            is_below = sign * epilogue(middle) < goal
            low, high = np.where(is_below, middle, low), np.where(is_below, high, middle)
        ends.append(high if ends else low)
    values = (ends[0] + ends[1]) / 2
    is_found = np.abs(epilogue(values) - target.actual) <= 2 * tolerance
    slack = np.where(is_found, ends[1] - values, np.inf)
    return Apparent(computable(right), values, slack, target.residual.wrong, target.probes)
