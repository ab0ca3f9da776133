"""What the rounding of a node's inputs does to it, measured by replaying it with noise.

That covers undumped nodes before it, narrow and coarsely stored inputs, and operators whose own
rounding has no formula.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from tracediff.core.blocks import evenly_spaced
from tracediff.core.dtypes import Array, computable
from tracediff.core.errors import OperatorError
from tracediff.core.forms import as_array, form_difference
from tracediff.core.masks import is_mask
from tracediff.core.precision import EXACT
from tracediff.core.scan import scan, typical_size
from tracediff.core.source import Unjudgeable
from tracediff.verdict.allowance import Allowance, finite_or_zero
from tracediff.verdict.case import Case
from tracediff.verdict.replay import NodeRun, Replay
from tracediff.verdict.residual import distance
from tracediff.verdict.rules import rule_for

# Perturbed replays come in pairs with opposite noise. A tensor gets at most this many pairs.
_MOST_PAIRS = 12
# About this many elements are sampled for a tensor's typical spread and its bias.
_SAMPLE = 4093
# An element may be off by this many times the most that a replay moved it. Flips of quantised
# values may add up in the backend where they cancel in every replay.
_UNSEEN_SPREAD = 1.5
# A few replays may leave an element unmoved, so add this many times the tensor's typical spread.
_POOLED_SPREAD = 2
# Turns the replays' root mean square into the allowed one. Their noise is 3.6 times a real
# rounding, so that it carries every near tie across, and twice a real rounding is allowed.
_DEVIATION_SHARE = 0.6
# The share of elements that may lie so near a pole that their spread says nothing of the others'.
_NEAR_POLES = 0.02
_SHAPE_IN_DOUBT = "rounding alone could change its shape. Dump the tensors before it"


def steps_behind(case: Case) -> list[int]:
    """The undumped nodes that the tensor is computed through, with those inside bodies."""
    region = case.replay.region(case.index)
    inside = (case.replay.undumped_inside(step) for step in (*region, case.index))
    return [*region, *chain.from_iterable(inside)]


def perturbed_runs(case: Case) -> Iterator[list[NodeRun]]:
    """Pairs of replays with opposite noise, less any that fail. Empty if nothing rounds."""
    precision = case.bound.precision if case.bound.narrowed else EXACT
    if not case.replay.backend.source.types_are_declared:
        precision = EXACT  # The profile says what the undumped nodes work in.
    for pair in range(1, _MOST_PAIRS + 1):
        runs = []
        for number in (pair, -pair):
            try:
                runs.append(case.replay.run(case.index, number, precision))
            except OperatorError:  # The noise changed a size or an index.
                continue
            if not runs[-1].noisy:
                return
        yield runs


def spreads(case: Case) -> Iterator[Allowance]:
    """The allowance that the first pair of perturbed replays shows, the first two, and so on.

    Raises Unjudgeable if rounding changes the result's shape whichever way it goes.
    """
    exact = computable(as_array(case.expected))
    is_continuous = case.bound.precision is not EXACT and exact.dtype.kind == "f"
    largest = squares = np.zeros((), np.float32)
    bias = 0.0
    # With several quantisers in a row, each one's flips cause more in the next, until the error
    # levels off whatever noise began it. The backend is then as far off as a replay, not less.
    quantisers = sum(rule_for(case.replay.nodes[step]).quantises for step in steps_behind(case))
    is_cascade = quantisers > 1
    share = _UNSEEN_SPREAD if is_cascade else _DEVIATION_SHARE
    for pair, runs in enumerate(perturbed_runs(case), 1):
        results = [computable(as_array(run.outputs[case.output])) for run in runs]
        results = [result for result in results if result.shape == exact.shape]
        if not results:
            raise Unjudgeable(_SHAPE_IN_DOUBT)
        for result in results:
            moved = finite_or_zero(distance(exact, result))
            largest = np.maximum(largest, moved)
            if is_continuous:
                squares = squares + np.square(moved, dtype=np.float64)
                bias = max(bias, _bias(exact, result))
        if not is_continuous:
            yield Allowance(largest)
            continue
        peak = _UNSEEN_SPREAD * largest + _POOLED_SPREAD * pooled(largest, exact)
        if is_cascade:
            peak = np.maximum(peak, _largest_of_any_row(largest, exact))
        deviation = share * np.sqrt(squares / (2 * pair)).astype(exact.dtype)
        if case.bound.precision.is_narrow and case.bound.rule.picks:
            # The region's last rounding has no other bound, and noise below a step is lost in it.
            last = case.bound.one_rounding()
            yield Allowance(0.0, peak, deviation, bias).plus(last)
        else:
            yield Allowance(0.0, peak, deviation, bias)


def likely_drift(replay: Replay, case: Case) -> float:
    """The relative L2 error that one perturbed replay allows, under that replay's profile."""
    run = replay.run(case.index, 1)
    moved = run.outputs[case.output] if run.noisy else case.expected
    if form_difference(case.expected, moved):
        return 0.0
    return _DEVIATION_SHARE * scan(as_array(case.expected), as_array(moved)).relative


def refuse_a_fragile_shape(case: Case) -> None:
    """Raises Unjudgeable if rounding can change the result's shape, as after a threshold."""
    for runs in islice(perturbed_runs(case), 3):
        if any(form_difference(case.expected, run.outputs[case.output]) for run in runs):
            raise Unjudgeable(_SHAPE_IN_DOUBT)


def pooled(spread: Array, exact: Array) -> float:
    """The typical spread, leaving out masks and elements near a pole."""
    sample = evenly_spaced(np.broadcast_to(spread, exact.shape), _SAMPLE)
    sample = sample[~is_mask(finite_or_zero(evenly_spaced(exact, _SAMPLE)))]
    return (
        min(typical_size(sample), 2 * float(np.median(sample[sample > 0]))) if sample.any() else 0
    )


def _largest_of_any_row(spread: Array, exact: Array) -> Array:
    """A rare flip moves one row far, and the backend's may be a row that no replay has hit."""
    unmasked = np.where(is_mask(finite_or_zero(exact)), 0, spread)
    return unmasked.max(tuple(range(exact.ndim - 1)), initial=0)


def _bias(exact: Array, result: Array) -> float:
    """The relative error that all elements share, as a rounded scalar gives them."""
    right, moved = (
        finite_or_zero(evenly_spaced(side, _SAMPLE)).astype(np.float64) for side in (exact, result)
    )
    right, moved = right[~is_mask(right)], moved[~is_mask(right)]
    # Weighted as the errors will be, or the few largest elements would dominate.
    if not right.any():
        return 0.0
    sizes = np.abs(right) + typical_size(right)
    shares, errors = finite_or_zero(right / sizes), finite_or_zero((moved - right) / sizes)
    most = np.quantile(np.abs(errors), 1 - _NEAR_POLES, method="higher")
    return abs(float(np.clip(errors, -most, most) @ shares / (shares @ shares)))
