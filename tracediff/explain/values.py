"""Hypotheses on the output's values alone: a constant, a clamp, a lost sign or fraction."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tracediff.core.dtypes import Array
from tracediff.explain.hypothesis import Hypothesis
from tracediff.explain.suspect import Suspect
from tracediff.explain.target import Target
from tracediff.explain.wording import shown

_FEWEST_CLAMPED = 2


def all_zeros(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    if target.has_right_form and not target.probed.astype(bool).any():
        zeros = partial(np.zeros_like, target.case.actual)
        yield Hypothesis("the output is all zeros", zeros, "constant", is_literal=True)


def one_value(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    if not target.has_right_form or target.actual.dtype.kind not in "fiub":
        return
    value, *others = np.unique(target.probed)
    if value and np.isfinite(value) and not others and target.wrong.size > 1:
        filled = partial(np.full_like, target.actual, value)
        yield Hypothesis(
            f"the output is always {shown(value)}", filled, "constant", is_literal=True
        )


def changed_results(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    right, actual = target.expected, target.actual
    if not target.has_right_form or right.dtype.kind not in "fiu":
        return
    wanted, given = right.flat[target.wrong], actual.flat[target.wrong]
    if np.unique(wanted).size < _FEWEST_CLAMPED:
        return
    low, high = np.fmin.reduce(actual, None), np.fmax.reduce(actual, None)
    if low < high and given.size > np.unique(given).size and np.isin(given, (low, high)).all():
        floor, ceiling = (given == low).any(), (given == high).any()
        if floor and ceiling:
            text = f"the results are clamped to between {shown(low)} and {shown(high)}"
        elif ceiling:
            text = f"the results are clamped to at most {shown(high)}"
        elif "Max" in suspect.node.op:
            text = f"no result is below {shown(low)}, as if the maximum started from that"
        elif low:
            text = f"the results are clamped to at least {shown(low)}"
        else:
            text = "negative results are set to zero, as by a Relu"
        yield Hypothesis(text, partial(np.clip, right, low, high))
    yield Hypothesis("the results lose their sign", partial(np.abs, right), "result")
    if right.dtype.kind != "u":
        yield Hypothesis("the results are negated", partial(np.negative, right), "result")
    if right.dtype.kind != "f":
        return
    if not given.any():
        largest = np.abs(wanted).max()
        text = f"results of {largest:.3g} or less in size are flushed to zero"
        yield Hypothesis(text, lambda: np.where(np.abs(right) <= largest, 0, right), is_fitted=True)
    elif not (given % 1).any():
        for how, rounding in ("cut", np.trunc), ("rounded", np.rint), ("rounded down", np.floor):
            text = f"the results are {how} to whole numbers"
            yield Hypothesis(text, partial(rounding, right), "result")


def changed_inner_results(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    """As `changed_results`, for a node whose results show only through the nodes after it."""
    right = suspect.outputs[0]
    if (
        not suspect.has_elementwise_tail
        or not isinstance(right, np.ndarray)
        or right.dtype.kind not in "fi"
    ):
        return
    changes: dict[str, Callable[[], Array]] = {
        "its results are all zeros": partial(np.zeros_like, right),
        "its negative results are set to zero, as by a Relu": partial(np.maximum, right, 0),
        "its results lose their sign": partial(np.abs, right),
    }
    for text, change in changes.items():
        yield Hypothesis(text, suspect.with_output(change), "result")


def uncleared_accumulator(suspect: Suspect, target: Target) -> Iterator[Hypothesis]:
    right = target.expected
    if not target.has_right_form or right.dtype.kind not in "fiu":
        return
    for axis in (*(axis for axis, length in enumerate(right.shape) if length > 1), None):
        where = "in memory" if axis is None else f"along axis {axis}"
        text = f"each result includes those before it {where}, as if the sum were never reset"
        sums = partial(np.cumsum, right, axis, right.dtype)
        yield Hypothesis(text, lambda sums=sums: sums().reshape(right.shape), "result")  # type: ignore[misc]
