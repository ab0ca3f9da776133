"""Operators that choose among their inputs, where rounding may reorder those that nearly tie."""

from __future__ import annotations

from itertools import islice

import numpy as np

from tracediff.core.dtypes import Array, Value, computable, is_floats
from tracediff.verdict.allowance import finite_or_zero
from tracediff.verdict.case import Case
from tracediff.verdict.spread import perturbed_runs

# The relative error of two boxes' overlap: 16 eps of float32, since several rounded steps make it.
_OVERLAP_ROUNDING = 16 * 2.0**-23


def is_a_choice(case: Case) -> bool:
    """Whether the tensor holds indices. No tolerance suits those: off by one is simply wrong."""
    op = case.run.node.op
    return op in ("ArgMax", "ArgMin", "NonMaxSuppression") or (op == "TopK" and case.output == 1)


def is_a_fair_choice(case: Case) -> bool:
    """Whether the backend's choice is right for inputs within rounding of the replay's."""
    actual, expected = case.actual, case.expected
    if not isinstance(actual, np.ndarray) or actual.dtype != expected.dtype:
        return False
    slacks = _input_slacks(case)
    if case.run.node.op == "NonMaxSuppression":
        return actual.shape[1:] == (3,) and _suppresses_fairly(case, slacks)
    return (
        actual.shape == expected.shape and bool(slacks[0].any()) and _ranks_fairly(case, slacks[0])
    )


def _input_slacks(case: Case) -> list[Array]:
    """For each input, how far rounding may have moved each element."""
    inputs = case.run.inputs
    slacks = [np.zeros(np.shape(value), np.float32) for value in inputs]
    for runs in islice(perturbed_runs(case), 3):
        for run in runs:
            for at, (value, moved) in enumerate(zip(inputs, run.inputs, strict=True)):
                if is_floats(value) and value.shape == moved.shape:
                    gap = finite_or_zero(np.abs(computable(moved) - computable(value)))
                    slacks[at] = np.maximum(slacks[at], 2 * gap)
    return slacks


def _ranks_fairly(case: Case, slack: Array) -> bool:
    """Whether each chosen element is within `slack` of the right one, and none is chosen twice."""
    node, x = case.run.node, computable(case.run.inputs[0])
    axis = node.attributes.get("axis", -1 if node.op == "TopK" else 0)
    chosen, right = case.actual, case.expected
    if chosen.ndim < x.ndim:
        chosen, right = np.expand_dims(chosen, axis), np.expand_dims(right, axis)
    if not np.all((chosen >= 0) & (chosen < x.shape[axis])):
        return False
    if not node.attributes.get("sorted", 1):
        chosen, right = (
            np.take_along_axis(side, np.take_along_axis(x, side, axis).argsort(axis), axis)
            for side in (chosen, right)
        )
    (got, got_slack), (best, best_slack) = (
        [np.take_along_axis(values, side, axis) for values in (x, slack)]
        for side in (chosen, right)
    )
    slack = got_slack + best_slack
    is_near = (chosen == right) | ((np.abs(got - best) <= slack) & (slack > 0))
    return bool(is_near.all() and np.diff(np.sort(chosen, axis), axis=axis).all())


def _suppresses_fairly(case: Case, slacks: list[Array]) -> bool:
    """Whether NonMaxSuppression could keep these boxes, in this order, within the slacks."""
    boxes, scores, most, overlap, lowest, *_ = *case.run.inputs, None, None, None
    boxes, scores, chosen = computable(boxes), computable(scores), case.actual
    if not np.all((chosen >= 0) & (chosen < scores.shape)):
        return False
    groups = chosen[:, 0] * scores.shape[1] + chosen[:, 1]
    if np.any(np.diff(groups) < 0):
        return False
    is_centred = bool(case.run.node.attributes.get("center_point_box"))
    for group, (batch, kind) in enumerate(np.ndindex(*scores.shape[:2])):
        kept = chosen[groups == group, 2]
        least, utmost = _overlaps(boxes[batch], slacks[0][batch], kept, is_centred)
        low, high = (scores[batch, kind] + sign * slacks[1][batch, kind] for sign in (-1, 1))
        limit, threshold = _scalar(overlap, 0), _scalar(lowest, -np.inf)
        # Those that must be kept, unless an earlier one suppresses them.
        waiting = low > threshold
        for place, box in enumerate(kept):
            is_suppressed = box in kept[:place] or np.any(least[:place, box] > limit)
            if is_suppressed or high[box] <= threshold or np.any(low[waiting] > high[box]):
                return False
            waiting &= utmost[place] <= limit
            waiting[box] = False
        if len(kept) > _scalar(most, 0) or (len(kept) < _scalar(most, 0) and waiting.any()):
            return False
    return True


def _overlaps(boxes: Array, slack: Array, kept: Array, is_centred: bool) -> tuple[Array, Array]:
    """The least and the most intersection over union of each kept box with every box."""
    first, second = boxes[:, :2].astype(np.float64), boxes[:, 2:].astype(np.float64)
    if is_centred:
        first, second = first - second / 2, first + second / 2
    starts, ends = np.minimum(first, second), np.maximum(first, second)
    reach = slack[:, :2] + slack[:, 2:]

    def areas(sign: int) -> tuple[Array, Array]:
        low, high = starts - sign * reach, ends + sign * reach
        sides = np.minimum(high[kept, None], high) - np.maximum(low[kept, None], low)
        return np.maximum(sides, 0).prod(-1), np.maximum(high - low, 0).prod(-1)

    (small, small_own), (large, large_own) = areas(-1), areas(1)
    least = small / (large_own[kept, None] + large_own - small)
    utmost = large / np.maximum(small_own[kept, None] + small_own - large, 0)
    return np.nan_to_num(least) * (1 - _OVERLAP_ROUNDING), np.nan_to_num(utmost) * (
        1 + _OVERLAP_ROUNDING
    )


def _scalar(value: Value, default: float) -> float:
    return default if value is None or not value.size else float(computable(value).flat[0])
